package budget

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"sync/atomic"

	"rekindle/cache/internal/blocks"
)

// reservation holds room for a snapshot while it streams in. It stands in the index where
// the snapshot will, but under a random key, because two saves may bring the same snapshot.
// It is evicted like any block, so a source that stalls holds no room that others need.
type reservation struct {
	parent    uint64
	withdrawn func() bool // that of the save's Terms
	payloads  []uint64    // the ids of what has been staged so far
	abandoned atomic.Bool // set without the write lock, which a failed save may be unable to get
}

// mayBePurged is true if its request has been purged, or is not known.
func (r *reservation) mayBePurged() bool { return r.withdrawn == nil || r.withdrawn() }

func (b *Budget) cancelReservations(which func(*reservation) bool) error {
	var keys []uint64
	for key, r := range b.reservations {
		if which(r) {
			keys = append(keys, key)
		}
	}
	return b.unindexAndDelete(keys)
}

// SaveSnapshot streams size bytes from source into the store, as the whole state after the last token of c.
func (b *Budget) SaveSnapshot(ctx context.Context, c blocks.Chain, size int64, source io.Reader, terms Terms) error {
	return b.save(ctx, c, terms, b.store.MatchSnapshot, func(s *save) error {
		if size < 0 {
			return fmt.Errorf("a snapshot cannot have %d bytes", size)
		}
		have, stored := b.store.Snapshots(c)
		var path []blocks.Pending
		var keys []uint64                               // of path
		tail := blocks.Step{Parent: c.Namespace.Root()} // the tokens after the last whole block
		for i, st := range c.Steps(blocks.KindPath) {
			if len(st.Tokens) < c.BlockTokens {
				tail.Tokens = st.Tokens
				break
			}
			tail.Parent = st.Self
			if n := s.newNode(blocks.KindPath, st); i < len(stored) {
				s.keep(n)
			} else {
				path, keys = append(path, blocks.Pending{Node: n}), append(keys, n.Key)
			}
		}
		if last := len(have) - 1; last >= 0 && have[last].Tokens == len(c.Tokens) {
			s.keep(have[last].Node())
			s.announce(true)
			return nil
		}
		tail.Self = tail.Parent.Child(blocks.KindSnapshot, tail.Tokens)
		n := s.newNode(blocks.KindSnapshot, tail)
		n.Size = size
		s.announce(true, append(keys, n.Key)...)
		b.noteOffer(c, n)
		if size > b.maxCost() || n.Cost() > s.room() {
			return errTooLarge
		}
		cost := n.Cost() + int64(len(path))*new(blocks.Node).Cost()
		if cost > s.allowance(len(c.Tokens)) {
			return errPassedOver
		}
		b.ledger.spend(cost, s.now)
		if err := s.commit(path...); err != nil {
			return err
		}
		return s.stream(n, source)
	})
}

// stream commits a payload batch by batch, and its node last.
func (s *save) stream(n *blocks.Node, source io.Reader) error {
	b, key, r := s.budget, rand.Uint64(), &reservation{parent: n.Parent, withdrawn: s.terms.Withdrawn}
	if len(s.path) > 0 { // by which the policy knows the reservation for the snapshot's stand-in
		s.announce(true, key)
	}
	if err := s.reserve(key, n); err != nil {
		return err
	}
	b.reservations[key] = r
	defer func() {
		if !s.locked || b.reservations[key] == r {
			r.abandoned.Store(true)
			b.store.RequestUpkeep()
		}
	}()
	buffer := make([]byte, min(n.Size, max(b.store.BatchBytes()/blocks.PieceBytes, 1)*blocks.PieceBytes))
	for left := n.Size; left > 0; left -= int64(len(buffer)) {
		buffer = buffer[:min(left, int64(len(buffer)))]
		var sourceErr error
		err := s.whileUnlocked(func() {
			_, sourceErr = io.ReadFull(source, buffer)
			n.AddSums(buffer)
		})
		if err != nil || sourceErr != nil {
			return cmp.Or(sourceErr, err)
		}
		if b.reservations[key] != r { // evicted or cancelled meanwhile, with its pieces
			return errNoRoom
		}
		if err := s.write(int64(len(buffer)), []uint64{key}, func(w blocks.Writer) error { return w.Stage(n, buffer) }); err != nil {
			return err
		}
		r.payloads = []uint64{n.Payload}
	}
	// The node takes the reservation's place. If it is not committed, the pieces still go with the reservation.
	s.index().Remove(key)
	duplicate := b.isIndexed(n.Key)
	err := s.commit(blocks.Pending{Node: n})
	if err == nil && !duplicate {
		delete(b.reservations, key)
	}
	return err
}

// reserve makes room for n, and leaves key in its place in the index.
func (s *save) reserve(key uint64, n *blocks.Node) error {
	if n.Cost() > s.room() {
		return errNoRoom
	}
	s.batch = []blocks.Pending{{Node: &blocks.Node{Link: blocks.Link{Key: key}, Parent: n.Parent, Size: n.Size}}}
	err := s.makeRoom()
	if err == nil && len(s.batch) == 0 {
		err = errNoRoom
	}
	s.batch = nil
	return err // after any other error the indexes are read again
}
