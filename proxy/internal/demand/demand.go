// Package demand decides when engines that take turns are started and stopped. It knows no process and no HTTP.
//
// Invariants:
//
//   - A group's next engine starts only once the last has gone and its requests have left.
//   - An engine is never stopped under a request.
//   - The oldest waiting request chooses the next engine, and all that wait for that engine go in together.
//   - Every wait ends: see Group.advance.
package demand

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"
)

// Why a request was not let in, beside a StartError and its own context's.
var (
	ErrSlowStart = errors.New("the engine has not come up in time")
	ErrGroupBusy = errors.New("another engine of the group has not finished its replies in time")
	ErrRemoved   = errors.New("the engine has left its group")
)

// StartError is the failure of an engine that never came up.
type StartError struct{ Cause error }

func (e StartError) Error() string { return e.Cause.Error() }

// State is what an engine is doing.
type State string

// The states.
const (
	Stopped  State = "stopped"
	Starting State = "starting"
	Running  State = "running"
	Stopping State = "stopping"
	Down     State = "down" // stopped by a failure
)

// Engine is what a group starts and stops.
type Engine interface {
	// Run starts the engine, calls up once it can take requests, and stops it when ctx ends.
	// It returns once the engine has gone, with the cause if that was not ctx.
	Run(ctx context.Context, up func()) error
	// IdleTimeout is how long it may run without a request; 0 is no limit.
	IdleTimeout() time.Duration
}

// Group runs one of its members at a time. It is safe for concurrent use.
type Group struct {
	startTimeout func() time.Duration

	mu      sync.Mutex // guards the members, runs and waiters too
	current *run       // nil while all are stopped
	queue   []*waiter  // oldest first
	timer   *time.Timer
}

// NewGroup returns a group with no members. startTimeout bounds each stage of a request's wait.
func NewGroup(startTimeout func() time.Duration) *Group { return &Group{startTimeout: startTimeout} }

// Member is an engine in a group.
type Member struct {
	group   *Group
	engine  Engine
	removed bool

	failure      error // why its last run ended, if the group did not end it
	failedAt     time.Time
	failedStarts int // in a row
}

// run is one start of a member's engine.
type run struct {
	member    *Member
	state     State
	stop      context.CancelFunc
	ended     bool          // Engine.Run has returned
	gone      chan struct{} // closed when the group has moved on
	began, up time.Time
	lastUsed  time.Time
	requests  int
	guests    map[context.Context]context.CancelFunc
	dismissed bool // it stops at the next idle moment
}

type waiter struct {
	member  *Member
	arrived time.Time

	answered chan struct{} // closed once leave or err is set
	leave    func()
	err      error
}

// Add makes a stopped member. Remove it to be sure that its engine has stopped.
func (g *Group) Add(engine Engine) *Member { return &Member{group: g, engine: engine} }

// change runs edit under the lock, and then acts on what it did.
func (g *Group) change(edit func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	edit()
	g.advance()
}

// run is nil unless the group's current run is this member's. The caller holds the lock.
func (m *Member) run() *run {
	if r := m.group.current; r != nil && r.member == m {
		return r
	}
	return nil
}

// State also gives the cause of Down.
func (m *Member) State() (State, error) {
	m.group.mu.Lock()
	defer m.group.mu.Unlock()
	if r := m.run(); r != nil && !r.ended {
		return r.state, nil
	}
	if m.failure != nil {
		return Down, m.failure
	}
	return Stopped, nil
}

// Enter waits until the engine runs and may take the request. It then keeps running until leave is called.
func (m *Member) Enter(ctx context.Context) (leave func(), err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	g, w := m.group, &waiter{member: m, arrived: time.Now(), answered: make(chan struct{})}
	g.change(func() {
		switch {
		case m.removed:
			w.answer(nil, ErrRemoved)
		case m.backingOff():
			w.answer(nil, StartError{m.failure})
		default:
			g.queue = append(g.queue, w)
		}
	})
	select {
	case <-w.answered:
		return w.leave, w.err
	case <-ctx.Done():
	}
	g.change(func() { g.queue = slices.DeleteFunc(g.queue, func(other *waiter) bool { return other == w }) })
	if w.leave != nil { // it was let in just as it gave up
		w.leave()
	}
	return nil, ctx.Err()
}

func (w *waiter) answer(leave func(), err error) {
	w.leave, w.err = leave, err
	close(w.answered)
}

// Open reports whether TryEnter would succeed now.
func (m *Member) Open() bool {
	m.group.mu.Lock()
	defer m.group.mu.Unlock()
	return m.open()
}

// TryEnter is Enter without the wait; it returns nil in its place. A passive request does not put off the idle timeout.
func (m *Member) TryEnter(passive bool) (leave func()) {
	m.group.mu.Lock()
	defer m.group.mu.Unlock()
	if !m.open() {
		return nil
	}
	return m.group.admit(passive)
}

// Visit is TryEnter for work that nobody waits for. Its context ends as soon as the engine is to make way or to stop.
func (m *Member) Visit(ctx context.Context) (_ context.Context, leave func()) {
	g := m.group
	g.mu.Lock()
	defer g.mu.Unlock()
	if !m.open() || g.firstRival() != nil {
		return ctx, nil
	}
	r := g.current
	ctx, cancel := context.WithCancel(ctx)
	r.guests[ctx] = cancel
	return ctx, func() {
		cancel()
		g.change(func() { delete(r.guests, ctx) })
	}
}

// Resume starts the engine with no request, for one that is running already. It reports whether the group was free.
func (m *Member) Resume() (resumed bool) {
	m.group.change(func() {
		if resumed = m.group.current == nil; resumed {
			m.group.start(m)
		}
	})
	return resumed
}

// Reconsider applies a changed timeout.
func (m *Member) Reconsider() { m.group.change(func() {}) }

// StopIfIdle stops the engine unless it has requests, and waits for that.
func (m *Member) StopIfIdle() {
	m.dismiss(func(r *run) bool { return r != nil && r.state == Running && r.requests == 0 })
}

// Remove turns away the member's requests, new and waiting. It returns once the running ones have left and the engine has stopped.
func (m *Member) Remove() {
	m.dismiss(func(r *run) bool {
		m.removed = true
		m.group.refuse(ErrRemoved, func(w *waiter) bool { return w.member == m })
		return r != nil
	})
}

func (m *Member) dismiss(should func(*run) bool) {
	var gone chan struct{}
	m.group.change(func() {
		if r := m.run(); should(r) {
			r.dismissed, gone = true, r.gone
		}
	})
	if gone != nil {
		<-gone
	}
}
