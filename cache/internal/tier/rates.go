package tier

import (
	"cmp"
	"maps"
	"sync"
	"time"

	"rekindle/internal/meter"
)

const (
	assumedFetchRate = 100e6 // bytes a second, until the first fetch
	// A shorter prefill measures the request's overhead, not the engine's rate.
	minPrefillTokens = 64
)

// rates knows how fast the bucket and the engines are.
type rates struct {
	mu        sync.Mutex
	prefill   map[string]meter.Rate // tokens, by fingerprint
	peers     map[string]float64    // other stores' prefill rates, used until this one has its own
	roundTrip time.Duration
	fetch     meter.Rate // bytes

	// Fetches overlap, so a sample is a whole period in which any is in flight.
	inFlight    int
	periodStart time.Time
	periodBytes int64

	failed bool // the last fetch did
}

// ObservePrefill reports that an engine computed this many prompt tokens in
// this time. The shared tier is read only when that is expected to be faster.
func (t *Tier) ObservePrefill(fingerprint string, tokens int, took time.Duration) {
	if tokens < minPrefillTokens || took <= 0 {
		return
	}
	r := &t.rates
	r.mu.Lock()
	defer r.mu.Unlock()
	r.prefill[fingerprint] = r.prefill[fingerprint].With(float64(tokens), took)
}

func (r *rates) prefillRates() map[string]float64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	own := map[string]float64{}
	for fingerprint, m := range r.prefill {
		own[fingerprint] = m.PerSecond()
	}
	return own
}

func (r *rates) addPeerRates(peer map[string]float64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.Copy(r.peers, peer)
}

// observeRoundTrip believes a quick answer at once and a slow one by degrees, since most slow ones are a busy moment.
func (r *rates) observeRoundTrip(took time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.roundTrip = min(took, cmp.Or(r.roundTrip+r.roundTrip/4, took))
}

// fetching times one read. Call done with the bytes that arrived.
func (r *rates) fetching() (done func(bytes int)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.inFlight++
	if r.inFlight == 1 {
		r.periodStart, r.periodBytes = time.Now(), 0
	}
	return func(bytes int) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.periodBytes += int64(bytes)
		r.inFlight--
		if r.inFlight == 0 && r.periodBytes > 0 {
			took := time.Since(r.periodStart)
			r.fetch = r.fetch.With(float64(r.periodBytes), max(took-r.roundTrip, took/2))
		}
	}
}

func (r *rates) setFailed(failed bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failed = failed
}

func (r *rates) fetchRate() float64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.fetch.PerSecond()
}

func (r *rates) fetchTime(bytes int64) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.roundTrip + time.Duration(float64(bytes)/cmp.Or(r.fetch.PerSecond(), assumedFetchRate)*float64(time.Second))
}

// beatsPrefill gives the bucket the benefit of the doubt while no engine has been timed.
func (r *rates) beatsPrefill(fingerprint string, tokens int, bytes int64) bool {
	fetch := r.fetchTime(bytes)
	r.mu.Lock()
	defer r.mu.Unlock()
	rate := cmp.Or(r.prefill[fingerprint].PerSecond(), r.peers[fingerprint])
	return !r.failed && fetch.Seconds()*rate < float64(tokens)
}
