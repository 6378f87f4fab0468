// Package cost measures how fast an engine computes a prompt and how fast it
// takes stored KV, and gives every adapter the same answer to "load or compute?".
package cost

import (
	"math"
	"sync"
	"time"

	"rekindle/cache"
	"rekindle/internal/meter"
)

// MinGain is the fewest tokens that are worth a load.
const MinGain = 16

const (
	// A shorter prefill or load shows the fixed costs of a request, and not a rate.
	minSampleTokens = 128
	// Until both rates are measured, a load is taken to be this many times as fast as a prefill.
	assumedSpeedup = 200
	// Each load that is passed over makes the next look this much faster. Otherwise one slow load would be the last to be measured.
	doubt = 1.1
)

// Rates are one engine's, in tokens a second. The zero value has measured nothing, and all methods are safe for concurrent use.
type Rates struct {
	mu            sync.Mutex
	prefill, load meter.Rate
	passedOver    int // loads, since the last that was measured
}

// ObservePrefill takes the time in which the engine computed some tokens, with no restore in it.
// The store hears of it under each fingerprint, since it weighs a fetch from the bucket against the same rate.
func (r *Rates) ObservePrefill(store cache.KV, fingerprints []string, tokens int, took time.Duration) {
	if tokens < minSampleTokens || took <= 0 {
		return
	}
	for _, fingerprint := range fingerprints {
		store.ObservePrefill(fingerprint, tokens, took)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.prefill = r.prefill.With(float64(tokens), took)
}

// ObserveLoad takes the time in which some tokens went from the store into the engine.
func (r *Rates) ObserveLoad(tokens int, took time.Duration) {
	if tokens < minSampleTokens || took <= 0 {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.load, r.passedOver = r.load.With(float64(tokens), took), 0
}

// PerSecond gives 0 for a rate that has not been measured.
func (r *Rates) PerSecond() (prefill, load float64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.prefill.PerSecond(), r.load.PerSecond()
}

// PrefillTime is 0 until a prefill has been measured.
func (r *Rates) PrefillTime(tokens int) time.Duration {
	prefill, _ := r.PerSecond()
	if prefill == 0 {
		return 0
	}
	return time.Duration(float64(tokens) / prefill * float64(time.Second))
}

// speedup is how many tokens are loaded in the time that one is computed in. The caller holds mu.
func (r *Rates) speedup() float64 {
	if prefill, load := r.prefill.PerSecond(), r.load.PerSecond(); prefill > 0 && load > 0 {
		return load / prefill * math.Pow(doubt, float64(r.passedOver))
	}
	return assumedSpeedup
}

// WorthLoading reports whether loading some tokens beats computing those of them that the engine lacks, the gain.
// The two counts differ on an engine that can only take a prefix whole.
func (r *Rates) WorthLoading(tokens, gain int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	worth := float64(gain)*r.speedup() > float64(tokens)
	if !worth && 2*gain >= tokens { // it is the rate that speaks against this load, and not its small gain
		r.passedOver++
	}
	return worth
}
