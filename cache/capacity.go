package cache

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"time"

	bolt "go.etcd.io/bbolt"

	"rekindle/cache/evict"
)

// Everything here runs under Store.writing.

const deletionsPerCommit = 2048

// budget leaves a tenth of the file for bbolt's own pages and the gaps between payloads.
func (s *Store) budget() int64 { return s.db.maxSize - s.db.maxSize/10 }

// room is the most that one tenant can have stored.
func (s *Store) room(tenant string) int64 {
	if quota := s.opts.Quotas[tenant]; quota > 0 {
		return min(quota, s.budget())
	}
	return s.budget()
}

// SetQuotas replaces Options.Quotas.
func (s *Store) SetQuotas(quotas map[string]int64) {
	s.writing.Lock()
	s.opts.Quotas = quotas
	s.doneWriting()
	s.queue.askForUpkeep()
}

func (s *Store) indexFor(tenant string) *evict.Index {
	if s.indexes[tenant] == nil {
		s.indexes[tenant], _ = evict.New(s.opts.Eviction) // Open has checked the name
	}
	return s.indexes[tenant]
}

func (s *Store) indexedBytes() (total int64) {
	for _, x := range s.indexes {
		total += x.Size()
	}
	return total
}

type fate int

const (
	fateDelete    fate = iota
	fateUnwritten      // it is in the index only
	fateStop
)

func alwaysDelete(uint64) fate { return fateDelete }

// evict removes leaves until the tenant is within its quota and the store is
// within its budget, and at least extra bytes have gone.
func (s *Store) evict(tenant string, extra int64, judge func(victim uint64) fate) error {
	target := s.indexedBytes() - extra
	if target > s.budget() {
		target = s.budget() - s.budget()/512 // a little more, so that most saves need no commit for eviction
	}
	var victims []uint64
	for {
		from := s.indexFor(tenant)
		if from.Size() <= s.room(tenant) {
			if s.indexedBytes() <= target {
				break
			}
			from = s.coldestIndex()
		}
		victim, ok := from.Next()
		if !ok {
			break
		}
		v := judge(victim.Key)
		if v == fateStop {
			break
		}
		if from.Remove(victim.Key); v == fateDelete {
			victims = append(victims, victim.Key)
		}
	}
	s.tally.evicted.Add(int64(len(victims)))
	return s.delete(victims)
}

func (s *Store) coldestIndex() *evict.Index {
	coldest, lowest := s.indexFor(""), evict.Victim{}
	found := false
	for _, x := range s.indexes {
		if victim, ok := x.Next(); ok && (!found || victim.Rank < lowest.Rank) {
			coldest, lowest, found = x, victim, true
		}
	}
	return coldest
}

// expire removes what has gone unused for MaxAge.
func (s *Store) expire() error {
	if s.opts.MaxAge <= 0 {
		return nil
	}
	cutoff := time.Now().Add(-s.opts.MaxAge)
	var victims []uint64
	for _, x := range s.indexes {
		for idle := x.IdleSince(cutoff); len(idle) > 0; idle = x.IdleSince(cutoff) {
			for _, key := range idle {
				x.Remove(key)
			}
			victims = append(victims, idle...)
		}
	}
	return s.delete(victims)
}

// delete commits removals that the index has already made, in the order given: leaves first (invariant 3).
func (s *Store) delete(keys []uint64) error {
	for chunk := range slices.Chunk(keys, deletionsPerCommit) {
		err := s.db.update(s.indexed, false, func(tx *bolt.Tx) error {
			for _, key := range chunk {
				if err := deleteNode(tx, key); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			s.indexed = nil // the index no longer describes the file
			return err
		}
	}
	return nil
}

// deleteTrees removes the nodes and all that follows them.
func (s *Store) deleteTrees(roots []uint64) error {
	if len(roots) == 0 {
		return nil
	}
	var keys []uint64
	err := s.db.view(func(_ *handle, tx *bolt.Tx) error {
		for _, root := range roots {
			keys = append(keys, subtree(tx.Bucket(bucketEdges), root)...)
		}
		return nil
	})
	if err != nil {
		return err
	}
	for _, key := range keys {
		for _, x := range s.indexes {
			x.Remove(key)
		}
	}
	return s.delete(keys)
}

// subtree lists root and its descendants, children before parents.
func subtree(edges *bolt.Bucket, root uint64) []uint64 {
	keys, seen := []uint64{root}, map[uint64]bool{root: true}
	cursor := edges.Cursor()
	for i := 0; i < len(keys); i++ {
		parent := key64(keys[i])
		for k, v := cursor.Seek(parent); bytes.HasPrefix(k, parent); k, v = cursor.Next() {
			if child := binary.BigEndian.Uint64(v); !seen[child] {
				keys, seen[child] = append(keys, child), true
			}
		}
	}
	slices.Reverse(keys)
	return keys
}

func deleteNode(tx *bolt.Tx, key uint64) error {
	n, err := getNode(tx.Bucket(bucketNodes), key)
	if n == nil {
		return err
	}
	err = errors.Join(
		tx.Bucket(bucketEdges).Delete(n.edge()),
		tx.Bucket(bucketNodes).Delete(key64(key)),
		tx.Bucket(bucketUsed).Delete(key64(key)),
		deletePieces(tx, n.payload),
	)
	if err != nil || n.parent != n.space || hasChildren(tx, n.space) {
		return err
	}
	return tx.Bucket(bucketSpaces).Delete(key64(n.space)) // that was the namespace's last chain
}

func hasChildren(tx *bolt.Tx, key uint64) bool {
	k, _ := tx.Bucket(bucketEdges).Cursor().Seek(key64(key))
	return bytes.HasPrefix(k, key64(key))
}

// clearStaged removes the payloads of snapshots whose save never finished.
func clearStaged(tx *bolt.Tx) error {
	staged := tx.Bucket(bucketStaged)
	for k, _ := staged.Cursor().First(); k != nil; k, _ = staged.Cursor().First() {
		if err := errors.Join(deletePieces(tx, binary.BigEndian.Uint64(k)), staged.Delete(k)); err != nil {
			return err
		}
	}
	return nil
}
