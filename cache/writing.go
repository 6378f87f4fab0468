package cache

import (
	"errors"
	"time"
)

// ErrStalled is a hurried save that gave up waiting for the store's upkeep.
var ErrStalled = errors.New("the store is busy compacting or indexing")

const hurriedPatience = 2 * time.Second

// lock is a mutex that a waiter can give up on.
type lock chan struct{}

func (l lock) Lock()   { l <- struct{}{} }
func (l lock) Unlock() { <-l }

// beginUpkeep locks writing, until doneWriting, for work that takes long in a large store.
func (s *Store) beginUpkeep() {
	s.writing.Lock()
	s.upkeepBegan.Store(new(time.Now()))
}

// beginSave is beginUpkeep, as a save begins by catching up. A hurried one waits for other saves, but not for long upkeep.
func (s *Store) beginSave(hurried bool) error {
	if !hurried {
		s.beginUpkeep()
		return nil
	}
	for {
		if began := s.upkeepBegan.Load(); began != nil && time.Since(*began) > hurriedPatience {
			return ErrStalled
		}
		select {
		case s.writing <- struct{}{}:
			s.upkeepBegan.Store(new(time.Now()))
			return nil
		case <-time.After(hurriedPatience / 8):
		}
	}
}

func (s *Store) doneWriting() {
	s.publishUsage()
	s.upkeepBegan.Store(nil)
	s.writing.Unlock()
}
