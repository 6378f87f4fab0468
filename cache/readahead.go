package cache

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"
)

const (
	readers        = 4
	readAheadBytes = 32 << 20
)

var readBuffers = sync.Pool{New: func() any { return new([]byte) }}

// extent is a run of one node's pieces, on the disk or, if it names a pack, in the bucket.
type extent struct {
	node  *node
	pack  packID
	first int
	size  int64
}

func piecesOf(n *node, pack packID) []extent {
	extents := make([]extent, len(n.sums))
	for i := range extents {
		extents[i] = extent{n, pack, i, min(pieceBytes, n.size-int64(i)*pieceBytes)}
	}
	return extents
}

// offset is where the extent lies in its pack.
func (e extent) offset() int64 { return int64(e.node.payload) + int64(e.first)*pieceBytes }

func (e extent) verifies(data []byte) bool {
	sums := e.node.sums[e.first:]
	for piece := range slices.Chunk(data, pieceBytes) {
		if xxhash.Sum64(piece) != sums[0] {
			return false
		}
		sums = sums[1:]
	}
	return true
}

// reading is one read in flight: a local extent, or neighbours in a pack that one request fetches.
type reading struct {
	run    []extent
	size   int64
	buffer *[]byte
	warm   chan struct{} // if not nil, the read waits for it
	done   chan error
}

func nextReading(extents []extent) *reading {
	n, size := 1, extents[0].size
	for ; n < len(extents); n++ {
		e := extents[n]
		if e.pack == "" || e.pack != extents[0].pack || e.offset() != extents[0].offset()+size || size+e.size > fetchBytes {
			break
		}
		size += e.size
	}
	return &reading{run: extents[:n], size: size, done: make(chan error, 1)}
}

func (s *Store) perform(ctx context.Context, r *reading) {
	if r.warm != nil {
		if <-r.warm; ctx.Err() != nil {
			r.done <- ctx.Err()
			return
		}
	}
	r.buffer = readBuffers.Get().(*[]byte)
	*r.buffer = slices.Grow((*r.buffer)[:0], int(r.size))[:r.size]
	if r.run[0].pack == "" {
		r.done <- s.read(r.run[0], *r.buffer)
	} else {
		r.done <- s.shared.fetch(ctx, r.run, *r.buffer)
	}
}

// readAhead reads and verifies on a few goroutines while use works on earlier extents. It returns how many use accepted.
func (s *Store) readAhead(ctx context.Context, extents []extent, use func(int, []byte) error) (used int, err error) {
	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	width, patience := readers, time.Duration(0)
	if len(extents) > 0 && extents[len(extents)-1].pack != "" {
		width, patience = fetchers, s.shared.patience(extents)
	}
	cold := s.planPrefetch(extents)
	if len(cold.pieces) > 0 {
		running.Go(func() { cold.run(ctx) })
	}
	var window []*reading
	var ahead int64
	for unread := extents; used < len(extents); window = window[1:] {
		for len(unread) > 0 && len(window) < width && ahead < readAheadBytes {
			r := nextReading(unread)
			r.warm = cold.warm[len(extents)-len(unread)]
			window, ahead, unread = append(window, r), ahead+r.size, unread[len(r.run):]
			running.Go(func() { s.perform(ctx, r) })
		}
		r := window[0]
		if err := s.await(ctx, r, &patience); err != nil {
			return used, err
		}
		data := *r.buffer
		for _, e := range r.run {
			if err := use(used, data[:e.size:e.size]); err != nil {
				return used, err
			}
			data, used = data[e.size:], used+1
		}
		readBuffers.Put(r.buffer)
		ahead -= r.size
	}
	return used, nil
}

// await waits for a reading, and deals with its failure. Waiting for the bucket uses up patience.
func (s *Store) await(ctx context.Context, r *reading, patience *time.Duration) (err error) {
	pack := r.run[0].pack
	if pack == "" {
		var damaged damagedError
		if err = <-r.done; errors.As(err, &damaged) {
			s.condemn(damaged.node.key, err)
		}
	} else {
		began := time.Now()
		select {
		case err = <-r.done:
		case <-time.After(max(*patience, time.Millisecond)):
			err = fmt.Errorf("the bucket is far slower than expected: %w", context.DeadlineExceeded)
		}
		if *patience -= time.Since(began); err != nil && ctx.Err() == nil {
			return s.shared.fetchFailed(pack, err)
		}
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}
