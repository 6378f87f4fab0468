package cost

import "time"

// A small batch is what a client's request may have to wait for. Fewer tokens than the least would be mostly overhead.
const (
	smallBatchTime = 50 * time.Millisecond
	leastBatch     = 32
	mostBatch      = 512
)

// SmallBatch is how many tokens to compute at a time for work that must give way to requests.
func (r *Rates) SmallBatch() int {
	prefill, _ := r.PerSecond()
	return min(max(int(prefill*smallBatchTime.Seconds()), leastBatch), mostBatch)
}

// LoadsWithinBatch reports whether a load of this many tokens holds a request up for no longer than a small batch.
func (r *Rates) LoadsWithinBatch(tokens int) bool {
	batch := r.SmallBatch()
	r.mu.Lock()
	defer r.mu.Unlock()
	return float64(tokens) <= float64(batch)*r.speedup()
}
