package cache

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"
	bolt "go.etcd.io/bbolt"
)

const (
	// MaxBlockBytes bounds one block's payload, which is held in memory whole. Snapshots have no bound.
	MaxBlockBytes = 512 << 20
	// A commit holds its data twice.
	maxBatchBytes = 16 << 20
	maxHeads      = 32
)

// errNoRoom ends a save early: the rest of its chain is what eviction would take first.
var errNoRoom = errors.New("no room")

// Save commits the blocks of c that the store lacks, and returns when they are
// on disk. It asks payload for each, in order, and holds the slices until it
// returns. A chain that is larger than the store keeps the prefix that fits.
func (s *Store) Save(ctx context.Context, c Chain, payload func(index int) ([]byte, error), options ...SaveOption) error {
	return s.write(ctx, c, s.Match, options, func(w *chainWriter) error {
		have := s.matchDisk(c)
		for i, st := range c.steps(kindBlock) {
			if i < len(have.Blocks) && (have.Blocks[i].node.link == st.self || have.Tokens == len(c.Tokens) && st.start+len(st.tokens) == len(c.Tokens)) {
				w.keep(have.Blocks[i].node)
				continue
			}
			data, err := payload(i)
			if err != nil {
				_ = w.flush() // the blocks before it are good, but this error is the one to report
				return err
			}
			if len(data) > MaxBlockBytes {
				return fmt.Errorf("a block of %d bytes is over the limit of %d", len(data), MaxBlockBytes)
			}
			n := w.newNode(kindBlock, st, int64(len(data)))
			for piece := range slices.Chunk(data, pieceBytes) {
				n.sums = append(n.sums, xxhash.Sum64(piece))
			}
			if i < len(have.Blocks) && have.Blocks[i].Used == have.Blocks[i].Tokens {
				w.outgrown = have.Blocks[i].node.key
			}
			if err := w.add(n, data); err != nil {
				return err
			}
		}
		return nil
	})
}

// SaveSnapshot streams size bytes from r into the store, as the whole state after the last token of c.
func (s *Store) SaveSnapshot(ctx context.Context, c Chain, size int64, r io.Reader, options ...SaveOption) error {
	return s.write(ctx, c, s.MatchSnapshot, options, func(w *chainWriter) error {
		if size < 0 {
			return fmt.Errorf("a snapshot cannot have %d bytes", size)
		}
		if (&node{size: size}).cost() > s.room(c.Namespace.Tenant) {
			return errNoRoom
		}
		have, paths := s.matchDiskSnapshot(c)
		tail := step{parent: c.Namespace.root()}
		for i, st := range c.steps(kindPath) {
			if len(st.tokens) < c.blockTokens() {
				tail.tokens = st.tokens
				break
			}
			tail.parent = st.self
			if n := w.newNode(kindPath, st, 0); i < paths {
				w.keep(n)
			} else if err := w.add(n, nil); err != nil {
				return err
			}
		}
		tail.self = tail.parent.child(kindSnapshot, tail.tokens)
		if have.Tokens == len(c.Tokens) {
			w.keep(have.Blocks[0].node)
			return nil
		}
		return w.stream(w.newNode(kindSnapshot, tail, size), r)
	})
}

func (s *Store) write(ctx context.Context, c Chain, match func(Chain) Match, options []SaveOption, fill func(*chainWriter) error) error {
	if len(c.Tokens) == 0 {
		return nil
	}
	if err := s.beginSave(ctx, slices.Contains(options, Hurried)); errors.Is(err, errStalled) {
		if match(c).Local().Tokens < len(c.Tokens) { // else it was only to be marked as used
			s.Dropped()
		}
		return nil
	} else if err != nil {
		return err
	}
	defer s.doneWriting()
	w := &chainWriter{ctx: ctx, store: s, chain: c, index: s.indexFor(c.Namespace.Tenant), space: c.Namespace.root().key, now: time.Now()}
	err := fill(w)
	if err == nil {
		err = w.flush()
	}
	if w.recorded > 0 { // once, however many commits it took: a policy takes each use for a request
		head := w.path[w.recorded-1]
		w.index.Use(head, w.now)
		delete(s.unwrittenUses, head)
	}
	if s.shared != nil && len(w.path) > 0 {
		s.shared.offer(w.path[len(w.path)-1], c.Namespace.Tenant)
	}
	if errors.Is(err, errNoRoom) {
		s.Dropped()
		return nil
	}
	return err
}

func (w *chainWriter) newNode(k kind, st step, size int64) *node {
	return &node{link: st.self, kind: k, parent: st.parent.key, space: w.space, size: size, created: w.now.UnixNano(), tokens: st.tokens}
}

// stream commits a large payload batch by batch and its node last (invariant 3).
// Until then the payload is marked as staged, so that a crash leaks nothing.
func (w *chainWriter) stream(n *node, r io.Reader) (err error) {
	if err := w.vet(n); err != nil {
		return err
	}
	if err := w.flush(); err != nil {
		return err
	}
	s := w.store
	w.batch = []pending{{node: n}}
	if err := w.admit(); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			w.withdraw()
			_ = s.db.update(s.indexed, false, clearStaged) // else the next start clears it
		}
	}()
	buffer := make([]byte, min(n.size, max(w.batchLimit()/pieceBytes, 1)*pieceBytes))
	for left := n.size; left > 0; left -= int64(len(buffer)) {
		buffer = buffer[:min(left, int64(len(buffer)))]
		if _, err := io.ReadFull(r, buffer); err != nil {
			return err
		}
		first := len(n.sums)
		for piece := range slices.Chunk(buffer, pieceBytes) {
			n.sums = append(n.sums, xxhash.Sum64(piece))
		}
		err := w.commit(int64(len(buffer)), func(tx *bolt.Tx) (err error) {
			if first == 0 {
				if n.payload, err = tx.Bucket(bucketPieces).NextSequence(); err != nil {
					return err
				}
			}
			return errors.Join(tx.Bucket(bucketStaged).Put(key64(n.payload), nil), putPieces(tx, n.payload, first, buffer))
		})
		if err != nil {
			return err
		}
	}
	return w.commitBatch()
}
