package boltfile

import (
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// BenchmarkPageCheckBesideBbolts checks a file of 1 GiB, in blobs of the size of a small model's blocks, from a cold page cache.
func BenchmarkPageCheckBesideBbolts(b *testing.B) {
	const rounds = 5
	path, took := filledFile(b, 2600, 405<<10), map[string][]float64{}
	file, err := os.Open(path)
	must(b, err)
	defer file.Close()
	for range rounds {
		for name, check := range map[string]func(string) error{"checkPages-ms": checkPagesOf, "Tx.Check-ms": bboltCheck} {
			must(b, unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
			began := time.Now()
			must(b, check(path))
			took[name] = append(took[name], time.Since(began).Seconds()*1000)
		}
	}
	b.ReportMetric(0, "ns/op")
	for name, times := range took {
		slices.Sort(times)
		b.ReportMetric(times[rounds/2], name)
		b.Logf("%s: %.1f–%.1f", name, times[0], times[rounds-1])
	}
}
