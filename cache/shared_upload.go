package cache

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

	bolt "go.etcd.io/bbolt"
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
	records     []*Serving
	recordBytes int64
}

type outgoing struct {
	tenant string
	saved  time.Time
}

func (o *outbox) addChain(head uint64, tenant string) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.chains) >= maxOutboxChains {
		return false
	}
	if o.chains == nil {
		o.chains = map[uint64]outgoing{}
	}
	o.chains[head] = outgoing{tenant, time.Now()}
	return true
}

func (o *outbox) addRecord(s *Serving) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.recordBytes+s.cost() <= maxOutboxRecords {
		o.records, o.recordBytes = append(o.records, s), o.recordBytes+s.cost()
	}
}

func (o *outbox) pending() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.chains)
}

// parcel is one tenant's share of the outbox. Packs never mix tenants, so that one can be purged.
type parcel struct {
	chains  map[uint64]outgoing
	records []*Serving
}

func (o *outbox) parcels() map[string]*parcel {
	o.mu.Lock()
	defer o.mu.Unlock()
	parcels := map[string]*parcel{}
	of := func(tenant string) *parcel {
		if parcels[tenant] == nil {
			parcels[tenant] = &parcel{chains: map[uint64]outgoing{}}
		}
		return parcels[tenant]
	}
	for head, chain := range o.chains {
		of(chain.tenant).chains[head] = chain
	}
	for _, s := range o.records {
		of(s.Tenant).records = append(of(s.Tenant).records, s)
	}
	return parcels
}

// remove leaves a chain that has been saved again since the parcel was made.
func (o *outbox) remove(p *parcel) {
	sent := map[*Serving]bool{}
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, s := range p.records {
		sent[s] = true
		o.recordBytes -= s.cost()
	}
	o.records = slices.DeleteFunc(o.records, func(s *Serving) bool { return sent[s] })
	maps.DeleteFunc(o.chains, func(head uint64, chain outgoing) bool { return p.chains[head] == chain })
}

// offer queues the chain that ends in head, which is committed.
func (t *tier) offer(head uint64, tenant string) {
	if !t.outbox.addChain(head, tenant) {
		t.dropped.Add(1)
	}
}

func (t *tier) runUploads(ctx context.Context) {
	for round := 1; pause(ctx, t.Interval); round++ {
		if t.reachable.Load() {
			t.upload(ctx, round%recordIntervals == 0)
		}
	}
}

// upload leaves in the outbox what fails, for the next round.
func (t *tier) upload(ctx context.Context, loneRecords bool) {
	release, err := acquire(ctx, t.uploading)
	if err != nil {
		return
	}
	defer release()
	for tenant, p := range t.outbox.parcels() {
		if err := t.send(ctx, tenant, p, loneRecords); err == nil {
			t.outbox.remove(p)
		} else if !Counted(err) {
			t.store.Failed("upload to the shared tier", err)
		}
	}
}

func (t *tier) send(ctx context.Context, tenant string, p *parcel, loneRecords bool) error {
	nodes, err := t.lacking(p.chains)
	if err != nil {
		return err
	}
	for {
		n, size := 0, int64(0)
		for ; n < min(len(nodes), maxPackNodes) && (n == 0 || size+nodes[n].size <= packBytes); n++ {
			size += nodes[n].size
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
func (t *tier) lacking(chains map[uint64]outgoing) (lacking []*node, err error) {
	seen := map[uint64]bool{}
	for head := range chains {
		first := len(lacking)
		err := t.store.db.view(func(_ *handle, tx *bolt.Tx) error {
			f := t.store.finder(tx)
			for key := head; !seen[key]; {
				n, err := f.node(key)
				if n == nil {
					return err
				}
				if pack, held := t.catalog.packOf(n); n.kind != kindPath && (!held || pack.age() > t.MaxAge/2) {
					lacking = append(lacking, n)
				}
				seen[key], key = true, n.parent
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
		slices.Reverse(lacking[first:])
	}
	return lacking, nil
}

func (t *tier) putPack(ctx context.Context, tenant string, nodes []*node, records []*Serving) error {
	id, index := newPackID(tenant, time.Now()), packIndex{Origin: t.origin, Prefill: t.pace.prefillRates()}
	var pieces []extent
	var size int64
	for _, n := range nodes {
		placed := *n
		placed.payload = uint64(size)
		index.Nodes, pieces, size = append(index.Nodes, &placed), append(pieces, piecesOf(n, "")...), size+n.size
	}
	for _, s := range records {
		index.Records = append(index.Records, s.stored())
	}
	encoded, err := json.Marshal(index)
	if err != nil {
		return err
	}
	encoded = seal(encoded)
	total := size + int64(len(encoded))
	ctx, cancel := context.WithTimeout(ctx, 5*t.Timeout+time.Duration(total/minUploadRate)*time.Second)
	defer cancel()
	if size > 0 {
		if err := t.putData(ctx, id, pieces, size); err != nil {
			return err
		}
	}
	if err := t.Bucket.Put(ctx, id.index(), int64(len(encoded)), bytes.NewReader(encoded)); err != nil {
		return err
	}
	t.catalog.add(id, index.Nodes)
	t.uploaded.Add(size)
	t.unswept.Add(total)
	return nil
}

// putData streams verified pieces from the local store, so a pack is never in memory whole.
func (t *tier) putData(ctx context.Context, id packID, pieces []extent, size int64) error {
	r, w := io.Pipe()
	var reading sync.WaitGroup
	var readErr error
	reading.Go(func() {
		_, err := t.store.readAhead(ctx, pieces, func(_ int, piece []byte) error {
			_, err := w.Write(piece)
			return err
		})
		if w.CloseWithError(err); Counted(err) {
			readErr = err
		}
	})
	err := t.Bucket.Put(ctx, id.data(), size, r)
	r.Close()
	reading.Wait()
	return cmp.Or(readErr, err)
}
