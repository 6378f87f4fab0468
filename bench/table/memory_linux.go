package table

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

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

// AwaitColdMemory is the opposite of TouchMemory: it waits until such a machine has handed back what was freed last.
func AwaitColdMemory() { time.Sleep(2500 * time.Millisecond) }

// ProcNumber reads the line "NAME: NUMBER" from one of the kernel's files on a process.
func ProcNumber(pid int, file, name string) (value float64, err error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(text), "\n"+name+":")
	_, err = fmt.Sscan(rest, &value)
	return value, err
}

// DropPages empties the page cache of the files under some folders.
func DropPages(b *testing.B, dirs ...string) {
	for _, dir := range dirs {
		err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.Type().IsRegular() {
				return err
			}
			var disk unix.Statfs_t
			if unix.Statfs(path, &disk) == nil && disk.Type == unix.TMPFS_MAGIC {
				return fmt.Errorf("%s is in memory, so its page cache cannot be cold; set TMPDIR to a folder on disk", dir)
			}
			file, err := os.Open(path)
			if err != nil {
				return err
			}
			defer file.Close()
			if err := file.Sync(); err != nil { // dirty pages stay
				return err
			}
			return unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED)
		})
		if err != nil {
			b.Fatal(err)
		}
	}
}
