package proxy

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"rekindle/backend"
	"rekindle/proxy/route"
)

// replica is a backend in the pool.
type replica struct {
	*backend.Backend
	config   atomic.Pointer[backend.Config]
	inFlight atomic.Int64
	lacking  sync.Map // by *wire.Format: the run of the engine that was found to lack it
}

// Config is the latest one: the settings that only the proxy reads change without a new Backend.
func (r *replica) Config() *backend.Config { return r.config.Load() }

// sameEngine reports whether a config differs from the replica's in those settings at most.
func (r *replica) sameEngine(c backend.Config) bool {
	own := r.Config()
	c.Models, c.AskUsage, c.MaxRequests = own.Models, own.AskUsage, own.MaxRequests
	return reflect.DeepEqual(c, *own)
}

func (r *replica) status() backend.Status {
	status, _ := r.Status()
	return status
}

// pool holds the backends. choose.go picks among them.
type pool struct {
	opts     *Options
	router   *route.Router
	retiring sync.WaitGroup

	mu       sync.RWMutex
	replicas []*replica
	stopping map[string]chan struct{} // by name: closed once that retired backend has stopped
}

func (p *pool) all() []*replica {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.replicas
}

// named returns nil if there is no such backend.
func (p *pool) named(name string) *replica {
	if found := (want{only: name}).among(p.all()); name != "" && len(found) > 0 {
		return found[0]
	}
	return nil
}

// replace keeps the backends whose engine is unchanged.
func (p *pool) replace(configs []backend.Config) {
	p.mu.Lock()
	defer p.mu.Unlock()
	old := p.replicas
	p.replicas = nil
	for _, r := range old {
		if !slices.ContainsFunc(configs, r.sameEngine) {
			p.retire(r)
		}
	}
	for _, c := range configs {
		if at := slices.IndexFunc(old, func(r *replica) bool { return r.sameEngine(c) }); at >= 0 {
			old[at].config.Store(&c)
			p.replicas = append(p.replicas, old[at])
			continue
		}
		env := backend.Env{Config: c, Store: p.opts.Store, Persist: p.opts.Persist, Log: p.opts.Log}
		watch := backend.Options{
			Engines: p.opts.Engines, Prewarm: p.opts.Prewarm, StallAfter: p.opts.StallAfter, Visiting: p.opts.Visiting, After: p.stopping[c.Name()],
		}
		r := &replica{Backend: backend.Watch(env, watch)}
		r.config.Store(&c)
		p.replicas = append(p.replicas, r)
	}
}

func (p *pool) retire(r *replica) {
	const savePatience = 5 * time.Second // other backends' saves may keep the count above 0
	stopped := make(chan struct{})
	if p.stopping == nil {
		p.stopping = map[string]chan struct{}{}
	}
	p.stopping[r.Name()] = stopped
	p.retiring.Go(func() {
		defer close(stopped)
		for r.inFlight.Load() > 0 {
			time.Sleep(20 * time.Millisecond)
		}
		ctx, cancel := context.WithTimeout(context.Background(), savePatience)
		defer cancel()
		awaitSaves(ctx, p.opts.Store)
		r.Close()
		p.router.Drop(r.Name())
	})
}

func (p *pool) close() {
	p.replace(nil)
	p.retiring.Wait()
}

// probe checks every backend now.
func (p *pool) probe(ctx context.Context, patience time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var probes sync.WaitGroup
	for _, r := range p.all() {
		probes.Go(func() { r.Probe(ctx) })
	}
	probes.Wait()
}

// forget empties the engines' memory.
func (p *pool) forget(ctx context.Context) (err error) {
	for _, r := range p.all() {
		if status := r.status(); status.Up {
			failure := r.Adapter().Forget(ctx)
			if err = errors.Join(err, failure); failure == nil {
				p.router.Forget(time.Now(), route.Replica{Name: r.Name(), Run: status.Identity.Run})
			}
		}
	}
	return err
}
