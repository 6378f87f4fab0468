package cost

import "time"

// SmallBatchTime is how long a client's request may have to wait for work that nobody asked for.
const SmallBatchTime = 50 * time.Millisecond

// Fewer tokens than the least would be mostly overhead.
const (
	leastBatch = 32
	mostBatch  = 512
)

// SmallBatch is how many tokens to compute at a time for work that must give way to requests.
func (r *Rates) SmallBatch() int {
	prefill, _ := r.PerSecond()
	return min(max(int(prefill*SmallBatchTime.Seconds()), leastBatch), mostBatch)
}

// LoadsWithinBatch reports whether a load of this many tokens holds a request up for no longer than a small batch.
func (r *Rates) LoadsWithinBatch(tokens int) bool {
	batch := r.SmallBatch()
	r.mu.Lock()
	defer r.mu.Unlock()
	return float64(tokens) <= float64(batch)*r.speedup()
}
