package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/proxy/internal/demand"
	"rekindle/proxy/wire"
)

// This file joins on-demand backends to their groups, which decide when they run.

// saveLimit bounds the wait for an engine's saves before it is stopped. It matters only for one that hangs.
const saveLimit = 2 * time.Minute

// onDemandEngine is a replica as its group sees it.
type onDemandEngine struct {
	pool    *Pool
	replica *Replica
	after   []chan struct{} // closed once the earlier engines in its way have stopped
}

func (e onDemandEngine) IdleTimeout() time.Duration {
	return e.replica.Config().IdleTimeout.Duration
}

// Run reads the waiting requests' KV while the engine starts, and has the engine's KV saved before it stops.
func (e onDemandEngine) Run(ctx context.Context, up func()) error {
	for _, stopped := range e.after {
		select {
		case <-stopped:
		case <-ctx.Done():
			return nil
		}
	}
	var helpers sync.WaitGroup
	defer helpers.Wait()
	running, stop := context.WithCancel(context.Background())
	defer stop()
	starting, started := context.WithCancel(running)
	defer started()
	helpers.Go(func() { e.pool.prefetch(starting, e.replica) })
	helpers.Go(func() {
		select {
		case <-ctx.Done():
			e.awaitSaves(running)
			stop()
		case <-running.Done():
		}
	})
	return e.replica.Run(running, func() {
		started()
		up()
	})
}

func (e onDemandEngine) awaitSaves(ctx context.Context) {
	adapter := e.replica.Adapter()
	// One dropped connection marks an engine down, and should not cost it its KV.
	probing, endProbe := context.WithTimeout(ctx, BriefProbe)
	defer endProbe()
	if adapter == nil || !e.replica.Status().Up && !e.replica.Probe(probing).Up {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, saveLimit)
	defer cancel()
	if err := adapter.AwaitSaves(ctx); errors.Is(err, context.DeadlineExceeded) {
		e.pool.opts.Log.Warn("stopping the engine before all its KV is saved", "backend", e.replica.Name(), "waited", saveLimit)
	}
}

// joinGroups makes members of the new on-demand backends, and deals with the engines
// that an earlier proxy left running at their URLs. The caller holds mu.
func (p *Pool) joinGroups(fresh, old []*Replica) {
	swept := make(chan struct{})
	var leftovers []*Replica // one for each URL
	var owned []bool
	for _, r := range fresh {
		c := r.Config()
		key := groupKey{name: c.Group}
		if c.Group == "" {
			key.alone = c.Address()
		}
		if p.groups[key] == nil {
			p.groups[key] = demand.NewGroup(p.opts.StartTimeout)
		}
		engine := onDemandEngine{p, r, []chan struct{}{swept}}
		retired := p.stopping[c.Address()]
		if retired != nil {
			engine.after = append(engine.after, retired)
		}
		r.member, r.wanted = p.groups[key].Add(engine), make(chan []cache.PrefixHash, maxPrefetches)

		sameURL := func(other *Replica) bool { return other.Config().Address() == c.Address() }
		if retired != nil || slices.ContainsFunc(old, sameURL) {
			continue // what runs there is this proxy's own
		}
		running, same := r.Leftover()
		if at := slices.IndexFunc(leftovers, sameURL); at >= 0 && same {
			leftovers[at], owned[at] = r, true
		} else if at < 0 && running {
			leftovers, owned = append(leftovers, r), append(owned, same)
		}
	}
	var unwanted []*Replica
	for i, r := range leftovers {
		if !owned[i] || !r.member.Resume() {
			unwanted = append(unwanted, r)
		}
	}
	p.retiring.Go(func() {
		defer close(swept)
		for _, r := range unwanted {
			r.StopLeftover()
		}
	})
}

// groupKey is a group's name or, for a backend in none, its URL.
type groupKey struct{ name, alone string }

// OnDemand reports whether the engine runs only when it is asked for.
func (r *Replica) OnDemand() bool { return r.member != nil }

// State says what the engine is doing and, if it cannot serve when it should, why.
func (r *Replica) State() (demand.State, error) {
	status := r.Status()
	if r.OnDemand() {
		if state, err := r.member.State(); state != demand.Running {
			return state, err
		}
	}
	switch {
	case status.Up:
		return demand.Running, nil
	case !r.OnDemand() && (status.Starting || status.Attaching):
		return demand.Starting, status.Err
	}
	return demand.Down, status.Err
}

// AnyOnDemand reports whether some backend would be started by a request.
func (p *Pool) AnyOnDemand() bool { return slices.ContainsFunc(p.All(), (*Replica).OnDemand) }

var errPageStartsNothing = wire.Error{
	Status: http.StatusForbidden, Code: "origin_not_allowed",
	Message: "This model's engine is not running, and a web page may start one only if its origin is under cors_origins in rekindle's config.",
}

// waitOnDemand counts the request against the on-demand backend that it should wait for. It returns nil if there is none.
func (p *Pool) waitOnDemand(q Query) (*Replica, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	serving, _ := replicasFor(p.replicas, q)
	var best *Replica
	var refusal error
	for _, r := range serving {
		switch {
		case !r.OnDemand() || q.Passive || q.failures(r) >= triesPerBackend:
		case q.NoStart:
			refusal = errPageStartsNothing
		case !r.hasRoom():
			refusal = ErrOverloaded
		// Joining other requests spares a second start.
		case best == nil || cmp.Or(q.failures(best)-q.failures(r), int(r.InFlight()-best.InFlight())) > 0:
			best = r
		}
	}
	if best == nil {
		return nil, refusal
	}
	best.countRequest()
	return best, nil
}

// enter turns a request's place from waitOnDemand into a lease, or gives it up.
func (p *Pool) enter(ctx context.Context, r *Replica, q Query) (_ *Lease, err error) {
	defer func() {
		if err != nil {
			r.inFlight.Add(-1)
		}
	}()
	r.noteWanted(q)
	for deadline := time.Now().Add(p.opts.StartTimeout()); ; {
		leave, err := r.member.Enter(ctx)
		if err != nil {
			return nil, err
		}
		if r.Status().Up {
			return &Lease{Replica: r, leave: leave}, nil
		}
		// It has been marked down. Either it answers again, or its process ends and the next Enter starts another.
		leave()
		if time.Now().After(deadline) {
			return nil, p.unavailable(q)
		}
		_ = backend.Sleep(ctx, pollEvery) // Enter sees the end
	}
}

// explain turns a group's refusal into the client's error.
func (p *Pool) explain(r *Replica, err error) error {
	var message string
	switch failed, isFailure := errors.AsType[demand.StartError](err); {
	case isFailure:
		message = fmt.Sprintf("The engine at %s did not start: %v. Check the backend's command.", r.Name(), failed.Cause)
	case errors.Is(err, demand.ErrSlowStart):
		message = fmt.Sprintf("The engine at %s has not come up within start_timeout, %s. Raise that, or check the backend's url and command. Its log ends: %s",
			r.Name(), p.opts.StartTimeout(), r.LastWords())
	case errors.Is(err, demand.ErrGroupBusy):
		message = fmt.Sprintf("The engine at %s cannot start yet: another in the group %q is still replying after start_timeout, %s. Try again, or raise that.",
			r.Name(), r.Config().Group, p.opts.StartTimeout())
	default:
		return err
	}
	return noEngine(message)
}

// WhileRunning gives an on-demand engine its turn for use, and then stops it again if it was started for that.
func (p *Pool) WhileRunning(ctx context.Context, r *Replica, use func() error) error {
	before, _ := r.member.State()
	lease, err := p.Acquire(ctx, Query{Only: r.Name()})
	if err != nil {
		return err
	}
	if before != demand.Running && before != demand.Starting {
		defer r.member.StopIfIdle()
	}
	defer lease.Release()
	return use()
}
