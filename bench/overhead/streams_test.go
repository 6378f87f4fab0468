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

const streams, tokensPerStream = 1000, 30

// held is what one round of streams cost a contender.
type held struct {
	delays               []float64 // of each chunk, in ms
	mebibytes, cpuMicros float64   // the latter for each chunk
	failures             int64
}

// BenchmarkStreams holds 1,000 streams open, and times each chunk from the stub's write to the client's read.
func BenchmarkStreams(b *testing.B) {
	field, _ := startField(b)
	for _, tokensASecond := range []int{5, 10, 20} {
		for _, size := range []int{1 << 10, 64 << 10} {
			b.Run(fmt.Sprintf("%dtps/%dKB", tokensASecond, size>>10), func(b *testing.B) {
				compareStreams(b, field, size, time.Second/time.Duration(tokensASecond))
			})
		}
	}
}

func compareStreams(b *testing.B, field []contender, size int, every time.Duration) {
	r := newRequest(fmt.Sprintf("?tokens=%d&every=%s", tokensPerStream, every), "stub", prompt(size))
	p99s, cpu := make([][]float64, len(field)), make([][]float64, len(field))
	resident, failures := make([]float64, len(field)), make([]int64, len(field))
	for range 3 {
		for i, c := range field {
			h := holdStreams(b, c, r, every)
			p99s[i], cpu[i] = append(p99s[i], quantile(h.delays, 0.99)), append(cpu[i], h.cpuMicros)
			resident[i], failures[i] = max(resident[i], h.mebibytes), failures[i]+h.failures
		}
	}
	for i, c := range field {
		b.Logf("%-9s %d errors, p99 chunk delay %s ms, %.0f µs of CPU a chunk, %.0f MiB", c.name, failures[i], spread(p99s[i]), quantile(cpu[i], 0.5), resident[i])
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(quantile(p99s[1], 0.5), "p99-ms")
	b.ReportMetric(resident[1], "MiB")
}

// holdStreams opens the streams over the first half of one stream's life, and looks at the memory while all are open.
func holdStreams(b *testing.B, to contender, template request, every time.Duration) held {
	each, life := make([][]float64, streams), tokensPerStream*every
	_, cpuBefore := to.usage()
	start := time.Now()
	var clients sync.WaitGroup
	var failed atomic.Int64
	for i := range each {
		time.Sleep(time.Until(start.Add(time.Duration(i) * life / 2 / streams)))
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
	time.Sleep(time.Until(start.Add(life * 9 / 10)))
	mebibytes, _ := to.usage()
	clients.Wait()
	_, cpu := to.usage()
	return held{slices.Concat(each...), mebibytes, 1e6 * (cpu - cpuBefore) / (streams * tokensPerStream), failed.Load()}
}

func sinceStamp(line []byte) time.Duration {
	_, rest, _ := bytes.Cut(line, []byte(stampMark))
	digits, _, _ := bytes.Cut(rest, []byte(`"`))
	sent, _ := strconv.ParseInt(string(digits), 10, 64) // a garbled stamp gives a delay that nobody could miss
	return time.Since(time.Unix(0, sent))
}
