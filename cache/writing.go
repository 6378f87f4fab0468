package cache

import (
	"context"
	"errors"
	"time"
)

// SaveOption changes how a save behaves.
type SaveOption int

// Hurried is for a caller that holds an engine's memory meanwhile. Its save waits for other
// saves, but is dropped once a compaction, a purge or indexing has taken hurriedPatience.
const Hurried SaveOption = iota + 1

const hurriedPatience = 2 * time.Second

var errStalled = errors.New("the store is busy compacting or indexing")

// lock is a mutex that a waiter can give up on.
type lock chan struct{}

func (l lock) Lock()   { l <- struct{}{} }
func (l lock) Unlock() { <-l }

// beginUpkeep locks writing, until doneWriting, for work that takes long in a large store.
func (s *Store) beginUpkeep() {
	s.writing.Lock()
	s.upkeepBegan.Store(new(time.Now()))
}

// beginSave locks writing, until doneWriting, and catches up. After an error the lock is not held.
func (s *Store) beginSave(ctx context.Context, hurried bool) error {
	if !hurried {
		s.beginUpkeep()
	} else if s.beginUpkeepSoon() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, s.patience, errStalled)
		defer cancel()
	} else {
		return errStalled
	}
	err := s.catchUp(ctx)
	if err == nil {
		s.upkeepBegan.Store(nil)
		return nil
	}
	s.doneWriting()
	if errors.Is(err, context.DeadlineExceeded) && errors.Is(context.Cause(ctx), errStalled) {
		s.queue.askForUpkeep() // which has the time
		return errStalled
	}
	return err
}

// beginUpkeepSoon is beginUpkeep, unless other upkeep has been running for long.
func (s *Store) beginUpkeepSoon() bool {
	for {
		if began := s.upkeepBegan.Load(); began != nil && time.Since(*began) > s.patience {
			return false
		}
		select {
		case s.writing <- struct{}{}:
			s.upkeepBegan.Store(new(time.Now()))
			return true
		case <-time.After(s.patience / 8):
		}
	}
}

func (s *Store) doneWriting() {
	s.publishUsage()
	s.upkeepBegan.Store(nil)
	s.writing.Unlock()
}
