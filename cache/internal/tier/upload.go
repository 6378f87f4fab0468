package tier

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
	"rekindle/cache/internal/history"
)

const (
	packBytes        = 64 << 20 // a larger snapshot is a pack of its own
	maxPackNodes     = 4096
	maxOutboxChains  = 1 << 14
	maxOutboxRecords = 8 << 20 // bytes
	// Prefix records wait this many intervals for KV to travel with, rather than fill the bucket with small objects.
	recordIntervals = 12
	minUploadRate   = 1 << 20 // bytes a second; a slower upload is given up
)

// outbox is what has yet to go up. It holds keys, not KV: an upload reads the local store.
type outbox struct {
	mu          sync.Mutex
	chains      map[uint64]outgoing // by the key of the chain's end
	records     []*history.Stored
	recordBytes int64
}

type outgoing struct {
	tenant string
	saved  time.Time
}

// OfferChain queues for upload the chain that ends in head, which is committed.
func (t *Tier) OfferChain(head uint64, tenant string) {
	o := &t.outbox
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.chains) >= maxOutboxChains {
		t.dropped.Add(1)
		return
	}
	o.chains[head] = outgoing{tenant, time.Now()}
}

// OfferRecord queues a prefix record for upload.
func (t *Tier) OfferRecord(s *history.Stored) {
	o := &t.outbox
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.recordBytes+s.Cost() <= maxOutboxRecords {
		o.records, o.recordBytes = append(o.records, s), o.recordBytes+s.Cost()
	}
}

func (o *outbox) pending() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.chains)
}

// upload is one tenant's share of the outbox. Packs never mix tenants, so that one can be purged.
type upload struct {
	chains  map[uint64]outgoing
	records []*history.Stored
}

func (o *outbox) byTenant() map[string]*upload {
	o.mu.Lock()
	defer o.mu.Unlock()
	uploads := map[string]*upload{}
	of := func(tenant string) *upload {
		if uploads[tenant] == nil {
			uploads[tenant] = &upload{chains: map[uint64]outgoing{}}
		}
		return uploads[tenant]
	}
	for head, chain := range o.chains {
		of(chain.tenant).chains[head] = chain
	}
	for _, s := range o.records {
		of(s.Tenant).records = append(of(s.Tenant).records, s)
	}
	return uploads
}

// remove leaves a chain that has been saved again since the upload was made.
func (o *outbox) remove(p *upload) {
	sent := map[*history.Stored]bool{}
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, s := range p.records {
		sent[s] = true
		o.recordBytes -= s.Cost()
	}
	o.records = slices.DeleteFunc(o.records, func(s *history.Stored) bool { return sent[s] })
	maps.DeleteFunc(o.chains, func(head uint64, chain outgoing) bool { return p.chains[head] == chain })
}

func (t *Tier) runUploads(ctx context.Context) {
	for round := 1; sleep(ctx, t.Interval); round++ {
		if t.reachable.Load() {
			t.Upload(ctx, round%recordIntervals == 0)
		}
	}
}

// Upload sends the outbox now, and leaves in it what fails. Prefix records with no KV to travel with go only if loneRecords is set.
func (t *Tier) Upload(ctx context.Context, loneRecords bool) {
	if err := t.uploading.Acquire(ctx, 1); err != nil {
		return
	}
	defer t.uploading.Release(1)
	for tenant, p := range t.outbox.byTenant() {
		if err := t.send(ctx, tenant, p, loneRecords); err == nil {
			t.outbox.remove(p)
		} else if !blocks.AlreadyCounted(err) {
			t.failed("upload to the shared tier", err)
		}
	}
}

func (t *Tier) send(ctx context.Context, tenant string, p *upload, loneRecords bool) error {
	nodes, err := t.lacking(p.chains)
	if err != nil {
		return err
	}
	for {
		n, size := 0, int64(0)
		for ; n < min(len(nodes), maxPackNodes) && (n == 0 || size+nodes[n].Size <= packBytes); n++ {
			size += nodes[n].Size
		}
		if n < len(nodes) {
			if err := t.putPack(ctx, tenant, nodes[:n], nil); err != nil {
				return err
			}
			nodes = nodes[n:]
			continue
		}
		if n == 0 && (!loneRecords || len(p.records) == 0) {
			p.records = nil
			return nil
		}
		return t.putPack(ctx, tenant, nodes, p.records)
	}
}

// lacking lists the chains' payloads that the bucket needs, each chain's in order.
// One that is past half its age there goes up again: its new children would be lost with it.
func (t *Tier) lacking(chains map[uint64]outgoing) (lacking []*blocks.Node, err error) {
	seen := map[uint64]bool{}
	for head := range chains {
		first := len(lacking)
		err := t.local.Ancestors(head, func(n *blocks.Node) bool {
			if seen[n.Key] {
				return false
			}
			seen[n.Key] = true
			if pack, held := t.catalog.packOf(n); n.Kind != blocks.KindPath && (!held || pack.age() > t.MaxAge/2) {
				lacking = append(lacking, n)
			}
			return true
		})
		if err != nil {
			return nil, err
		}
		slices.Reverse(lacking[first:])
	}
	return lacking, nil
}

func (t *Tier) putPack(ctx context.Context, tenant string, nodes []*blocks.Node, records []*history.Stored) error {
	spaces, err := t.local.Spaces()
	if err != nil {
		return err
	}
	index := packIndex{Origin: t.origin, Nodes: nodes, Prefill: t.rates.prefillRates(), Models: map[uint64]Model{}, Probes: probes{}}
	var pieces []blocks.Extent
	for _, n := range nodes {
		pieces = append(pieces, n.Pieces("")...)
		index.Models[n.Space] = Model{spaces[n.Space].Fingerprint, spaces[n.Space].Label}
	}
	for _, m := range index.Models {
		if probe := t.probeOf(m.Fingerprint); len(probe) > 0 {
			index.Probes[m.Fingerprint] = probe
		}
	}
	for _, s := range records {
		index.Records = append(index.Records, *s)
	}
	return t.put(ctx, newPackID(tenant, time.Now()), index, func(ctx context.Context, w io.Writer) error {
		_, err := t.local.Read(ctx, pieces, nil, func(_ int, piece []byte) error {
			_, err := w.Write(piece)
			return err
		})
		return err
	})
}

// put uploads a pack. payloads writes those of the index's nodes, verified and in order.
func (t *Tier) put(ctx context.Context, id packID, index packIndex, payloads func(context.Context, io.Writer) error) error {
	nodes, models := index.Nodes, index.Models
	index.Nodes, index.Models = nil, map[uint64]Model{}
	var size int64
	for _, n := range nodes {
		placed := *n
		placed.Payload = uint64(size)
		index.Nodes, size = append(index.Nodes, &placed), size+n.Size
		if m := models[n.Space]; m.Fingerprint != "" {
			index.Models[n.Space] = m
		}
	}
	encoded, err := json.Marshal(index)
	if err != nil {
		return err
	}
	encoded = boltfile.Seal(encoded)
	total := size + int64(len(encoded))
	ctx, cancel := context.WithTimeout(ctx, 5*t.Timeout+time.Duration(total/minUploadRate)*time.Second)
	defer cancel()
	if size > 0 {
		if err := t.putData(ctx, id, size, payloads); err != nil {
			return err
		}
	}
	if err := t.Bucket.Put(ctx, id.index(), int64(len(encoded)), bytes.NewReader(encoded)); err != nil {
		return err
	}
	t.catalog.add(id, index)
	t.uploaded.Add(size)
	t.unswept.Add(total)
	return nil
}

// putData streams the payloads, so a pack is never in memory whole.
func (t *Tier) putData(ctx context.Context, id packID, size int64, payloads func(context.Context, io.Writer) error) error {
	r, w := io.Pipe()
	var reading sync.WaitGroup
	var readErr error
	reading.Go(func() {
		err := payloads(ctx, w)
		w.CloseWithError(err)
		if blocks.AlreadyCounted(err) {
			readErr = err
		}
	})
	err := t.Bucket.Put(ctx, id.data(), size, r)
	r.Close()
	reading.Wait()
	return cmp.Or(readErr, err)
}
