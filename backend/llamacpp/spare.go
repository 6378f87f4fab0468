package llamacpp

import (
	"io"
	"os"
	"time"

	"rekindle/backend/internal/memfile"
)

// Allocating and zeroing a file's memory takes as long as filling it, and several times as long in a virtual
// machine whose host has taken that memory back. So for a while the memory of one restore is kept for the next.

const (
	minSpareBytes = 2 << 20 // a smaller restore leaves the spare alone
	maxSpareBytes = 1 << 30
	spareShare    = 8 // one in so many of the bytes that hand-overs may hold
	spareFor      = 10 * time.Minute
)

// keepSpare takes over a file in memory, and offers up to size bytes of it to the next restore.
func (r *run) keepSpare(file *os.File, size int64) {
	offer := make(chan *os.File)
	r.transfers.spare = offer
	r.workers.Go(func() {
		defer close(offer)
		if !memfile.Reserve(file, min(size, r.memoryRoom()/spareShare, maxSpareBytes)) {
			file.Close()
			return
		}
		select {
		case offer <- file:
			return
		case <-time.After(spareFor):
		case <-r.life.Done():
		}
		file.Close()
	})
}

// takeSpare returns a file of at most size bytes, or nil. It holds an earlier slot, all of which must be overwritten.
func (r *run) takeSpare(size int64) *os.File {
	if r.transfers.spare == nil || size < minSpareBytes {
		return nil
	}
	file := <-r.transfers.spare
	r.transfers.spare = nil
	if file == nil {
		return nil
	}
	held, err := file.Seek(0, io.SeekEnd)
	if err == nil {
		err = file.Truncate(min(held, size-size%minSpareBytes))
	}
	if err == nil {
		_, err = file.Seek(0, io.SeekStart)
	}
	if err != nil {
		file.Close()
		return nil
	}
	return file
}

// expectRestore makes a fresh engine's first spare while the probe runs, as large as the
// latest conversation was in the run before. The probe's own restores must not shrink it, so it is offered only by probed.
func (r *run) expectRestore(before profile) (probed func()) {
	var size int64
	if pairs := r.pairs(); len(pairs) > 0 && r.fresh && r.canTrySaving() {
		size = int64(pairs[0].promptTokens) * before.Rows.tokenBytes()
	}
	if size < minSpareBytes {
		return func() {}
	}
	file, err := memfile.Create()
	if err != nil {
		return func() {}
	}
	r.keepSpare(file, size)
	first := r.transfers.spare
	r.transfers.spare = nil
	return func() {
		unwanted := first
		if r.transfers.linksWork {
			unwanted, r.transfers.spare = r.transfers.spare, first
		}
		if unwanted != nil {
			r.workers.Go(func() { (<-unwanted).Close() })
		}
	}
}
