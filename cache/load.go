package cache

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/cespare/xxhash/v2"
	bolt "go.etcd.io/bbolt"
)

const (
	readers        = 4
	readAheadBytes = 32 << 20
)

var (
	errDamagedBlock = errors.New("a stored block is damaged; dropping it")
	errEvicted      = errors.New("a block left the store while it was being read")
)

var readBuffers = sync.Pool{New: func() any { return new([]byte) }}

// extent is a run of one node's pieces.
type extent struct {
	node  *node
	first int
	size  int64
}

// Load hands the payloads of m to use, in order, each verified (invariant 2)
// and valid only during the call. It returns how many blocks use accepted. The
// store counts and drops a damaged block, so the next Match ends before it.
func (s *Store) Load(ctx context.Context, m Match, use func(index int, payload []byte) error) (int, error) {
	extents := make([]extent, len(m.Blocks))
	for i, b := range m.Blocks {
		extents[i] = extent{b.node, 0, b.Bytes}
	}
	s.noteUse(m)
	return s.readAhead(ctx, extents, func(i int, payload []byte) error { return use(m.Blocks[i].Index, payload) })
}

// LoadSnapshot streams the snapshot that MatchSnapshot found. After an error, what w received is incomplete.
func (s *Store) LoadSnapshot(ctx context.Context, m Match, w io.Writer) error {
	if len(m.Blocks) != 1 {
		return errors.New("the match holds no snapshot")
	}
	s.noteUse(m)
	_, err := s.readAhead(ctx, piecesOf(m.Blocks[0].node), func(_ int, piece []byte) error {
		_, err := w.Write(piece)
		return err
	})
	return err
}

// Counted reports whether an error from Load or LoadSnapshot is the store's own, and so needs no call of Failed.
func Counted(err error) bool {
	return errors.Is(err, errDamagedBlock) || errors.Is(err, errEvicted) || errors.Is(err, errUnavailable)
}

func piecesOf(n *node) []extent {
	extents := make([]extent, len(n.sums))
	for i := range extents {
		extents[i] = extent{n, i, min(pieceBytes, n.size-int64(i)*pieceBytes)}
	}
	return extents
}

// readAhead reads and verifies on a few goroutines while use works on earlier extents.
func (s *Store) readAhead(ctx context.Context, extents []extent, use func(int, []byte) error) (int, error) {
	type result struct {
		buffer *[]byte
		err    error
	}
	var running sync.WaitGroup
	defer running.Wait()
	var window []chan result
	var ahead int64
	for i, e := range extents {
		for next := i + len(window); next < len(extents) && len(window) < readers && ahead < readAheadBytes; next++ {
			ready := make(chan result, 1)
			window, ahead = append(window, ready), ahead+extents[next].size
			running.Go(func() {
				buffer := readBuffers.Get().(*[]byte)
				*buffer = slices.Grow((*buffer)[:0], int(extents[next].size))[:extents[next].size]
				ready <- result{buffer, s.read(extents[next], *buffer)}
			})
		}
		r := <-window[0]
		window, ahead = window[1:], ahead-e.size
		if errors.Is(r.err, errDamagedBlock) {
			s.condemn(e.node.key, r.err)
		}
		if r.err == nil {
			r.err = ctx.Err()
		}
		if r.err == nil {
			r.err = use(i, *r.buffer)
		}
		readBuffers.Put(r.buffer)
		if r.err != nil {
			return i, r.err
		}
		s.tally.read.Add(e.size)
	}
	return len(extents), nil
}

func (s *Store) read(e extent, into []byte) error {
	return s.db.view(func(h *handle, tx *bolt.Tx) error {
		for i := e.first; len(into) > 0; i++ {
			piece := into[:min(len(into), pieceBytes)]
			into = into[len(piece):]
			err := h.readPiece(tx, pieceKey(e.node.payload, i), piece)
			if err == nil && xxhash.Sum64(piece) == e.node.sums[i] {
				continue
			}
			if now, err := getNode(tx.Bucket(bucketNodes), e.node.key); err != nil {
				return err
			} else if now == nil || now.payload != e.node.payload {
				return errEvicted
			}
			if err == nil {
				err = errors.New("checksum mismatch")
			}
			return fmt.Errorf("%w (%w)", errDamagedBlock, err)
		}
		return nil
	})
}

// readPiece uses pread: bbolt maps its file for random access, which reads a
// large value from a cold disk ten times slower. The copy is also what gets
// verified, so nothing can change it afterwards.
func (h *handle) readPiece(tx *bolt.Tx, key, into []byte) error {
	var value []byte
	if piece := tx.Bucket(bucketPieces).Bucket(key); piece != nil {
		value = piece.Get(keyData)
	}
	if len(value) != len(into) {
		return errors.New("a piece is missing")
	}
	offset := int64(uintptr(unsafe.Pointer(unsafe.SliceData(value))) - h.db.Info().Data)
	if offset < 0 || offset >= tx.Size() { // bbolt copies small, inline values
		copy(into, value)
		return nil
	}
	_, err := h.file.ReadAt(into, offset)
	return err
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
