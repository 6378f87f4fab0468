// Package tier shares KV and prefix records with other stores, as packs in a bucket.
//
// Invariants:
//
//  1. Stores do not coordinate. A pack's name is unique and it never changes,
//     its index is uploaded after its data and deleted before it, and whatever is missing is a miss.
//  2. Lookups never wait for the network. They use a catalog in memory.
//  3. A match is confirmed by its tokens and every payload by its checksums, as on disk.
//  4. A pack holds one tenant's data.
//  5. A model with a probe takes KV only from packs whose probe is near its own.
package tier

import (
	"context"
	"crypto/rand"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/history"
	"rekindle/cache/internal/identity"
	"rekindle/internal/meter"
)

// Bucket is an object store. Every method returns soon after ctx ends.
type Bucket interface {
	// Put stores an object whole, or not at all.
	Put(ctx context.Context, name string, size int64, r io.Reader) error
	// Get fills into. Its error is fs.ErrNotExist if the object is missing or too short.
	Get(ctx context.Context, name string, offset int64, into []byte) error
	// List visits the objects whose names begin with prefix and sort after after.
	List(ctx context.Context, prefix, after string, visit func(name string, size int64)) error
	// Delete succeeds if the object is already gone.
	Delete(ctx context.Context, name string) error
}

// Local is what the tier needs of the KV on the disk; see blocks.Store.
type Local interface {
	Spaces() (map[uint64]blocks.Namespace, error)
	Ancestors(key uint64, visit func(*blocks.Node) bool) error
	Read(ctx context.Context, extents []blocks.Extent, remote blocks.Remote, use func(int, []byte) error) (int, error)
}

// Records is what the tier needs of the history.
type Records interface {
	AddShared([]history.Stored)
	Notes(owner string) history.Notes
}

// Options configure a tier.
type Options struct {
	Bucket   Bucket        // nil means no shared tier
	MaxAge   time.Duration // older packs are deleted
	MaxSize  int64         // beyond this many bytes the oldest packs are deleted; 0 sets no limit
	Timeout  time.Duration // of one read from the bucket
	Interval time.Duration // between uploads, and between looks at what others uploaded
}

// Counters are the tier's figures since this start.
type Counters struct {
	Reachable      bool  `json:"reachable"`
	Blocks         int   `json:"blocks"`          // and snapshots, known to be in the bucket
	PendingUploads int   `json:"pending_uploads"` // chains
	UploadsDropped int64 `json:"uploads_dropped"`
	BytesUploaded  int64 `json:"bytes_uploaded"`
	BytesFetched   int64 `json:"bytes_fetched"`
	FetchRate      int64 `json:"fetch_bytes_per_second"`
	Declined       int64 `json:"declined"` // matches left unused because prefill looked faster, or the last fetch failed
}

// Tier is one store's view of the bucket. It is safe for concurrent use.
type Tier struct {
	Options
	local   Local
	records Records
	probeOf func(fingerprint string) identity.Probe
	failed  func(step string, err error)
	origin  string // names this cache directory in the indexes that it uploads
	catalog catalog
	rates   rates
	outbox  outbox

	// Lock order: uploading, then listing.
	uploading, listing *semaphore.Weighted

	reachable                            atomic.Bool
	uploaded, fetched, declined, dropped atomic.Int64
	unswept                              atomic.Int64 // bytes uploaded since the last sweep
	probes                               chan []blocks.Extent

	stop    context.CancelFunc
	workers sync.WaitGroup
}

// Start waits briefly for the first listing, so that a new store's first request can hit.
func Start(local Local, records Records, probeOf func(fingerprint string) identity.Probe, opts Options, failed func(string, error)) *Tier {
	const originNote = "shared.origin"
	notes := records.Notes("tier")
	ctx, stop := context.WithCancel(context.Background())
	t := &Tier{
		Options: opts, local: local, records: records, probeOf: probeOf, failed: failed, origin: string(notes.Note(originNote)),
		uploading: semaphore.NewWeighted(1), listing: semaphore.NewWeighted(1),
		catalog: newCatalog(), rates: rates{prefill: map[string]meter.Rate{}, peers: map[string]float64{}},
		outbox: outbox{chains: map[uint64]outgoing{}}, probes: make(chan []blocks.Extent, 1), stop: stop,
	}
	if t.origin == "" {
		t.origin = rand.Text()
		notes.SetNote(originNote, []byte(t.origin))
	}
	listed := make(chan struct{})
	t.workers.Go(func() { t.runListings(ctx, sync.OnceFunc(func() { close(listed) })) })
	t.workers.Go(func() { t.runUploads(ctx) })
	t.workers.Go(func() { t.runProbes(ctx) })
	select {
	case <-listed:
	case <-time.After(t.Timeout):
	}
	return t
}

// Close gives the last uploads a bounded time.
func (t *Tier) Close() {
	if t.reachable.Load() {
		ctx, cancel := context.WithTimeout(context.Background(), 5*t.Timeout)
		defer cancel()
		t.Upload(ctx, true)
	}
	t.stop()
	t.workers.Wait()
}

// Counters returns the current figures.
func (t *Tier) Counters() *Counters {
	return &Counters{
		PendingUploads: t.outbox.pending(), // first: whoever sees 0 must also see what those uploads counted
		Reachable:      t.reachable.Load(), Blocks: t.catalog.count(), UploadsDropped: t.dropped.Load(),
		BytesUploaded: t.uploaded.Load(), BytesFetched: t.fetched.Load(),
		FetchRate: int64(t.rates.fetchRate()), Declined: t.declined.Load(),
	}
}

// sleep reports whether it slept its whole time.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
