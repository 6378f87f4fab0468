// Package pool holds the backends, and gives each request a place on one of them. It serves no route.
//
// Invariants:
//
//   - A request that names a backend's model is never answered by another model.
//   - The requests that run on a backend, and those that wait for it, stay within its max_requests.
//   - A backend that leaves the pool finishes its requests first.
//   - An on-demand engine is started only for a request that is not Passive, and runs while it has a Lease.
package pool

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"rekindle/backend"
	"rekindle/backend/supervise"
	"rekindle/cache"
	"rekindle/proxy/internal/demand"
	"rekindle/proxy/route"
	"rekindle/proxy/wire"
)

// Options are what all backends have in common.
type Options struct {
	Store   *cache.Store
	Persist bool
	Log     *slog.Logger
	Watch   supervise.Options
	// StartTimeout says how long a request waits for an engine that is being started.
	StartTimeout func() time.Duration
	// SeveralTenants is for backend.Env.
	SeveralTenants func() bool
}

// Pool is safe for concurrent use.
type Pool struct {
	opts     Options
	router   *route.Router
	retiring sync.WaitGroup

	mu       sync.RWMutex
	replicas []*Replica
	stopping map[string]chan struct{} // by URL: closed once the retired backends that had it have stopped
	groups   map[groupKey]*demand.Group
}

// New returns an empty pool.
func New(opts Options) *Pool {
	return &Pool{opts: opts, router: route.New(opts.Store.History()), stopping: map[string]chan struct{}{}, groups: map[groupKey]*demand.Group{}}
}

// All returns the backends in the config's order. The caller must not change the slice.
func (p *Pool) All() []*Replica {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.replicas
}

// AnyUp reports whether some backend passed its latest health check.
func (p *Pool) AnyUp() bool {
	return slices.ContainsFunc(p.Among(""), func(r *Replica) bool { return r.Status().Up })
}

// Among returns the backend of this name or, for "", those that any request may get.
func (p *Pool) Among(only string) []*Replica { return Query{Only: only}.among(p.All()) }

// Named returns nil if there is no such backend.
func (p *Pool) Named(name string) *Replica { return named(p.All(), name) }

func named(replicas []*Replica, name string) *Replica {
	for _, r := range replicas {
		if r.Name() == name {
			return r
		}
	}
	return nil
}

// Replace sets the backends. One whose engine is unchanged stays, with its requests and its adapter. So do guests.
func (p *Pool) Replace(configs []backend.Config) {
	p.mu.Lock()
	defer p.mu.Unlock()
	configs, old := backend.Distinguish(configs), p.replicas
	var onDemand []*Replica
	p.replicas = nil
	var guests []*Replica
	for _, r := range old {
		if r.isGuest() {
			guests = append(guests, r)
		} else if !slices.ContainsFunc(configs, r.sameEngine) {
			p.retire(r)
		}
	}
	for _, c := range configs {
		var r *Replica
		if at := slices.IndexFunc(old, func(r *Replica) bool { return r.sameEngine(c) }); at >= 0 {
			r = old[at]
		} else {
			r = p.watch(c)
			if c.OnDemand {
				onDemand = append(onDemand, r)
			}
		}
		r.config.Store(&c)
		p.replicas = append(p.replicas, r)
		if r.OnDemand() {
			r.member.Reconsider()
		}
	}
	p.joinGroups(onDemand, old)
	p.replicas = append(p.replicas, guests...)
}

// watch makes a replica. The caller holds mu.
func (p *Pool) watch(c backend.Config) *Replica {
	watch := p.opts.Watch
	watch.After = p.stopping[c.Address()]
	env := backend.Env{Config: c, Store: p.opts.Store, Persist: p.opts.Persist, Log: p.opts.Log, SeveralTenants: p.opts.SeveralTenants}
	r := &Replica{Backend: supervise.Watch(env, watch)}
	r.inPool, r.leavePool = context.WithCancel(context.Background())
	r.config.Store(&c)
	return r
}

func (p *Pool) retire(r *Replica) {
	address := r.Config().Address()
	earlier, stopped := p.stopping[address], make(chan struct{})
	p.stopping[address] = stopped
	r.leavePool()
	p.retiring.Go(func() {
		defer close(stopped)
		if r.OnDemand() {
			r.member.Remove()
		} else {
			p.drain(r)
		}
		r.Close()
		p.router.Drop(r.Name())
		if earlier != nil {
			<-earlier
		}
	})
}

func (p *Pool) drain(r *Replica) {
	const savePatience = 5 * time.Second // other backends' saves may keep the count above 0
	r.visits.Wait()
	for r.InFlight() > 0 {
		time.Sleep(pollEvery)
	}
	ctx, cancel := context.WithTimeout(context.Background(), savePatience)
	defer cancel()
	p.AwaitSaves(ctx)
}

// AwaitSaves returns once the KV of every finished request is in the store, or ctx ends.
func (p *Pool) AwaitSaves(ctx context.Context) {
	// An adapter may have put its saves off.
	var hurried sync.WaitGroup
	for _, r := range p.All() {
		if adapter := r.Adapter(); adapter != nil {
			hurried.Go(func() { _ = adapter.AwaitSaves(ctx) }) // it fails only when ctx ends
		}
	}
	hurried.Wait()
	for p.opts.Store.Counters().PendingSaves > 0 && ctx.Err() == nil {
		time.Sleep(10 * time.Millisecond)
	}
}

// Close retires every backend, and waits until they have stopped. The guests must have been dismissed.
func (p *Pool) Close() {
	p.Replace(nil)
	p.retiring.Wait()
}

// Probe checks every backend now.
func (p *Pool) Probe(ctx context.Context, patience time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var probes sync.WaitGroup
	for _, r := range p.All() {
		probes.Go(func() { r.Probe(ctx) })
	}
	probes.Wait()
}

// Forget empties the engines' memory.
func (p *Pool) Forget(ctx context.Context) error {
	var failures error
	for _, r := range p.All() {
		failures = errors.Join(failures, p.forget(ctx, r.Name()))
	}
	return failures
}

func (p *Pool) forget(ctx context.Context, name string) error {
	var lease *Lease
	p.mu.RLock()
	if r := named(p.replicas, name); r != nil {
		lease, ctx = r.visit(ctx)
	}
	p.mu.RUnlock()
	if lease == nil {
		return nil // it has no memory, or is about to lose it
	}
	defer lease.Release()
	run := lease.Status().Identity.Run
	err := lease.Adapter().Forget(ctx)
	refusal, inPart := errors.AsType[backend.Refusal](err)
	if err == nil || inPart {
		p.router.Forget(time.Now(), route.Replica{Name: name, Run: run})
	}
	if inPart {
		return wire.Error{Status: refusal.Status, Code: "not_forgotten", Message: refusal.Message}
	}
	return err
}
