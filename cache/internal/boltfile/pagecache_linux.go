package boltfile

import (
	"os"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These are hints to the kernel. If one fails, the read or the sync that follows does its work.

// isResident reports whether the start of mapped is in the page cache. In doubt it says so.
func isResident(mapped []byte) bool {
	var state byte
	page := uintptr(unsafe.Pointer(unsafe.SliceData(mapped))) &^ uintptr(os.Getpagesize()-1)
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, page, 1, uintptr(unsafe.Pointer(&state)))
	return errno != 0 || state&1 != 0
}

// readSoon starts a read in the background, so that scattered pages come side by side.
func readSoon(file *os.File, offset, size int64) {
	hint(file, func(fd int) error { return unix.Fadvise(fd, offset, size, unix.FADV_WILLNEED) })
}

// pageWarmer brings parts of a file into the page cache, without copying them.
type pageWarmer struct{ file, sink *os.File }

// newPageWarmer opens the file again: the kernel tracks a sequential reader by its descriptor.
func newPageWarmer(path string) (w pageWarmer) {
	w.file, _ = os.Open(path)
	w.sink, _ = os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	hint(w.file, func(fd int) error { return unix.Fadvise(fd, 0, 0, unix.FADV_SEQUENTIAL) })
	return w
}

func (w pageWarmer) warm(from, to int64) {
	_, _ = unix.Sendfile(int(w.sink.Fd()), int(w.file.Fd()), &from, int(to-from))
}

func (w pageWarmer) close() {
	w.file.Close()
	w.sink.Close()
}

// writeBehind keeps the disk busy with a file's dirty pages until stop. Left alone, it would begin only at the sync.
func writeBehind(file *os.File) (stop func()) {
	stopped := make(chan struct{})
	var writing sync.WaitGroup
	writing.Go(func() {
		tick := time.NewTicker(time.Millisecond)
		defer tick.Stop()
		for {
			select {
			case <-stopped:
				return
			case <-tick.C:
				hint(file, func(fd int) error { return unix.SyncFileRange(fd, 0, 0, unix.SYNC_FILE_RANGE_WRITE) })
			}
		}
	})
	return func() {
		close(stopped)
		writing.Wait()
	}
}
