package blocks

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"slices"
	"syscall"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache/internal/boltfile"
)

var (
	errEvicted = errors.New("a block left the store while it was being read")
	// ErrChecksum is the usual cause of a DamagedError.
	ErrChecksum = errors.New("checksum mismatch")
	// ErrRemote marks a failed fetch, which has been counted.
	ErrRemote = errors.New("the shared tier failed")
)

// DamagedError is a payload that is not what was saved.
type DamagedError struct {
	Node  *Node
	Cause error
}

func (e DamagedError) Error() string {
	return fmt.Sprintf("a stored block is damaged (%v); dropping it", e.Cause)
}

// AlreadyCounted reports whether an error from Read has been dealt with, so that its caller need only treat it as a miss.
func AlreadyCounted(err error) bool {
	return errors.As(err, &DamagedError{}) || errors.Is(err, errEvicted) || errors.Is(err, boltfile.ErrUnavailable) || errors.Is(err, ErrRemote)
}

// Extent is a run of one node's pieces, on the disk or, if it names a pack, in the shared tier.
type Extent struct {
	Node  *Node
	Pack  string
	First int // the number of its first piece
	Size  int64
}

// Whole is the block's payload as one extent.
func (b Block) Whole() Extent { return Extent{b.node, b.pack, 0, b.Bytes} }

// Pieces is the block's payload as an extent for each piece.
func (b Block) Pieces() []Extent { return b.node.Pieces(b.pack) }

// Pieces is the node's payload as an extent for each piece.
func (n *Node) Pieces(pack string) []Extent {
	extents := make([]Extent, len(n.Sums))
	for i := range extents {
		extents[i] = Extent{n, pack, i, min(PieceBytes, n.Size-int64(i)*PieceBytes)}
	}
	return extents
}

// Offset is where the extent lies in its pack.
func (e Extent) Offset() int64 { return int64(e.Node.Payload) + int64(e.First)*PieceBytes }

// Verifies reports whether data is the extent's content.
func (e Extent) Verifies(data []byte) bool {
	sums := e.Node.Sums[e.First:]
	for piece := range slices.Chunk(data, PieceBytes) {
		if xxhash.Sum64(piece) != sums[0] {
			return false
		}
		sums = sums[1:]
	}
	return true
}

// localPieces yields the key of each piece on the disk, with the index of its extent.
func localPieces(extents []Extent) iter.Seq2[int, []byte] {
	return func(yield func(int, []byte) bool) {
		for i, e := range extents {
			for n := 0; e.Pack == "" && n < piecesIn(e.Size); n++ {
				if !yield(i, pieceKey(e.Node.Payload, e.First+n)) {
					return
				}
			}
		}
	}
}

// readLocal fills the buffers with the extent, and verifies it where it has landed.
func (s *Store) readLocal(e Extent, into boltfile.Buffers) error {
	return s.File.View(func(tx boltfile.Tx) (err error) {
		pieces, sound := tx.Tree(bucketPieces), true
		for i := e.First; i < e.First+piecesIn(e.Size) && err == nil && sound; i++ {
			piece := into.Take(PieceBytes)
			err = tx.ReadBlob(pieces, pieceKey(e.Node.Payload, i), piece)
			sound = piece.Sum() == e.Node.Sums[i]
		}
		if s.countReadFailure(e.Node.Key, err) {
			s.File.Failed("read a block", err)
			return boltfile.ErrUnavailable
		}
		if err == nil && sound {
			return nil
		}
		damage := DamagedError{e.Node, cmp.Or(err, ErrChecksum)}
		// It is no damage if the block has been evicted, or saved again, since it was matched.
		now, err := s.finder(tx).node(e.Node.Key)
		if err != nil {
			return err
		}
		if now == nil || now.Payload != e.Node.Payload || now.Created != e.Node.Created {
			return errEvicted
		}
		return damage
	})
}

// countReadFailure reports whether err is the system's and may yet pass, as when a network
// disk is away. Only several failures with no success between them are proof of a bad sector.
func (s *Store) countReadFailure(key uint64, err error) (mayPass bool) {
	const proof = 8
	_, fromSystem := errors.AsType[syscall.Errno](err)
	s.mu.Lock()
	defer s.mu.Unlock()
	if !fromSystem {
		delete(s.readFailures, key)
		return false
	}
	s.readFailures[key]++
	return s.readFailures[key] < proof
}
