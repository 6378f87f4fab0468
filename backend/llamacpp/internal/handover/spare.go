package handover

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

// swapSpare returns the offer that was there. It gives a file, or nil once that has been let go.
func (f *Folder) swapSpare(offer <-chan *os.File) (old <-chan *os.File) {
	f.mu.Lock()
	defer f.mu.Unlock()
	old, f.spare = f.spare, offer
	return old
}

// keepSpare takes over a file in memory, and offers up to size bytes of it to the next restore.
func (f *Folder) keepSpare(file *os.File, size int64) {
	offer := make(chan *os.File)
	old := f.swapSpare(offer)
	f.Workers.Go(func() {
		defer close(offer)
		if old != nil {
			(<-old).Close()
		}
		if memfile.Reserve(file, min(size, f.memoryLimit()/spareShare, maxSpareBytes)) {
			select {
			case offer <- file:
				return
			case <-time.After(spareFor):
			case <-f.Life.Done():
			}
		}
		file.Close()
	})
}

// takeSpare returns a file of at most size bytes, or nil. It holds an earlier slot, all of which must be overwritten.
func (f *Folder) takeSpare(size int64) *os.File {
	if size < minSpareBytes {
		return nil
	}
	offer := f.swapSpare(nil)
	if offer == nil {
		return nil
	}
	file := <-offer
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

// DropSpare lets go of the last restore's bytes.
func (f *Folder) DropSpare() {
	if offer := f.swapSpare(nil); offer != nil {
		f.Workers.Go(func() { (<-offer).Close() })
	}
}

// ExpectRestore makes a fresh engine's first spare while the probe runs. The probe's
// own restores must not shrink it, so it is offered only once probed is called.
func (f *Folder) ExpectRestore(size int64) (probed func()) {
	if size < minSpareBytes {
		return func() {}
	}
	file, err := memfile.Create()
	if err != nil {
		return func() {}
	}
	f.keepSpare(file, size)
	first := f.swapSpare(nil)
	return func() {
		f.DropSpare()
		if f.swapSpare(first); !f.LinksWork() {
			f.DropSpare()
		}
	}
}
