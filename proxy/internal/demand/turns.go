package demand

import (
	"context"
	"slices"
	"time"
)

// This file is the policy. All of it runs under the group's lock. A rival is a
// waiting request for an engine other than the current one.

const (
	// While rivals wait, a fresh engine takes new requests for twice as long as it
	// took to start, within these bounds. Two busy models then spend a third of their time on starts.
	minTurn = time.Second
	maxTurn = time.Minute
	// Within its turn it waits this long at most for a client's next request.
	maxLinger  = time.Second
	maxBackoff = 30 * time.Second
)

// clock answers whether a time has come, and remembers the earliest that has not.
type clock struct{ now, next time.Time }

func (c *clock) reached(t time.Time) bool {
	if !c.now.Before(t) {
		return true
	}
	if c.next.IsZero() || t.Before(c.next) {
		c.next = t
	}
	return false
}

// advance does whatever is due, and sets the timer for what is not due yet. It follows every change.
//
// A request waits for the current engine's replies, for its stop, and for each start up to its own.
// The start timeout bounds the first and the last, anew for each engine, and Engine.Run bounds the stop.
func (g *Group) advance() {
	if r := g.current; r != nil && r.ended && r.requests == 0 && len(r.guests) == 0 {
		close(r.gone)
		g.current = nil
	}
	if g.current == nil && len(g.queue) > 0 {
		g.start(g.queue[0].member)
	}
	c := clock{now: time.Now()}
	if r := g.current; r != nil {
		if r.state == Starting && g.abandonsStart(r, &c) || r.state == Running && g.endsTurn(r, &c) {
			r.state = Stopping
		}
		if r.state == Stopping || g.firstRival() != nil {
			for _, cancel := range r.guests {
				cancel()
			}
		}
		if r.state == Stopping && len(r.guests) == 0 {
			r.stop()
		}
	}
	if g.timer != nil {
		g.timer.Stop()
	}
	if !c.next.IsZero() {
		g.timer = time.AfterFunc(c.next.Sub(c.now), func() { g.change(func() {}) })
	}
}

// start's goroutine ends with the run, which Member.Remove waits for.
func (g *Group) start(m *Member) {
	ctx, stop := context.WithCancel(context.Background())
	r := &run{member: m, state: Starting, stop: stop, gone: make(chan struct{}), began: time.Now(), guests: map[context.Context]context.CancelFunc{}}
	g.current = r
	go func() {
		err := m.engine.Run(ctx, func() { g.change(r.cameUp) })
		g.change(func() { g.ended(r, err) })
	}()
}

func (r *run) cameUp() {
	if r.state == Starting {
		r.state, r.up, r.lastUsed = Running, time.Now(), time.Now()
		r.member.failure, r.member.failedStarts = nil, 0
	}
}

func (g *Group) ended(r *run, cause error) {
	switch r.state {
	case Starting:
		g.failStart(r.member, cause, StartError{cause})
	case Running:
		r.member.failure = cause
	}
	r.state, r.ended = Stopping, true
}

func (g *Group) failStart(m *Member, cause, answer error) {
	m.failure, m.failedAt = cause, time.Now()
	m.failedStarts++
	g.refuse(answer, func(w *waiter) bool { return w.member == m })
}

// backingOff keeps a client that retries a broken model from stopping a working one again and again.
func (m *Member) backingOff() bool {
	pause := min(time.Second<<min(m.failedStarts, 10), maxBackoff)
	return m.failedStarts > 1 && m.group.current != nil && m.run() == nil && time.Since(m.failedAt) < pause
}

// abandonsStart lets a start go on with nobody waiting for it, unless it is in a rival's way: it may be a download, and its client may come back.
func (g *Group) abandonsStart(r *run, c *clock) bool {
	own := func(w *waiter) bool { return w.member == r.member }
	rival := g.firstRival()
	if rival != nil && c.reached(r.began.Add(g.startTimeout())) {
		g.failStart(r.member, ErrSlowStart, ErrSlowStart)
	}
	g.refuse(ErrSlowStart, func(w *waiter) bool { return own(w) && g.hasWaitedTooLong(w, r.began, c) })
	return r.dismissed || rival != nil && !slices.ContainsFunc(g.queue, own)
}

// endsTurn lets in the requests that may run, and reports whether the engine should stop now.
func (g *Group) endsTurn(r *run, c *clock) bool {
	if r.requests > 0 {
		g.refuse(ErrGroupBusy, func(w *waiter) bool { return w.member != r.member && g.hasWaitedTooLong(w, r.up, c) })
	}
	// Past its turn, a request goes in only if no rival came before it.
	inTurn, behindRival := !c.reached(g.turnEnd(r)), false
	g.queue = slices.DeleteFunc(g.queue, func(w *waiter) bool {
		behindRival = behindRival || w.member != r.member
		admitted := w.member == r.member && !r.dismissed && (inTurn || !behindRival)
		if admitted {
			w.answer(g.admit(false), nil)
		}
		return admitted
	})
	rival, idleTimeout := g.firstRival(), r.member.engine.IdleTimeout()
	switch {
	case r.requests > 0:
		return false
	case r.dismissed:
		return true
	case rival == nil:
		return idleTimeout > 0 && c.reached(r.lastUsed.Add(idleTimeout))
	}
	// A rival that came during a reply is another client, and this engine's own may be an agent with its next
	// request on the way. One that came after it is most likely the same user, who has changed the model.
	contended := rival.arrived.Before(r.lastUsed)
	return !inTurn || !contended || c.reached(r.lastUsed.Add(min(r.up.Sub(r.began)/10, maxLinger)))
}

func (g *Group) turnEnd(r *run) time.Time {
	return r.up.Add(min(max(2*r.up.Sub(r.began), minTurn), maxTurn, g.startTimeout()/2))
}

func (g *Group) hasWaitedTooLong(w *waiter, stageBegan time.Time, c *clock) bool {
	return c.reached(stageBegan.Add(g.startTimeout())) && c.reached(w.arrived.Add(g.startTimeout()))
}

// open reports whether a new request may go in at once.
func (m *Member) open() bool {
	g, r := m.group, m.run()
	return r != nil && r.state == Running && !r.dismissed && (len(g.queue) == 0 || time.Now().Before(g.turnEnd(r)))
}

func (g *Group) admit(passive bool) (leave func()) {
	r := g.current
	r.requests++
	return func() {
		g.change(func() {
			r.requests--
			if !passive {
				r.lastUsed = time.Now()
			}
		})
	}
}

func (g *Group) firstRival() *waiter {
	if at := slices.IndexFunc(g.queue, func(w *waiter) bool { return w.member != g.current.member }); at >= 0 {
		return g.queue[at]
	}
	return nil
}

func (g *Group) refuse(err error, which func(*waiter) bool) {
	g.queue = slices.DeleteFunc(g.queue, func(w *waiter) bool {
		refused := which(w)
		if refused {
			w.answer(nil, err)
		}
		return refused
	})
}
