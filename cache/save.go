package cache

import (
	"context"
	"io"
	"slices"
	"sync"

	"rekindle/cache/internal/blocks"
)

// MaxBlockBytes bounds one block's payload, which is held in memory whole. Snapshots have no bound.
const MaxBlockBytes = blocks.MaxBlockBytes

// SaveOption changes how a save behaves.
type SaveOption int

// DropIfBusy is for a caller that holds an engine's memory meanwhile. Its save waits for other saves'
// commits, but is dropped once a compaction, a repair or other upkeep has held the store for two seconds.
const DropIfBusy SaveOption = iota + 1

// Save commits the blocks of c that the store lacks, and returns when they are
// on disk. It asks payload for each, in order and on another goroutine, and
// holds the slices until it returns. Other saves go on while payload runs. A
// chain that is larger than the store keeps the prefix that fits.
func (s *Store) Save(ctx context.Context, c Chain, payload func(index int) ([]byte, error), options ...SaveOption) error {
	return s.budget.Save(ctx, c.Sized(), payload, s.beginSave(ctx, c.Sized(), slices.Contains(options, DropIfBusy)))
}

// SaveSnapshot streams size bytes from r into the store, as the whole state after the last token of c.
func (s *Store) SaveSnapshot(ctx context.Context, c Chain, size int64, r io.Reader, options ...SaveOption) error {
	return s.budget.SaveSnapshot(ctx, c.Sized(), size, r, s.beginSave(ctx, c.Sized(), slices.Contains(options, DropIfBusy)))
}

// RemoveSnapshots deletes from the disk those at these positions along c.
func (s *Store) RemoveSnapshots(ctx context.Context, c Chain, positions ...int) error {
	return s.budget.RemoveSnapshots(ctx, c.Sized(), positions)
}

// Enqueue runs save in the background, after the saves before it, so its payloads should be
// at hand. It counts as pending until then, and bytes is what it holds while it waits.
// If the queue is full, save is counted as dropped and never called.
func (s *Store) Enqueue(bytes int64, save func(context.Context) error) bool {
	return s.budget.Enqueue(bytes, save)
}

// ReserveSave counts a save that is yet to begin as pending, until done is called. Further calls of done do nothing.
func (s *Store) ReserveSave() (done func()) {
	s.budget.PendingSaves.Add(1)
	return sync.OnceFunc(func() { s.budget.PendingSaves.Add(-1) })
}
