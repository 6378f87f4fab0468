package table

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// TouchMemory uses so many bytes of free memory and frees them again. Call it right before each contender's trial.
//
// Some virtual machines hand memory back to their host once it has been free for two seconds, and its next
// use then takes about 80 times as long. Without this, a trial mostly measures whether it got such memory.
func TouchMemory(tb testing.TB, bytes int64) {
	tb.Helper()
	memory, err := unix.Mmap(-1, 0, int(bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		tb.Fatal(err)
	}
	_ = unix.Madvise(memory, unix.MADV_HUGEPAGE) // without huge pages it is only slower
	for at := 0; at < len(memory); at += os.Getpagesize() {
		memory[at] = 1
	}
	if err := unix.Munmap(memory); err != nil {
		tb.Fatal(err)
	}
}
