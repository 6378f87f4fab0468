// Package budget decides what the KV file admits and what it evicts. Every write
// goes through it: saves, expiry, quotas, pins, purges, compaction and repair.
//
// Invariants:
//
//  1. One writer at a time holds the write lock, and never while it waits for a
//     payload. A stalled engine delays its own save, and by half a second one of the same blocks.
//  2. The eviction indexes describe the file, plus what is about to be committed.
//     After any doubt they are read again. index.go has the one exception, just after a start.
//  3. Room is made before data is written, and eviction takes leaves before their parents.
//     A tenant over its quota evicts only its own blocks.
//  4. The save queue is bounded, and dropped saves are counted.
//  5. A pin that fits is neither evicted nor expired. The size, the disk and the quotas outrank it.
package budget

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"rekindle/cache/evict"
	"rekindle/cache/internal/blocks"
)

// Options configure a Budget.
type Options struct {
	MaxAge     time.Duration    // entries unused for longer are removed; 0 keeps them
	Quotas     map[string]int64 // bytes by tenant
	Eviction   string           // a name that evict.New accepts
	QueueBytes int64            // the most that queued saves may hold
	MinFree    int64            // bytes to leave free on the disk; 0 means the default of MeasureDisk
	// MaxDailyWrites bounds the bytes that saves write within any day; 0 sets no limit.
	MaxDailyWrites int64
	Notes          Notes // keeps the count of those, and what eviction has learnt, through a restart; may be nil
	// Saved, if set, is told of the end of each chain that a save leaves on the disk.
	Saved func(head uint64, tenant string)
	// Asked, if set, reports whether some tokens are those of a request that was sent to be stored, with its reply.
	Asked func(tokens []int32) bool
	// Unmatched, if set, lists the roots of the namespaces that are evicted before all others.
	Unmatched func() []uint64
	Log       *slog.Logger // may be nil
	// BeforeIndexing, if set, lets a test make the first indexing as slow as a large store's.
	BeforeIndexing func()
}

// Counters are a Budget's figures since it began.
type Counters struct {
	BytesWritten, BlocksEvicted, PendingSaves, SavesDropped atomic.Int64
	SavesPassedOver, TokensPassedOver                       atomic.Int64 // for MaxDailyWrites
}

// Usage is one tenant's share of the store, in bytes.
type Usage struct {
	Bytes int64 `json:"bytes"`
	Quota int64 `json:"quota"` // 0 is none
}

// Budget is the only writer of a blocks.Store. It is safe for concurrent use.
type Budget struct {
	Counters
	store   *blocks.Store
	saved   func(head uint64, tenant string)
	queue   queue
	ledger  *ledger
	startup *startup
	minFree atomic.Int64
	// receiving has, under the key of each batch's first block, a channel that is closed once the batch has arrived or failed.
	receiving sync.Map
	usage     atomic.Pointer[map[string]Usage] // as the last writer left it
	pinStatus atomic.Pointer[[]PinStatus]      // the same

	writing      *semaphore.Weighted       // the write lock
	busySince    atomic.Pointer[time.Time] // nil unless it is held for upkeep, which can take long
	maxBusyWait  time.Duration             // of a save with dropIfBusy
	opts         Options                   // this and the fields below are guarded by writing
	writer       blocks.Writer             // of the file that indexes describes, or zero
	indexes      map[string]*evict.Index   // by tenant
	indexing     bool                      // they are provisional, until finishIndexing
	indexings    int                       // counts how often they have been read
	putOff       []func() error            // removals that came while they were provisional
	reservations map[uint64]*reservation   // by their keys in indexes
	unsavedUses  map[uint64]time.Time
	pins         []*pin           // the oldest first
	passing      []*pin           // what exports and imports hold
	held         holds            // in indexes
	offers       []offer          // the latest
	blockCosts   map[string]int64 // of the latest whole block that a save brought, by modelOf
	warnedOfDisk time.Time
	lessonsKept  time.Time
	learnt       bool // there has been a save since then

	stop    context.CancelFunc
	workers sync.WaitGroup
}

// Start begins the work in the background, until Stop.
func Start(store *blocks.Store, opts Options) *Budget {
	ctx, stop := context.WithCancel(context.Background())
	b := &Budget{
		store: store, saved: opts.Saved, opts: opts, writing: semaphore.NewWeighted(1), maxBusyWait: 2 * time.Second,
		unsavedUses: map[uint64]time.Time{}, blockCosts: map[string]int64{}, stop: stop,
	}
	b.queue.jobs, b.queue.maxBytes = make(chan job, MaxQueuedSaves), opts.QueueBytes
	b.ledger, b.pins = openLedger(opts.Notes, opts.MaxDailyWrites), b.readPins()
	b.publishPins()
	b.indexes, b.reservations = map[string]*evict.Index{}, map[uint64]*reservation{}
	b.minFree.Store(opts.MinFree)
	b.measureRoom()
	b.beginIndexing()
	b.workers.Go(b.runQueue)
	b.workers.Go(func() { b.runUpkeep(ctx, opts.MaxAge) })
	return b
}

// Stop finishes the queued saves and ends the work in the background. The notes are then up to date.
func (b *Budget) Stop() {
	b.queue.close()
	b.stop()
	b.workers.Wait()
	b.startup.cancel()
	<-b.startup.done
	_ = b.lock(context.Background()) // It cannot fail: the context is never cancelled.
	defer b.unlock()
	if b.learnt {
		b.keepLessons()
	}
}

// Close follows Stop. It commits the last uses, unless that would mean indexing, and closes the file.
func (b *Budget) Close() error {
	_ = b.lock(context.Background()) // It cannot fail: the context is never cancelled.
	defer b.unlock()
	if b.hasIndexes() && !b.store.RepairDue() && b.prepare(context.Background()) == nil {
		b.store.Report("tidy the store", b.commitUses())
	}
	return b.store.File.Close()
}

// SetQuotas replaces Options.Quotas.
func (b *Budget) SetQuotas(quotas map[string]int64) {
	_ = b.lock(context.Background()) // It cannot fail: the context is never cancelled.
	b.opts.Quotas = quotas
	b.unlock()
	b.store.RequestUpkeep()
}

// Usage returns the shares by tenant, which the caller must not change. It never waits for a commit.
func (b *Budget) Usage() map[string]Usage {
	if usage := b.usage.Load(); usage != nil {
		return *usage
	}
	return nil
}

// hasIndexes reports whether they describe the whole file.
func (b *Budget) hasIndexes() bool { return !b.indexing && b.writer.IsCurrent() }

// publishUsage leaves the shares where Usage can read them.
func (b *Budget) publishUsage() {
	usage := map[string]Usage{}
	for tenant, quota := range b.opts.Quotas {
		usage[tenant] = Usage{Quota: quota}
	}
	for tenant, index := range b.indexes {
		if index.Size() > 0 && b.hasIndexes() {
			usage[tenant] = Usage{index.Size(), b.opts.Quotas[tenant]}
		}
	}
	b.usage.Store(&usage)
}
