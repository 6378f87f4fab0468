package cache

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

// The shared tier is a bucket of immutable packs that several stores add to and
// read from. They do not coordinate: a pack's name is unique, its index follows
// its data (invariant 3), and whatever is missing is a miss.

// SharedBackend is the Backend of prefix records that came from other stores.
const SharedBackend = "shared"

// Defaults of SharedOptions.
const (
	DefaultSharedMaxAge   = 24 * time.Hour
	DefaultSharedTimeout  = 2 * time.Second
	DefaultSharedInterval = 5 * time.Second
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

// SharedOptions configure the shared tier. A zero duration means its default.
type SharedOptions struct {
	Bucket   Bucket        // nil means no shared tier
	MaxAge   time.Duration // older packs are deleted; Options.MaxAge applies if it is shorter
	MaxSize  int64         // beyond this many bytes the oldest packs are deleted; 0 sets no limit
	Timeout  time.Duration // of one read from the bucket
	Interval time.Duration // between uploads, and between looks at what others uploaded
}

// SharedCounters are the shared tier's figures since this start.
type SharedCounters struct {
	Reachable      bool  `json:"reachable"`
	Blocks         int   `json:"blocks"`          // and snapshots, known to be in the bucket
	PendingUploads int   `json:"pending_uploads"` // chains
	UploadsDropped int64 `json:"uploads_dropped"`
	BytesUploaded  int64 `json:"bytes_uploaded"`
	BytesFetched   int64 `json:"bytes_fetched"`
	FetchRate      int64 `json:"fetch_bytes_per_second"`
	Declined       int64 `json:"declined"` // matches left unused because prefill looked faster, or the last fetch failed
}

// errShared marks a failed fetch, which has been counted.
var errShared = errors.New("the shared tier failed")

type tier struct {
	SharedOptions
	store   *Store
	origin  string // names this cache directory in the indexes that it uploads
	catalog catalog
	pace    pace
	outbox  outbox

	// Lock order: uploading, then listing. Channels, so that a purge can stop waiting.
	uploading, listing chan struct{}

	reachable                            atomic.Bool
	uploaded, fetched, declined, dropped atomic.Int64
	unswept                              atomic.Int64 // bytes uploaded since the last sweep
	probes                               chan []extent

	stop    context.CancelFunc
	workers sync.WaitGroup
}

func newTier(s *Store) *tier {
	t := &tier{
		SharedOptions: s.opts.Shared, store: s, catalog: newCatalog(),
		uploading: make(chan struct{}, 1), listing: make(chan struct{}, 1), probes: make(chan []extent, 1),
	}
	t.MaxAge = cmp.Or(t.MaxAge, DefaultSharedMaxAge)
	t.MaxAge = min(t.MaxAge, cmp.Or(s.opts.MaxAge, t.MaxAge))
	t.Timeout, t.Interval = cmp.Or(t.Timeout, DefaultSharedTimeout), cmp.Or(t.Interval, DefaultSharedInterval)
	const note = "shared.origin"
	if t.origin = string(s.history.Note(note)); t.origin == "" {
		t.origin = rand.Text()
		s.history.SetNote(note, []byte(t.origin))
	}
	s.history.recorded = t.outbox.addRecord
	return t
}

// start waits briefly for the first listing, so that a new store's first request can hit.
func (t *tier) start() {
	ctx, stop := context.WithCancel(context.Background())
	t.stop = stop
	listed := make(chan struct{})
	t.workers.Go(func() { t.runListings(ctx, sync.OnceFunc(func() { close(listed) })) })
	t.workers.Go(func() { t.runUploads(ctx) })
	t.workers.Go(func() { t.runProbes(ctx) })
	select {
	case <-listed:
	case <-time.After(t.Timeout):
	}
}

// close gives the last uploads a bounded time.
func (t *tier) close() {
	if t.reachable.Load() {
		ctx, cancel := context.WithTimeout(context.Background(), 5*t.Timeout)
		defer cancel()
		t.upload(ctx, true)
	}
	t.stop()
	t.workers.Wait()
}

func (t *tier) counters() *SharedCounters {
	return &SharedCounters{
		PendingUploads: t.outbox.pending(), // first: whoever sees 0 must also see what those uploads counted
		Reachable:      t.reachable.Load(), Blocks: t.catalog.blocks(), UploadsDropped: t.dropped.Load(),
		BytesUploaded: t.uploaded.Load(), BytesFetched: t.fetched.Load(),
		FetchRate: int64(t.pace.fetchRate()), Declined: t.declined.Load(),
	}
}

// acquire takes a lock that is a channel.
func acquire(ctx context.Context, lock chan struct{}) (release func(), err error) {
	select {
	case lock <- struct{}{}:
		return func() { <-lock }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// pause reports whether it slept its whole time.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
