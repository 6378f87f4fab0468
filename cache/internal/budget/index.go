package budget

import (
	"context"
	"errors"
	"time"

	"rekindle/cache/evict"
	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
)

// Checking and indexing a large file takes many seconds, so at a start that is done in the background, on the
// file as it was opened. Saves do not wait for it. These early saves only add: they evict and delete nothing,
// and enter their blocks in provisional indexes. What they did is replayed on the real ones once those are ready.

// startupWait is how long after the start a save still waits for the indexes. Those of most stores are ready by then.
const startupWait = time.Second

// startup is the indexing in the background.
type startup struct {
	writer blocks.Writer
	began  time.Time
	cancel context.CancelFunc

	done    chan struct{} // closed once the next three are set
	indexes map[string]*evict.Index
	staged  []uint64 // payloads that an earlier process left unfinished
	err     error

	replay []func(provisional map[string]*evict.Index) // guarded by the write lock
}

// beginIndexing runs before any other use of the budget.
func (b *Budget) beginIndexing() {
	ctx, cancel := context.WithCancel(context.Background())
	s := &startup{began: time.Now(), cancel: cancel, done: make(chan struct{})}
	policy, before := b.opts.Eviction, b.opts.BeforeIndexing
	s.writer = b.store.Survey(ctx, func(tx boltfile.Tx) (err error) {
		if before != nil {
			before()
		}
		s.indexes, s.staged, err = readIndexes(ctx, tx, policy)
		return err
	}, func(err error) {
		s.err = err
		close(s.done)
	})
	b.startup, b.writer, b.indexing = s, s.writer, true
}

func readIndexes(ctx context.Context, tx boltfile.Tx, policy string) (indexes map[string]*evict.Index, staged []uint64, err error) {
	indexes = map[string]*evict.Index{}
	now := time.Now().UnixNano() // a time from the future, after the clock was set back, would never expire
	err = blocks.EachEntry(ctx, tx, func(e blocks.Entry) {
		indexIn(indexes, e.Tenant, policy).Restore(e.Parent, evict.Block{Key: e.Key, Size: e.Cost}, time.Unix(0, min(e.Used, now)))
	})
	return indexes, blocks.Staged(tx), err
}

// await returns once the indexing has ended, or limit has passed since it began.
func (s *startup) await(ctx context.Context, limit time.Duration) {
	if s.hasEnded() {
		return
	}
	select {
	case <-s.done:
	case <-ctx.Done():
	case <-time.After(limit - time.Since(s.began)):
	}
}

// end waits for the indexing, however long it takes.
func (s *startup) end(ctx context.Context) error {
	if s.hasEnded() {
		return nil
	}
	select {
	case <-s.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *startup) hasEnded() bool {
	select {
	case <-s.done:
		return true
	default:
		return false
	}
}

// The methods below run under the write lock.

// maySaveEarly reports whether a save can go on without the indexes. Damage or a lack of room needs them.
func (b *Budget) maySaveEarly() bool {
	return b.indexing && !b.startup.hasEnded() && b.writer.IsUnsuspected() && !b.store.File.HasDamagedFile() &&
		len(b.store.Damaged()) == 0 && b.Disk().spare() > boltfile.MaxCommitBytes
}

// addToIndex enters a block that is about to be committed.
func (b *Budget) addToIndex(tenant string, parent uint64, block evict.Block, now time.Time) {
	b.indexFor(tenant).Add(parent, block, now)
	b.replayLater(func(provisional map[string]*evict.Index) {
		if provisional[tenant].Has(block.Key) { // or else its commit failed
			b.indexFor(tenant).Add(parent, block, now)
		}
	})
}

func (b *Budget) replayLater(change func(provisional map[string]*evict.Index)) {
	if b.indexing {
		b.startup.replay = append(b.startup.replay, change)
	}
}

// finishIndexing waits for the real indexes, and puts them in place of the provisional ones.
// After an error other than that of ctx, the next write reads them again.
func (b *Budget) finishIndexing(ctx context.Context) error {
	s := b.startup
	if err := s.end(ctx); err != nil {
		return err
	}
	provisional, indexes, replay := b.indexes, s.indexes, s.replay
	b.indexing, b.writer, s.indexes, s.replay = false, blocks.Writer{}, nil, nil
	if s.err != nil {
		return s.err
	}
	writer, err := b.store.Writer(ctx)
	if err != nil {
		return err
	}
	if writer != s.writer {
		return boltfile.ErrUnavailable
	}
	return b.useIndexes(writer, indexes, s.staged, func() {
		for _, change := range replay {
			change(provisional)
		}
	})
}

// ensureIndexed reads every record of a file that is new to it, which takes a while in a large store. Lookups do not need it.
func (b *Budget) ensureIndexed(ctx context.Context) error {
	if b.indexing {
		err := b.finishIndexing(ctx)
		if b.indexing {
			return err
		}
		if err != nil && !errors.Is(err, boltfile.ErrUnavailable) {
			b.store.File.Suspect() // the attempt below meets the failure again, if it lasts
		}
	}
	writer, err := b.store.Writer(ctx)
	if err != nil || writer == b.writer {
		return err
	}
	b.writer, b.indexes, b.reservations, b.held = blocks.Writer{}, map[string]*evict.Index{}, map[uint64]*reservation{}, holds{}
	var indexes map[string]*evict.Index
	var staged []uint64
	err = b.store.File.View(func(tx boltfile.Tx) (err error) {
		indexes, staged, err = readIndexes(ctx, tx, b.opts.Eviction)
		return err
	})
	if err != nil {
		return err
	}
	return b.useIndexes(writer, indexes, staged, func() {})
}

func (b *Budget) useIndexes(writer blocks.Writer, indexes map[string]*evict.Index, staged []uint64, catchUp func()) error {
	if err := writer.DeleteStaged(staged); err != nil {
		return err
	}
	b.writer, b.indexes, b.held = writer, indexes, holds{}
	b.indexings++
	b.resumeLessons()
	catchUp()
	b.measureRoom()
	b.relocatePins(true)
	b.store.Report("pin an import", b.resumePendingPins())
	return nil
}
