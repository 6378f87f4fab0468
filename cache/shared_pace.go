package cache

import (
	"cmp"
	"sync"
	"time"
)

const (
	assumedFetchRate = 100e6 // bytes a second, until the first fetch
	// A shorter prefill measures the request's overhead, not the engine's rate.
	minPrefillTokens = 64
)

// pace knows how fast the bucket and the engines are.
type pace struct {
	mu        sync.Mutex
	prefill   map[string]Meter   // tokens, by fingerprint
	hearsay   map[string]float64 // other stores' prefill rates, used until this one has its own
	roundTrip time.Duration
	fetch     Meter // bytes

	// Fetches overlap, so a sample is a whole spell in which any is in flight.
	inFlight   int
	spellStart time.Time
	spellBytes int64

	failed bool // the last fetch did
}

// ObservePrefill reports that an engine computed this many prompt tokens in
// this time. The shared tier is read only when that is expected to be faster.
func (s *Store) ObservePrefill(fingerprint string, tokens int, took time.Duration) {
	if s.shared == nil || tokens < minPrefillTokens || took <= 0 {
		return
	}
	p := &s.shared.pace
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.prefill == nil {
		p.prefill = map[string]Meter{}
	}
	p.prefill[fingerprint] = p.prefill[fingerprint].With(float64(tokens), took)
}

func (p *pace) prefillRates() map[string]float64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	rates := map[string]float64{}
	for fingerprint, m := range p.prefill {
		rates[fingerprint] = m.PerSecond()
	}
	return rates
}

func (p *pace) hear(rates map[string]float64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.hearsay == nil {
		p.hearsay = map[string]float64{}
	}
	for fingerprint, rate := range rates {
		p.hearsay[fingerprint] = rate
	}
}

// observeRoundTrip believes a quick answer at once and a slow one by degrees, since most slow ones are a busy moment.
func (p *pace) observeRoundTrip(took time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.roundTrip = min(took, cmp.Or(p.roundTrip+p.roundTrip/4, took))
}

// fetching times one read. Call done with the bytes that arrived.
func (p *pace) fetching() (done func(bytes int)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.inFlight++; p.inFlight == 1 {
		p.spellStart, p.spellBytes = time.Now(), 0
	}
	return func(bytes int) {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.spellBytes += int64(bytes)
		if p.inFlight--; p.inFlight == 0 && p.spellBytes > 0 {
			took := time.Since(p.spellStart)
			p.fetch = p.fetch.With(float64(p.spellBytes), max(took-p.roundTrip, took/2))
		}
	}
}

func (p *pace) setFailed(failed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.failed = failed
}

func (p *pace) fetchRate() float64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.fetch.PerSecond()
}

func (p *pace) fetchTime(bytes int64) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.roundTrip + time.Duration(float64(bytes)/cmp.Or(p.fetch.PerSecond(), assumedFetchRate)*float64(time.Second))
}

// beatsPrefill gives the bucket the benefit of the doubt while no engine has been timed.
func (p *pace) beatsPrefill(fingerprint string, tokens int, bytes int64) bool {
	fetch := p.fetchTime(bytes)
	p.mu.Lock()
	defer p.mu.Unlock()
	rate := cmp.Or(p.prefill[fingerprint].PerSecond(), p.hearsay[fingerprint])
	return !p.failed && fetch.Seconds()*rate < float64(tokens)
}
