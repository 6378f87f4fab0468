package cache

import (
	"context"
	"errors"
	"io"

	"rekindle/cache/internal/blocks"
)

// Match is a stored prefix of a chain.
type Match struct {
	Tokens int // the prefix's length
	Blocks []Block
}

// Block is a stored payload of Bytes bytes at its Index in the chain. It holds Tokens
// tokens, of which the first Used belong to the match; fewer only in the last block.
type Block = blocks.Block

func matchOf(m blocks.Match) Match { return Match{m.Tokens(), m} }

// First keeps the first n blocks.
func (m Match) First(n int) Match {
	n = min(n, len(m.Blocks))
	for _, b := range m.Blocks[n:] {
		m.Tokens -= b.Used
	}
	m.Blocks = m.Blocks[:n]
	return m
}

// From leaves out the first n blocks, for an engine that holds them already.
func (m Match) From(n int) Match {
	m.Blocks = m.Blocks[min(n, len(m.Blocks)):]
	return m
}

// Local leaves out the blocks that only the shared tier has.
func (m Match) Local() Match { return m.First(len(blocks.Match(m.Blocks).Local())) }

// Bytes is what loading the match reads.
func (m Match) Bytes() (total int64) {
	for _, b := range m.Blocks {
		total += b.Bytes
	}
	return total
}

// Match finds the longest stored prefix of c, to the token. A failure is an empty match.
// It goes on into the shared tier where fetching is expected to beat prefill.
func (s *Store) Match(c Chain) Match {
	m := s.blocks.Match(c.Sized())
	if s.tier != nil {
		m = s.tier.Match(c.Sized(), m)
	}
	return matchOf(m)
}

// MatchSnapshot finds the snapshot taken furthest along c. The match has one block, or none.
func (s *Store) MatchSnapshot(c Chain) Match {
	m := s.blocks.MatchSnapshot(c.Sized())
	if s.tier != nil {
		m = s.tier.MatchSnapshot(c.Sized(), m)
	}
	return matchOf(m)
}

// Snapshots lists the positions along c at which the disk has a snapshot, in order.
func (s *Store) Snapshots(c Chain) []int {
	found, _ := s.blocks.Snapshots(c.Sized())
	return collect(found, func(b blocks.Block) int { return b.Tokens })
}

// Load hands the payloads of m to use, in order, each verified and valid only
// during the call. It returns how many blocks use accepted. The store counts
// and drops a damaged block, so the next Match ends before it.
func (s *Store) Load(ctx context.Context, m Match, use func(index int, payload []byte) error) (int, error) {
	s.blocks.MarkUsed(m.Blocks)
	return s.blocks.Read(ctx, collect(m.Blocks, blocks.Block.Whole), s.tier, func(i int, payload []byte) error {
		s.counts.read.Add(int64(len(payload)))
		return use(m.Blocks[i].Index, payload)
	})
}

// LoadInto is Load without its copy: several cores read the payloads of m straight into the caller's memory, and
// verify them there. It also takes a snapshot's match. place is called for the blocks in order, a little ahead of
// their reads, and gives non-empty buffers that together have exactly the block's Bytes. They must be left alone until LoadInto
// returns. Only the first n blocks' buffers then hold verified bytes; the others' may hold anything.
func (s *Store) LoadInto(ctx context.Context, m Match, place func(index int) ([][]byte, error)) (n int, err error) {
	s.blocks.MarkUsed(m.Blocks)
	n, err = s.blocks.ReadInto(ctx, m.Blocks, s.tier, func(i int) ([][]byte, error) { return place(m.Blocks[i].Index) })
	s.counts.read.Add(m.First(n).Bytes())
	return n, err
}

// MaxBytesInFlight is the most that LoadPieces has placed and not yet reported, if all of the match is Local.
const MaxBytesInFlight = blocks.MaxBytesInFlight

// LoadPieces is LoadInto for a caller that passes the bytes on as they come, and uses its memory again. It takes the
// payloads as one run of bytes, in pieces of its own choosing. place gives non-empty buffers for exactly the next
// size bytes, and verified says that the next size bytes are sound. Both are called on the caller's goroutine.
func (s *Store) LoadPieces(ctx context.Context, m Match, place func(size int64) ([][]byte, error), verified func(size int64) error) error {
	s.blocks.MarkUsed(m.Blocks)
	return s.blocks.ReadPieces(ctx, m.Blocks, s.tier, place, func(size int64) error {
		s.counts.read.Add(size)
		return verified(size)
	})
}

// ReadAhead has the disk start on m while its caller gets ready to load it, until stop is called.
func (s *Store) ReadAhead(ctx context.Context, m Match) (stop func()) {
	return s.blocks.ReadAhead(ctx, collect(m.Blocks, blocks.Block.Whole), m.Bytes())
}

// LoadSnapshot streams the snapshot that MatchSnapshot found. After an error, what w received is incomplete.
func (s *Store) LoadSnapshot(ctx context.Context, m Match, w io.Writer) error {
	if len(m.Blocks) != 1 {
		return errors.New("the match holds no snapshot")
	}
	s.blocks.MarkUsed(m.Blocks)
	_, err := s.blocks.Read(ctx, m.Blocks[0].Pieces(), s.tier, func(_ int, piece []byte) error {
		s.counts.read.Add(int64(len(piece)))
		_, err := w.Write(piece)
		return err
	})
	return err
}

// AlreadyCounted reports whether an error from Load or LoadSnapshot is the store's own, and so needs no call of Failed.
func AlreadyCounted(err error) bool { return blocks.AlreadyCounted(err) }
