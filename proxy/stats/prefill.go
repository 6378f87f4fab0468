package stats

import (
	"slices"
	"time"
)

// This file measures what a token's prefill costs. An engine that computes several prompts at once gives each
// the time of all, so a prefill counts in full only if it had the engine to itself.

// prefill is what one request shows of that cost. The zero value shows nothing.
type prefill struct {
	tokens int
	millis float64 // the part of its time that no other request has been charged with
	alone  bool
}

// prefills sums them up.
type prefills struct {
	LonePace       sketch  `json:"lone_pace"` // in ms a token
	Samples        int64   `json:"prefills,omitempty"`
	ComputedTokens int64   `json:"computed_tokens,omitempty"`
	PrefillMillis  float64 `json:"prefill_ms,omitempty"`
	legacyPrefills
}

func (p *prefills) record(sample prefill) {
	if sample.tokens == 0 {
		return
	}
	p.Samples, p.ComputedTokens, p.PrefillMillis = p.Samples+1, p.ComputedTokens+int64(sample.tokens), p.PrefillMillis+sample.millis
	if sample.alone {
		p.LonePace.add(sample.millis / float64(sample.tokens))
	}
}

func (p *prefills) merge(o prefills) {
	p.Samples, p.ComputedTokens, p.PrefillMillis = p.Samples+o.Samples, p.ComputedTokens+o.ComputedTokens, p.PrefillMillis+o.PrefillMillis
	p.LonePace.merge(o.LonePace)
	p.WaitPace.merge(o.WaitPace)
}

// span is a stretch of time.
type span struct{ from, to time.Time }

// timeline is what one backend has lately been busy with.
type timeline struct {
	lastEnd time.Time // of any request
	charged []span    // the latest that prefills have been charged with, in order and apart
}

// charge returns the part of p that was not yet charged.
func (t *timeline) charge(p span) time.Duration {
	const kept = 256
	fresh, joined := p.to.Sub(p.from), p
	t.charged = slices.DeleteFunc(t.charged, func(o span) bool {
		if !o.from.Before(p.to) || !p.from.Before(o.to) {
			return false
		}
		fresh -= sooner(o.to, p.to).Sub(later(o.from, p.from))
		joined = span{sooner(joined.from, o.from), later(joined.to, o.to)}
		return true
	})
	at, _ := slices.BinarySearchFunc(t.charged, joined, func(a, b span) int { return a.from.Compare(b.from) })
	t.charged = slices.Insert(t.charged, at, joined)
	t.charged = t.charged[max(0, len(t.charged)-kept):]
	return fresh
}

func sooner(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// measure takes a request that has left the list of running ones. The caller holds mu.
func (r *Recorder) measure(req *Request) prefill {
	const (
		enough      = 128  // fewer tokens would mostly measure the request's fixed cost
		maxBackends = 1024 // they come and go with `rekindle run`
	)
	line := r.timelines[req.Backend]
	if line == nil {
		if len(r.timelines) >= maxBackends {
			clear(r.timelines)
		}
		line = &timeline{}
		r.timelines[req.Backend] = line
	}
	after := func(ms float64) time.Time { return req.Time.Add(time.Duration(ms * float64(time.Millisecond))) }
	own, lastEnd := span{after(req.TTFT - req.Prefill), after(req.TTFT)}, line.lastEnd
	line.lastEnd = later(lastEnd, after(req.Total))

	computed := req.PromptTokens - req.CachedTokens
	if !req.Timed() || req.Prefill <= 0 || req.State == Unknown || computed < max(enough, req.CachedTokens) {
		return prefill{}
	}
	alone := !lastEnd.After(own.from)
	for _, other := range r.running {
		alone = alone && (other.Backend != req.Backend || other.Phase == Waiting || other.Time.After(own.to))
	}
	if req.PrefillGuessed && !alone { // it may have been a wait for another's whole reply
		return prefill{}
	}
	return prefill{computed, Millis(line.charge(own)), alone}
}
