package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"rekindle/backend"
	"rekindle/proxy/wire"
)

// probePatience bounds the check of backends that are marked down, before a request is refused.
const probePatience = 2 * time.Second

// replica is a backend in the pool.
type replica struct {
	*backend.Backend
	inFlight atomic.Int64
}

func (r *replica) status() backend.Status {
	status, _ := r.Status()
	return status
}

func (r *replica) release() { r.inFlight.Add(-1) }

// pool holds the backends and chooses among them.
type pool struct {
	opts     *Options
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

// replace keeps the backends whose config is unchanged.
func (p *pool) replace(configs []backend.Config) {
	p.mu.Lock()
	defer p.mu.Unlock()
	old := p.replicas
	p.replicas = nil
	for _, r := range old {
		if !slices.ContainsFunc(configs, func(c backend.Config) bool { return reflect.DeepEqual(c, r.Config()) }) {
			p.retire(r)
		}
	}
	for _, c := range configs {
		if at := slices.IndexFunc(old, func(r *replica) bool { return reflect.DeepEqual(c, r.Config()) }); at >= 0 {
			p.replicas = append(p.replicas, old[at])
			continue
		}
		env := backend.Env{Config: c, Store: p.opts.Store, Persist: p.opts.Persist, Log: p.opts.Log}
		watch := backend.Options{Engines: p.opts.Engines, Prewarm: p.opts.Prewarm, After: p.stopping[backend.NewClient(c.URL, "").Name()]}
		p.replicas = append(p.replicas, &replica{Backend: backend.Watch(env, watch)})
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
	})
}

func (p *pool) close() {
	p.replace(nil)
	p.retiring.Wait()
}

// want is what a request needs of a backend.
type want struct {
	model   string
	request *wire.Request // nil for a route that is only passed through
	// failed lists the backends that have let this request down, once for each time.
	failed []*replica
}

func (w want) failures(r *replica) (n int) {
	for _, other := range w.failed {
		if other == r {
			n++
		}
	}
	return n
}

// acquire chooses a backend and counts the request against it, until release.
// It probes those marked down before giving up, and waits for one that is being started.
func (p *pool) acquire(ctx context.Context, w want) (*replica, error) {
	var deadline time.Time
	for {
		r, err := p.choose(w)
		if r != nil || errors.Is(err, errOverloaded) {
			return r, err
		}
		if deadline.IsZero() {
			deadline = time.Now().Add(p.opts.StartTimeout)
			p.probe(ctx, probePatience)
			continue
		}
		if !slices.ContainsFunc(p.all(), func(r *replica) bool { return w.mayWaitFor(r) }) || time.Now().After(deadline) {
			return nil, cmp.Or(err, p.unavailable(w))
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// A backend gets a request twice at most: the request itself may be what brings it down.
const triesPerBackend = 2

func (w want) mayWaitFor(r *replica) bool {
	s := r.status()
	return !s.Up && s.Starting && w.failures(r) < triesPerBackend
}

var errOverloaded = wire.Error{
	Status: http.StatusTooManyRequests, Code: "overloaded",
	Message: "Every backend for this model has max_requests requests already. Try again shortly.",
}

// choose returns nil and no error if the model's backends are down.
func (p *pool) choose(w want) (*replica, error) {
	p.mu.RLock() // so that a backend is never taken after it has retired
	defer p.mu.RUnlock()
	serving, err := replicasFor(p.replicas, w.model)
	var best *replica
	for _, r := range serving {
		switch {
		case !r.status().Up || w.failures(r) >= triesPerBackend:
		case r.inFlight.Load() >= int64(cmp.Or(r.Config().MaxRequests, backend.DefaultMaxRequests)):
			err = errOverloaded
		case best == nil || cmp.Or(w.failures(r)-w.failures(best), int(r.inFlight.Load()-best.inFlight.Load())) < 0:
			best = r
		}
	}
	if best == nil {
		return nil, err
	}
	best.inFlight.Add(1)
	return best, nil
}

// hasAnother reports whether a backend that has not failed this request could take it.
func (p *pool) hasAnother(w want, current *replica) bool {
	serving, _ := replicasFor(p.all(), w.model)
	return slices.ContainsFunc(serving, func(r *replica) bool { return r != current && r.status().Up && w.failures(r) == 0 })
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

func (p *pool) unavailable(w want) error {
	serving, _ := replicasFor(p.all(), w.model)
	var causes []string
	for _, r := range serving {
		causes = append(causes, fmt.Sprintf("%s: %v", r.Name(), cmp.Or(r.status().Err, errors.New("it dropped the request"))))
	}
	return wire.Error{Status: http.StatusServiceUnavailable, Code: "engine_unavailable", Message: fmt.Sprintf(
		"No engine can take the request (%s). Start it, or check the backend's url and command.", strings.Join(causes, "; "))}
}
