package boltfile

import (
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// isResident always says no. Go has no supported way to call mincore here, and
// readSoon skips the pages that are in the page cache anyway.
func isResident([]byte) bool { return false }

// readSoon starts a read in the background. The size is at most a blob and a gap.
func readSoon(file *os.File, offset, size int64) {
	advice := &unix.Radvisory_t{Offset: offset, Count: int32(size)}
	var pinner runtime.Pinner // its address travels as an int, which the runtime cannot follow
	pinner.Pin(advice)
	defer pinner.Unpin()
	hint(file, func(fd int) error {
		_, err := unix.FcntlInt(uintptr(fd), unix.F_RDADVISE, int(uintptr(unsafe.Pointer(advice))))
		return err
	})
}

// pageWarmer brings parts of a file into the page cache, without copying them.
type pageWarmer struct{ file *os.File }

func newPageWarmer(path string) pageWarmer {
	file, _ := os.Open(path) // without it, the reads that follow do the work
	return pageWarmer{file}
}

func (w pageWarmer) warm(from, to int64) { readSoon(w.file, from, to-from) }

func (w pageWarmer) close() { w.file.Close() }

// writeBehind does nothing: macOS has no call that starts writing without waiting for it.
func writeBehind(*os.File) (stop func()) { return func() {} }
