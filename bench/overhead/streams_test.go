//go:build e2e

package overhead

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"rekindle/bench"
)

const (
	streams         = 1000
	tokensPerStream = 50
	tokenEvery      = 50 * time.Millisecond
)

// BenchmarkStreams holds 1,000 streams open, and times each chunk from the stub's write to the client's read.
func BenchmarkStreams(b *testing.B) {
	field, _ := startField(b)
	for _, size := range []int{1 << 10, 64 << 10} {
		b.Run(fmt.Sprintf("%dKB", size>>10), func(b *testing.B) {
			r := newRequest(fmt.Sprintf("?tokens=%d&every=%s", tokensPerStream, tokenEvery), "stub", prompt(size))
			p99s, resident, failures := make([][]float64, len(field)), make([]float64, len(field)), make([]int64, len(field))
			for range 3 {
				for i, c := range field {
					delays, mebibytes, failed := holdStreams(b, c, r)
					p99s[i], resident[i], failures[i] = append(p99s[i], quantile(delays, 0.99)), max(resident[i], mebibytes), failures[i]+failed
				}
			}
			for i, c := range field {
				b.Logf("%-9s %d errors, p99 chunk delay %s ms, %s × nginx, %.0f MiB", c.name, failures[i], spread(p99s[i]), spread(ratios(p99s[i], p99s[0])), resident[i])
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(quantile(p99s[1], 0.5), "p99-ms")
			b.ReportMetric(resident[1], "MiB")
		})
	}
}

// holdStreams opens one stream each millisecond, and looks at the memory while all are open.
func holdStreams(b *testing.B, to contender, template request) (delays []float64, mebibytes float64, failures int64) {
	each, start := make([][]float64, streams), time.Now()
	var clients sync.WaitGroup
	var failed atomic.Int64
	for i := range each {
		time.Sleep(time.Until(start.Add(time.Duration(i) * time.Millisecond)))
		clients.Go(func() {
			r := slices.Clone(template)
			r.vary()
			c, err := dial(to.address)
			if err == nil {
				defer c.Close()
				_, err = c.stream(r, func(line []byte) { each[i] = append(each[i], bench.Millis(sinceStamp(line))) })
			}
			if (err != nil || len(each[i]) != tokensPerStream) && failed.Add(1) == 1 {
				b.Errorf("%s: a stream had %d tokens: %v", to.name, len(each[i]), err)
			}
		})
	}
	time.Sleep(time.Until(start.Add((tokensPerStream - 5) * tokenEvery)))
	mebibytes = to.residentMiB()
	clients.Wait()
	return slices.Concat(each...), mebibytes, failed.Load()
}

func sinceStamp(line []byte) time.Duration {
	_, rest, _ := bytes.Cut(line, []byte(stampMark))
	digits, _, _ := bytes.Cut(rest, []byte(`"`))
	sent, _ := strconv.ParseInt(string(digits), 10, 64) // a garbled stamp gives a delay that nobody could miss
	return time.Since(time.Unix(0, sent))
}
