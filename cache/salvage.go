package cache

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// A damaged KV file is set aside, and a new one begun. What still verifies is then copied
// over, the latest chains first, and lookups find each as it arrives. A kill meanwhile
// loses nothing: the next start finds the damaged file, and goes on.

const (
	damagedSuffix = ".damaged"
	// salvagePatience is how long a start waits for a repair, so that the first requests hit.
	salvagePatience = 2 * time.Second
)

// salvage runs under Store.writing, before anything else is written. It reports whether there was a damaged file.
func (s *Store) salvage(ctx context.Context) (found bool, err error) {
	path := s.db.path + damagedSuffix
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return true, errors.Join(err, os.Remove(path))
	}
	defer file.Close()
	r, err := scavenge(ctx, file)
	c := &salvager{store: s, to: s.indexed, from: r, copied: map[uint64]bool{}}
	s.indexed = nil // the index does not describe what is copied
	if err == nil {
		err = c.copyAll(ctx)
	}
	if ctx.Err() != nil {
		return true, ctx.Err()
	}
	if err != nil && !errors.Is(err, errNoRoom) && !errors.Is(err, bolterrors.ErrMaxSizeReached) {
		s.Failed("repair kv.db", err) // the disk may have no room for both, so the rest is given up
	}
	s.opts.Log.Info("repaired kv.db", "bytes_kept", c.cost)
	return true, removeFile(path)
}

// awaitSalvage waits briefly for the repair of a file that was found damaged on opening.
func (s *Store) awaitSalvage() {
	for deadline := time.Now().Add(salvagePatience); time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		if _, err := os.Stat(s.db.path + damagedSuffix); err != nil {
			return
		}
	}
}

type salvager struct {
	store  *Store
	to     *handle
	from   *remains
	copied map[uint64]bool // by key, once tried
	cost   int64

	payloads   uint64
	batch      []func(*bolt.Tx) error
	batchBytes int64
}

func (c *salvager) copyAll(ctx context.Context) error {
	// An earlier attempt may have been cut short.
	err := c.store.db.view(func(_ *handle, tx *bolt.Tx) error {
		c.payloads = tx.Bucket(bucketPieces).Sequence()
		return eachNode(tx, func(n *node) error {
			c.copied[n.key], c.cost = true, c.cost+n.cost()
			return nil
		})
	})
	lastUse := map[uint64]int64{}
	for key, copies := range c.from.nodes {
		for _, n := range copies {
			if n.kind != kindPath { // those are copied only on the way to a snapshot
				lastUse[key] = max(lastUse[key], n.created, c.from.used[key])
			}
		}
	}
	for _, key := range slices.SortedFunc(maps.Keys(lastUse), func(a, b uint64) int { return cmp.Compare(lastUse[b], lastUse[a]) }) {
		if err != nil || ctx.Err() != nil {
			break
		}
		_, err = c.copyChain(key)
	}
	return cmp.Or(c.flush(), err)
}

// copyChain copies a node after all that it follows (invariant 3), and reports whether it could.
func (c *salvager) copyChain(key uint64) (ok bool, err error) {
	if ok, tried := c.copied[key]; tried {
		return ok, nil
	}
	c.copied[key] = false
	n := c.from.whole(key)
	if n == nil {
		return false, nil
	}
	sp, ok := c.from.spaces[n.space]
	if ok && n.parent != n.space {
		ok, err = c.copyChain(n.parent)
	} else if ok {
		c.batch = append(c.batch, func(tx *bolt.Tx) error { return putJSON(tx.Bucket(bucketSpaces), key64(n.space), sp) })
	}
	if !ok || err != nil {
		return false, err
	}
	if c.cost+n.cost() > c.store.budget() {
		return false, errNoRoom
	}
	c.copied[key], c.cost = true, c.cost+n.cost()
	return true, c.copyNode(n)
}

func (c *salvager) copyNode(n *node) error {
	moved := *n
	c.payloads++
	moved.payload = c.payloads
	for _, e := range piecesOf(n, "") {
		data, err := c.from.read(e)
		if err != nil {
			return err
		}
		c.batch = append(c.batch, func(tx *bolt.Tx) error {
			return errors.Join(tx.Bucket(bucketStaged).Put(key64(moved.payload), nil), putPieces(tx, moved.payload, e.first, data))
		})
		c.batchBytes += e.size
		if c.batchBytes >= min(maxBatchBytes, c.store.db.maxSize/8) {
			if err := c.flush(); err != nil {
				return err
			}
		}
	}
	c.batch = append(c.batch, func(tx *bolt.Tx) error {
		if at := c.from.used[n.key]; at > 0 {
			if err := putUse(tx, n.key, time.Unix(0, at)); err != nil {
				return err
			}
		}
		return putNode(tx, pending{node: &moved})
	})
	return nil
}

func (c *salvager) flush() error {
	batch := c.batch
	c.batch, c.batchBytes = nil, 0
	return c.store.db.update(c.to, true, func(tx *bolt.Tx) error {
		for _, put := range batch {
			if err := put(tx); err != nil {
				return err
			}
		}
		return tx.Bucket(bucketPieces).SetSequence(c.payloads)
	})
}
