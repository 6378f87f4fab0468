package cache

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	bolt "go.etcd.io/bbolt"

	"rekindle/cache/evict"
)

// keepUp does the writing that no save is there to do.
func (s *Store) keepUp(ctx context.Context) {
	s.beginUpkeep()
	defer s.doneWriting()
	err := s.catchUp(ctx)
	if err == nil {
		err = s.commitUses()
	}
	if err == nil {
		err = s.expire()
	}
	for tenant := range maps.Clone(s.indexes) {
		if err == nil {
			err = s.evict(tenant, 0, alwaysDelete)
		}
	}
	// Only a lowered max_size leaves the file this large, and a file never shrinks by itself.
	if err == nil && s.db.size() > s.db.maxSize+s.db.maxSize/16 {
		err = s.compact(ctx)
	}
	s.failedUnlessKnown("tidy the store", err)
}

// catchUp readies the store for a write: the file is open and sound, the index
// describes it, and what readers noted has been applied.
func (s *Store) catchUp(ctx context.Context) error {
	s.noted.Lock()
	if len(s.condemned) > 0 {
		s.checked = nil // damage seldom comes alone
	}
	s.noted.Unlock()
	err := s.ensureIndex(ctx)
	if errors.Is(err, errUnavailable) { // the file turned out damaged, and has been set aside
		err = s.ensureIndex(ctx)
	}
	if err != nil {
		return err
	}
	if repaired, err := s.salvage(ctx); err != nil {
		return err
	} else if repaired {
		return s.catchUp(ctx)
	}
	s.noted.Lock()
	touched, condemned := s.touched, slices.Collect(maps.Keys(s.condemned))
	s.touched = nil
	s.noted.Unlock()
	for _, t := range touched {
		if index := s.indexFor(t.tenant); index.Has(t.key) {
			index.Use(t.key, t.at)
			s.unwrittenUses[t.key] = t.at
		}
	}
	if err := s.deleteTrees(condemned); err != nil {
		return err
	}
	s.noted.Lock()
	defer s.noted.Unlock()
	for _, key := range condemned {
		delete(s.condemned, key)
	}
	return nil
}

// commitUses lets eviction and expiry remember, after a restart, the loads that no save followed.
func (s *Store) commitUses() error {
	if len(s.unwrittenUses) == 0 {
		return nil
	}
	defer clear(s.unwrittenUses)
	return s.db.update(s.indexed, false, func(tx *bolt.Tx) (err error) {
		for key, at := range s.unwrittenUses {
			if tx.Bucket(bucketNodes).Get(key64(key)) != nil {
				err = errors.Join(err, putUse(tx, key, at))
			}
		}
		return err
	})
}

// commitLastUses is for Close, which must not wait for an index to be built.
func (s *Store) commitLastUses() {
	if s.indexed != nil && s.indexed == s.db.current.Load() && s.catchUp(context.Background()) == nil {
		s.failedUnlessKnown("tidy the store", s.commitUses())
	}
}

// ensureIndex reads every record, which takes a while in a large store. Lookups do not need it.
func (s *Store) ensureIndex(ctx context.Context) error {
	h, err := s.db.writable()
	if err == nil && (h.suspect.Swap(false) || h != s.checked) {
		if err = s.db.view(func(h *handle, _ *bolt.Tx) error { return checkPages(ctx, h.file) }); err == nil {
			s.checked = h
		}
	}
	if err != nil || h == s.indexed {
		return err
	}
	s.indexes = map[string]*evict.Index{}
	staged := false
	err = s.db.view(func(_ *handle, tx *bolt.Tx) error {
		first, _ := tx.Bucket(bucketStaged).Cursor().First()
		staged = first != nil
		return s.readIndex(ctx, tx)
	})
	if err == nil && staged {
		err = s.db.update(h, false, clearStaged)
	}
	if err == nil {
		s.indexed = h
	}
	return err
}

func (s *Store) readIndex(ctx context.Context, tx *bolt.Tx) error {
	type entry struct {
		parent, space uint64
		cost, created int64
	}
	spaces, err := allSpaces(tx)
	if err != nil {
		return err
	}
	entries := map[uint64]entry{}
	err = eachNode(tx, func(n *node) error {
		entries[n.key] = entry{n.parent, n.space, n.cost(), n.created}
		return ctx.Err()
	})
	if err != nil {
		return err
	}
	for _, e := range entries {
		_, hasParent := entries[e.parent]
		if _, hasSpace := spaces[e.space]; !hasSpace || !hasParent && e.parent != e.space {
			return fmt.Errorf("%w: a block has lost its parent or its namespace", errDamagedFile)
		}
	}
	used, now := tx.Bucket(bucketUsed), time.Now().UnixNano()
	var add func(key uint64)
	add = func(key uint64) {
		e, unread := entries[key]
		if !unread {
			return
		}
		delete(entries, key)
		add(e.parent)
		index := s.indexFor(spaces[e.space].Tenant)
		index.Add(e.parent, evict.Block{Key: key, Size: e.cost}, time.Unix(0, min(e.created, now)))
		if at := used.Get(key64(key)); len(at) == 8 {
			index.Use(key, time.Unix(0, min(int64(binary.BigEndian.Uint64(at)), now)))
		}
	}
	for key := range entries {
		add(key)
	}
	return nil
}
