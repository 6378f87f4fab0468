package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"rekindle/cache/evict"
)

type pending struct {
	*node
	data []byte // nil for a node without a payload, or whose payload is staged
}

// chainWriter commits one chain in bounded batches, parents first. Its caller holds Store.writing.
type chainWriter struct {
	ctx   context.Context
	store *Store
	chain Chain
	index *evict.Index
	space uint64
	now   time.Time

	path     []uint64 // the chain's keys that are on disk
	recorded int      // how much of path has had its use committed
	batch    []pending
	cost     int64  // of path and batch
	outgrown uint64 // a short block that the batch's first block extends, or 0
}

func (w *chainWriter) batchLimit() int64 { return min(maxBatchBytes, w.store.db.maxSize/8) }

func (w *chainWriter) batchBytes() (total int64) {
	for _, p := range w.batch {
		total += int64(len(p.data))
	}
	return total
}

func (w *chainWriter) add(n *node, data []byte) error {
	if err := w.vet(n); err != nil {
		return cmp.Or(w.flush(), err)
	}
	if w.batch = append(w.batch, pending{n, data}); w.batchBytes() >= w.batchLimit() {
		return w.flush()
	}
	return nil
}

// vet refuses a node that cannot be stored, before anything is evicted for it.
func (w *chainWriter) vet(n *node) error {
	for _, index := range w.store.indexes {
		if index.Has(n.key) {
			return w.store.keyTaken(n)
		}
	}
	if w.cost += n.cost(); w.cost > w.store.room(w.chain.Namespace.Tenant) {
		return errNoRoom
	}
	return nil
}

// keyTaken explains a key that the index has and a lookup did not find: a collision, or damage.
func (s *Store) keyTaken(n *node) error {
	return s.db.view(func(_ *handle, tx *bolt.Tx) error {
		stored, err := getNode(rootTree(tx).bucket(bucketNodes), n.key)
		switch {
		case s.isCondemned(n.key):
			return errUnavailable // until the next write has removed it
		case stored != nil && stored.link != n.link:
			return errors.New("another chain has this block's key")
		}
		return cmp.Or(err, fmt.Errorf("%w: a record cannot be found", errDamagedFile))
	})
}

// keep continues the chain through a node that is on disk.
func (w *chainWriter) keep(n *node) {
	w.path, w.cost = append(w.path, n.key), w.cost+n.cost()
}

// flush commits as much of the batch as there is room for.
func (w *chainWriter) flush() error {
	noRoom := w.admit()
	if noRoom != nil && !errors.Is(noRoom, errNoRoom) {
		return noRoom
	}
	if err := w.commitBatch(); err != nil {
		w.withdraw()
		return err
	}
	return noRoom
}

// admit enters the batch in the index and evicts to fit it.
func (w *chainWriter) admit() error {
	for _, p := range w.batch {
		w.index.Add(p.parent, evict.Block{Key: p.key, Size: p.cost()}, w.now)
	}
	if len(w.batch) == 0 {
		return nil
	}
	wanted := len(w.batch)
	err := w.store.evict(w.chain.Namespace.Tenant, 0, func(victim uint64) fate {
		if len(w.batch) == 0 {
			return fateStop
		}
		if last := len(w.batch) - 1; victim == w.batch[last].key {
			w.batch = w.batch[:last]
			return fateUnwritten
		}
		return fateDelete
	})
	if err != nil {
		w.withdraw()
		return err
	}
	if len(w.batch) < wanted {
		return errNoRoom
	}
	return nil
}

// withdraw takes an uncommitted batch back out of the index.
func (w *chainWriter) withdraw() {
	for _, p := range slices.Backward(w.batch) {
		w.index.Remove(p.key)
	}
	w.batch = nil
}

func (w *chainWriter) commitBatch() error {
	path := w.path
	var bytes int64
	for _, p := range w.batch {
		path, bytes = append(path, p.key), bytes+p.size
	}
	if len(path) == w.recorded {
		return nil
	}
	head, outgrown := path[len(path)-1], w.outgrown != 0 && len(w.batch) > 0
	err := w.commit(w.batchBytes(), func(tx *bolt.Tx) error {
		for _, p := range w.batch {
			if err := putNode(tx, p); err != nil {
				return err
			}
		}
		// It has children only if the namespace was also saved with shorter blocks.
		if outgrown && !hasChildren(tx, w.outgrown) {
			if err := deleteNode(tx, w.outgrown); err != nil {
				return err
			}
		}
		return errors.Join(putUse(tx, head, w.now), w.putSpace(tx, path))
	})
	if err != nil {
		return err
	}
	if outgrown {
		w.index.Remove(w.outgrown)
	}
	w.store.tally.written.Add(bytes)
	w.path, w.recorded, w.batch, w.outgrown = path, len(path), nil, 0
	return nil
}

// commit evicts more and tries again when the free pages are too scattered to hold the data.
func (w *chainWriter) commit(bytes int64, put func(*bolt.Tx) error) error {
	s := w.store
	if bytes > pieceBytes && s.indexed != nil {
		defer writeBehind(s.indexed.file)()
	}
	for extra := max(bytes, 64<<10); ; extra *= 2 {
		if err := w.ctx.Err(); err != nil {
			return err
		}
		err := s.db.update(s.indexed, true, put)
		if !errors.Is(err, bolterrors.ErrMaxSizeReached) {
			return err
		}
		before := s.indexedBytes()
		err = s.evict(w.chain.Namespace.Tenant, extra, func(victim uint64) fate {
			if slices.Contains(w.path, victim) || slices.ContainsFunc(w.batch, func(p pending) bool { return p.key == victim }) {
				return fateStop
			}
			return fateDelete
		})
		if err != nil {
			return err
		}
		if s.indexedBytes() == before {
			return errNoRoom
		}
	}
}

func putNode(tx *bolt.Tx, p pending) (err error) {
	if p.data != nil {
		if p.payload, err = tx.Bucket(bucketPieces).NextSequence(); err != nil {
			return err
		}
	}
	return errors.Join(
		putPieces(tx, p.payload, 0, p.data),
		tx.Bucket(bucketStaged).Delete(key64(p.payload)),
		tx.Bucket(bucketNodes).Put(key64(p.key), p.encode()),
		tx.Bucket(bucketEdges).Put(p.edge(), key64(p.key)),
	)
}

func putUse(tx *bolt.Tx, key uint64, at time.Time) error {
	return tx.Bucket(bucketUsed).Put(key64(key), key64(uint64(at.UnixNano())))
}

func (w *chainWriter) putSpace(tx *bolt.Tx, path []uint64) error {
	old, err := getSpace(tx.Bucket(bucketSpaces), w.space)
	if err != nil {
		return err
	}
	others := slices.DeleteFunc(old.Heads, func(key uint64) bool { return key == w.outgrown || slices.Contains(path, key) })
	heads := append([]uint64{path[len(path)-1]}, others[:min(len(others), maxHeads-1)]...)
	ns := w.chain.Namespace
	return putJSON(tx.Bucket(bucketSpaces), key64(w.space), space{ns.Fingerprint, ns.Tenant, ns.Salt, ns.Label, w.chain.blockTokens(), w.now, heads})
}
