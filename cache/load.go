package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"

	bolt "go.etcd.io/bbolt"
)

var errEvicted = errors.New("a block left the store while it was being read")

// damagedError is a payload that is not what was saved.
type damagedError struct {
	node  *node
	cause error
}

func (e damagedError) Error() string {
	return fmt.Sprintf("a stored block is damaged (%v); dropping it", e.cause)
}

// Load hands the payloads of m to use, in order, each verified (invariant 2)
// and valid only during the call. It returns how many blocks use accepted. The
// store counts and drops a damaged block, so the next Match ends before it.
func (s *Store) Load(ctx context.Context, m Match, use func(index int, payload []byte) error) (int, error) {
	extents := make([]extent, len(m.Blocks))
	for i, b := range m.Blocks {
		extents[i] = extent{b.node, b.pack, 0, b.Bytes}
	}
	s.noteUse(m.Local())
	return s.readAhead(ctx, extents, func(i int, payload []byte) error {
		s.tally.read.Add(int64(len(payload)))
		return use(m.Blocks[i].Index, payload)
	})
}

// LoadSnapshot streams the snapshot that MatchSnapshot found. After an error, what w received is incomplete.
func (s *Store) LoadSnapshot(ctx context.Context, m Match, w io.Writer) error {
	if len(m.Blocks) != 1 {
		return errors.New("the match holds no snapshot")
	}
	s.noteUse(m.Local())
	_, err := s.readAhead(ctx, piecesOf(m.Blocks[0].node, m.Blocks[0].pack), func(_ int, piece []byte) error {
		s.tally.read.Add(int64(len(piece)))
		_, err := w.Write(piece)
		return err
	})
	return err
}

// Counted reports whether an error from Load or LoadSnapshot is the store's own, and so needs no call of Failed.
func Counted(err error) bool {
	return errors.As(err, &damagedError{}) || errors.Is(err, errEvicted) || errors.Is(err, errUnavailable) || errors.Is(err, errShared)
}

func (s *Store) read(e extent, into []byte) error {
	return s.db.view(func(h *handle, tx *bolt.Tx) (err error) {
		pieces := rootTree(tx).bucket(bucketPieces)
		for i := 0; i*pieceBytes < len(into) && err == nil; i++ {
			err = h.readPiece(pieces, pieceKey(e.node.payload, e.first+i), into[i*pieceBytes:min((i+1)*pieceBytes, len(into))])
		}
		if s.mayPass(e.node.key, err) {
			s.Failed("read a block", err)
			return errUnavailable
		}
		if err == nil && e.verifies(into) {
			return nil
		}
		if now, err := s.finder(tx).node(e.node.key); err != nil {
			return err
		} else if now == nil || now.payload != e.node.payload || now.created != e.node.created {
			return errEvicted
		}
		return damagedError{e.node, cmp.Or(err, errors.New("checksum mismatch"))}
	})
}

// mayPass reports whether a failed read is the system's, such as that of a network disk that
// is away, and not yet proof of a bad sector. That takes several failures with no success between.
func (s *Store) mayPass(key uint64, err error) bool {
	const proof = 8
	_, systems := errors.AsType[syscall.Errno](err)
	s.noted.Lock()
	defer s.noted.Unlock()
	if !systems {
		delete(s.unreadable, key)
		return false
	}
	s.unreadable[key]++
	return s.unreadable[key] < proof
}

// touch is a use of the chain that ends in key.
type touch struct {
	key    uint64
	tenant string
	at     time.Time
}

func (s *Store) noteUse(m Match) {
	const maxTouches = 1 << 16 // reached only while no write succeeds
	if len(m.Blocks) == 0 {
		return
	}
	last := m.Blocks[len(m.Blocks)-1]
	s.noted.Lock()
	defer s.noted.Unlock()
	if len(s.touched) < maxTouches {
		s.touched = append(s.touched, touch{last.node.key, last.tenant, time.Now()})
	}
}

// condemn hides a node from lookups at once, and leaves its removal to the next writer.
func (s *Store) condemn(key uint64, cause error) {
	s.Failed("verify a block", cause)
	s.noted.Lock()
	s.condemned[key] = true
	s.noted.Unlock()
	s.queue.askForUpkeep()
}

func (s *Store) isCondemned(key uint64) bool {
	s.noted.Lock()
	defer s.noted.Unlock()
	return s.condemned[key]
}
