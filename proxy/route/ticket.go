package route

import (
	"time"

	"rekindle/cache"
)

// Ticket is one request's place on a replica. A nil ticket does nothing.
type Ticket struct {
	Replica int // its index among those given to Route

	router  *Router
	engine  *engine
	working []cache.PrefixHash
	backlog *backlog // nil once it has left
	done    bool

	// What was expected.
	sent          time.Time
	work          time.Duration
	ahead         float64 // seconds of others' prefill
	beside        int     // requests in flight
	bytes, stored int
	trial         trial
	rates         rates

	began, firstToken time.Time
}

// Outcome is the engine's account of a request. The zero value teaches nothing.
type Outcome struct {
	PromptTokens   int
	CachedTokens   int // negative if the engine gave no count
	RestoredTokens int // the part of CachedTokens that came from the store
	Restore        time.Duration
}

// issue counts a request against a replica.
func (r *Router) issue(now time.Time, req Request, o *option, p rates) *Ticket {
	e := o.engine
	seconds, brought := o.work(req.Hashes, p)
	t := &Ticket{
		Replica: o.index, router: r, engine: e, backlog: &e.others,
		sent: now, work: time.Duration(seconds * float64(time.Second)), ahead: e.prefillsAhead(now), beside: e.inFlight,
		bytes: cache.PrefixBytes(req.Hashes), stored: cache.PrefixBytes(req.Hashes[:o.stored]), rates: p,
		working: req.Hashes, trial: r.trialOf(e, req.Hashes[:o.served]),
	}
	if req.Stream {
		t.backlog = &e.streams
	}
	e.lately += brought + e.wait(now)/p.prefill
	t.backlog.add(now, t.work)
	e.working.add(t.working, 1)
	e.inFlight++
	e.lastTaken = now
	return t
}

// FirstToken notes that a stream's prefill has ended.
func (t *Ticket) FirstToken(now time.Time) {
	if t == nil {
		return
	}
	t.router.mu.Lock()
	defer t.router.mu.Unlock()
	e := t.engine
	if t.backlog != &e.streams {
		return
	}
	e.streams.remove(now, t.work)
	e.streams.due = now.Add(e.streams.work) // the next one begins only now
	t.backlog, t.began, t.firstToken = nil, t.sent, now
	if e.lastFirstToken.After(t.sent) {
		t.began = e.lastFirstToken
	}
	e.lastFirstToken = now
}

// Done ends the request; it does nothing the second time. The request's prefix
// record, if it has one, must be in the history already, and no older than now.
func (t *Ticket) Done(now time.Time, o Outcome) {
	if t == nil {
		return
	}
	t.router.mu.Lock()
	defer t.router.mu.Unlock()
	if t.done {
		return
	}
	t.done = true
	e := t.engine
	if t.backlog != nil {
		t.backlog.remove(now, t.work)
		t.backlog = nil
	}
	e.working.add(t.working, -1)
	e.inFlight--
	if o.PromptTokens > 0 && o.CachedTokens >= 0 && t.bytes > 0 {
		t.learn(now, o)
	}
}

func (t *Ticket) learn(now time.Time, o Outcome) {
	// Below this many tokens, a request's fixed costs hide its rate.
	const telling = 64
	e, p := t.engine, &t.engine.pace
	bytesPerToken := float64(t.bytes) / float64(o.PromptTokens)
	cached := min(o.CachedTokens, o.PromptTokens)
	restored := bytesPerToken * float64(min(o.RestoredTokens, cached))
	remembered := bytesPerToken*float64(cached) - restored
	computed := bytesPerToken * float64(o.PromptTokens-cached)

	e.memory.admit(now, restored+computed)
	e.memory.judge(t.trial, remembered)
	if offered := float64(t.stored) - remembered; offered >= max(telling*bytesPerToken, float64(t.bytes)/4) {
		p.yield.add(now, min(restored, offered), offered)
	}
	if o.RestoredTokens >= telling && o.Restore > 0 {
		p.restore.add(now, o.Restore.Seconds(), restored)
	}
	if t.firstToken.IsZero() {
		return
	}
	weight := 1.0
	if t.beside > 0 {
		// Some of the time may have been a wait for a free slot, or others' decoding.
		weight = 0.1
		own := o.Restore.Seconds() + computed*p.prefill.or(now, t.rates.prefill)
		p.crowding.add(now, t.firstToken.Sub(t.sent).Seconds()-t.ahead-own, float64(t.beside))
	}
	if took := t.firstToken.Sub(t.began) - o.Restore; took > 0 && o.PromptTokens-cached >= telling {
		p.prefill.add(now, weight*took.Seconds(), weight*computed)
	}
}
