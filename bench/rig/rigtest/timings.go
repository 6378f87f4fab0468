package rigtest

import (
	"fmt"
	"slices"

	"rekindle/bench"
)

// Timings are TTFTs in milliseconds.
type Timings []float64

// Add appends a reply's.
func (t *Timings) Add(reply bench.Reply) { *t = append(*t, bench.Millis(reply.TTFT)) }

// Median is 0 if there are none.
func (t Timings) Median() float64 { return bench.Summarize(t).P50 }

func (t Timings) String() string {
	return fmt.Sprintf("%.1f ms (%.1f-%.1f, n=%d)", t.Median(), slices.Min(t), slices.Max(t), len(t))
}
