package blocks

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"rekindle/cache/internal/boltfile"
)

const (
	localReaders   = 4
	maxReaders     = 8 // of a load that needs no buffers; more only compete for the memory's bandwidth
	readAheadBytes = 32 << 20
	// MaxBytesInFlight bounds the pieces that a read from the disk has placed, and not yet reported.
	MaxBytesInFlight = maxReaders * PieceBytes
	// Fetchers is how many requests one load has in flight to the shared tier.
	Fetchers = 8
	// FetchBytes is the most that one such request asks for.
	FetchBytes = 4 << 20
)

var readBuffers = sync.Pool{New: func() any { return new([]byte) }}

// Remote serves the extents that name a pack.
type Remote interface {
	// Fetch reads and verifies extents that lie end to end in one pack.
	Fetch(ctx context.Context, run []Extent, into []byte) error
	// MaxWait is how long one load of this many bytes may wait for fetches, in all.
	MaxWait(bytes int64) time.Duration
	// FetchFailed is told of the failure that ends a load.
	FetchFailed(pack string, err error)
}

// read is one read in flight: a local extent, or neighbours in a pack that one request fetches.
type read struct {
	run    []Extent
	size   int64
	buffer *[]byte          // nil if it goes straight into the caller's memory
	into   boltfile.Buffers // the caller's memory, if it has given any
	warm   chan struct{}    // if not nil, the read waits for it
	done   chan error
}

func nextRead(extents []Extent) *read {
	n, size := 1, extents[0].Size
	for ; n < len(extents); n++ {
		e := extents[n]
		if e.Pack == "" || e.Pack != extents[0].Pack || e.Offset() != extents[0].Offset()+size || size+e.Size > FetchBytes {
			break
		}
		size += e.Size
	}
	return &read{run: extents[:n], size: size, done: make(chan error, 1)}
}

func (s *Store) perform(ctx context.Context, r *read, remote Remote) error {
	if r.warm != nil {
		<-r.warm
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	local := r.run[0].Pack == ""
	if local && r.into != nil {
		return s.readLocal(r.run[0], r.into)
	}
	r.buffer = readBuffers.Get().(*[]byte)
	*r.buffer = slices.Grow((*r.buffer)[:0], int(r.size))[:r.size]
	if local {
		return s.readLocal(r.run[0], boltfile.Buffers{*r.buffer})
	}
	err := remote.Fetch(ctx, r.run, *r.buffer)
	if err == nil {
		r.into.Fill(*r.buffer)
	}
	return err
}

// Read hands each extent's verified bytes to use, in order, while a few goroutines read ahead.
// It returns how many use accepted. remote may be nil if no extent names a pack.
func (s *Store) Read(ctx context.Context, extents []Extent, remote Remote, use func(int, []byte) error) (used int, err error) {
	return s.read(ctx, extents, remote, nil, use)
}

// ReadInto reads the payloads of m into the memory that place gives for each, which it asks for in order.
// It returns how many leading blocks are verified there.
func (s *Store) ReadInto(ctx context.Context, m Match, remote Remote, place func(int) ([][]byte, error)) (int, error) {
	var pieces []Extent
	var owners []int // the block of each piece
	for i, b := range m {
		for _, piece := range b.Pieces() {
			pieces, owners = append(pieces, piece), append(owners, i)
		}
	}
	var rest boltfile.Buffers // of the latest block's memory
	done, err := s.read(ctx, pieces, remote, func(i int) (_ boltfile.Buffers, err error) {
		if pieces[i].First == 0 {
			rest, err = place(owners[i])
			if want := m[owners[i]].Bytes; err == nil && rest.Size() != want {
				err = fmt.Errorf("a block of %d bytes was given room for %d", want, rest.Size())
			}
		}
		return rest.Take(pieces[i].Size), err
	}, func(int, []byte) error { return nil })
	if done < len(pieces) {
		return owners[done], err
	}
	return len(m), err
}

// ReadPieces is ReadInto by pieces of any block, each of which it reports as soon as it is verified.
func (s *Store) ReadPieces(ctx context.Context, m Match, remote Remote, place func(int64) ([][]byte, error), verified func(int64) error) error {
	var pieces []Extent
	for _, b := range m {
		pieces = append(pieces, b.Pieces()...)
	}
	_, err := s.read(ctx, pieces, remote,
		func(i int) (boltfile.Buffers, error) { return place(pieces[i].Size) },
		func(i int, _ []byte) error { return verified(pieces[i].Size) })
	return err
}

// read puts each extent where place says, and then calls use without its bytes. With no place, use gets them.
func (s *Store) read(ctx context.Context, extents []Extent, remote Remote, place func(int) (boltfile.Buffers, error), use func(int, []byte) error) (used int, err error) {
	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var bytes, remoteBytes int64
	for _, e := range extents {
		bytes += e.Size
		if e.Pack != "" {
			remoteBytes += e.Size
		}
	}
	width, waitLeft := localReaders, time.Duration(0)
	if place != nil {
		width = min(max(runtime.GOMAXPROCS(0), localReaders), maxReaders)
	}
	if len(extents) > 0 && extents[len(extents)-1].Pack != "" {
		width, waitLeft = Fetchers, remote.MaxWait(remoteBytes)
	}
	prefetch := s.File.PlanPrefetch(bucketPieces, bytes, localPieces(extents))
	if len(prefetch.Warm) > 0 {
		running.Go(func() { prefetch.Run(ctx) })
	}
	var window []*read
	var ahead int64
	for unread := extents; used < len(extents); window = window[1:] {
		for len(unread) > 0 && len(window) < width && ahead < readAheadBytes {
			r, first := nextRead(unread), len(extents)-len(unread)
			r.warm = prefetch.Warm[first]
			for i := 0; place != nil && i < len(r.run); i++ {
				into, err := place(first + i)
				if err != nil {
					return used, err
				}
				r.into = append(r.into, into...)
			}
			window, ahead, unread = append(window, r), ahead+r.size, unread[len(r.run):]
			running.Go(func() { r.done <- s.perform(ctx, r, remote) })
		}
		r := window[0]
		if err := s.await(ctx, r, remote, &waitLeft); err != nil {
			return used, err
		}
		var at int64
		for _, e := range r.run {
			var data []byte
			if place == nil {
				data = (*r.buffer)[at : at+e.Size : at+e.Size]
			}
			if err := use(used, data); err != nil {
				return used, err
			}
			at, used = at+e.Size, used+1
		}
		if r.buffer != nil {
			readBuffers.Put(r.buffer)
		}
		ahead -= r.size
	}
	return used, nil
}

// ReadAhead brings extents of so many bytes into the page cache, until stop is called.
func (s *Store) ReadAhead(ctx context.Context, extents []Extent, bytes int64) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { s.File.PlanPrefetch(bucketPieces, bytes, localPieces(extents)).Run(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

// await waits for a read, and deals with its failure. Waiting for a fetch uses up waitLeft.
func (s *Store) await(ctx context.Context, r *read, remote Remote, waitLeft *time.Duration) (err error) {
	if pack := r.run[0].Pack; pack == "" {
		err = <-r.done
		if damaged, ok := errors.AsType[DamagedError](err); ok {
			s.markDamaged(damaged.Node.Key, err)
		}
	} else {
		began := time.Now()
		select {
		case err = <-r.done:
		case <-time.After(max(*waitLeft, time.Millisecond)):
			err = fmt.Errorf("the bucket is far slower than expected: %w", context.DeadlineExceeded)
		}
		*waitLeft -= time.Since(began)
		if err != nil && ctx.Err() == nil {
			remote.FetchFailed(pack, err)
			return fmt.Errorf("%w: %v", ErrRemote, err) // not wrapped: the bucket's deadline is not the caller's
		}
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}
