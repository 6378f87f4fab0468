package bench

import (
	"math"
	"slices"
	"time"
)

// Spread describes a few samples.
type Spread struct {
	P50 float64 `json:"p50"`
	P95 float64 `json:"p95"`
	Min float64 `json:"min"`
	Max float64 `json:"max"`
}

// Summarize interpolates between ranks and keeps three decimals. No samples give zeros.
func Summarize(samples []float64) Spread {
	if len(samples) == 0 {
		return Spread{}
	}
	sorted := slices.Sorted(slices.Values(samples))
	at := func(q float64) float64 {
		rank, part := math.Modf(q * float64(len(sorted)-1))
		low, high := sorted[int(rank)], sorted[min(int(rank)+1, len(sorted)-1)]
		return math.Round((low+part*(high-low))*1000) / 1000
	}
	return Spread{P50: at(0.5), P95: at(0.95), Min: at(0), Max: at(1)}
}

// Millis is a duration in milliseconds.
func Millis(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
