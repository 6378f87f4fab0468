//go:build e2e

package table_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"rekindle/bench/table"
)

// diskWrites counts the bytes of disk-backed files that a process has changed, also in files that it then deleted.
// Files in memory, pipes and sockets do not count.
func diskWrites(b *testing.B, pid int) float64 {
	written, err := table.ProcNumber(pid, "io", "write_bytes")
	must(b, err)
	return written
}

// residentMemory is in bytes. The total includes the files that it holds in memory.
type residentMemory struct{ anonymous, total float64 }

func peakMemory(b *testing.B, pid int, work func()) (peak residentMemory) {
	done := make(chan struct{})
	var sampling sync.WaitGroup
	sampling.Go(func() {
		for {
			kiB, _ := table.ProcNumber(pid, "status", "RssAnon") // a process that has gone is reported below
			peak.anonymous, peak.total = max(peak.anonymous, kiB*1024), max(peak.total, kiB*1024+memoryFileBytes(pid))
			select {
			case <-done:
				return
			case <-time.After(20 * time.Millisecond):
			}
		}
	})
	func() {
		defer close(done)
		work()
	}()
	sampling.Wait()
	_, err := table.ProcNumber(pid, "status", "RssAnon")
	must(b, err)
	return peak
}

func memoryFileBytes(pid int) (bytes float64) {
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid)) // the pattern is valid
	for _, path := range descriptors {
		var file unix.Stat_t
		if target, _ := os.Readlink(path); strings.HasPrefix(target, "/memfd:") && unix.Stat(path, &file) == nil {
			bytes += float64(file.Blocks * 512)
		}
	}
	return bytes
}
