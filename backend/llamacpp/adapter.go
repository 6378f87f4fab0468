// Package llamacpp adapts the stock llama-server, through the slot files that
// --slot-save-path turns on.
//
// Invariants:
//
//   - Requests reach the engine one at a time, through a gate, so the next new
//     task in /slots is known to be the last request admitted (slots.go).
//   - A finished slot is copied out before anything that could destroy it is let in (save.go).
//   - The engine accepts any file of the right shape, so its identity is checked
//     again after every save and restore (attach.go).
//   - Once two tenants or salts have used an engine, a request reuses only a
//     slot that is known to be its own (admit.go).
package llamacpp

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
)

// Engine is llama.cpp's entry for the wiring.
var Engine = backend.Engine{
	Kind:          "llamacpp",
	CountsUnasked: true,
	Detect: func(ctx context.Context, env backend.Env) bool {
		props, err := env.Client.Get(ctx, "/props")
		return err == nil && gjson.GetBytes(props, "default_generation_settings").Exists()
	},
	New: func(env backend.Env) backend.Adapter {
		a := &adapter{env: env, models: map[string]*model{}}
		a.life, a.stop = context.WithCancel(context.Background())
		return a
	},
}

type adapter struct {
	env     backend.Env
	life    context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup
	scoped  atomic.Bool // a request has had a tenant or a salt

	mu     sync.Mutex
	router bool              // the server starts a child for each model
	models map[string]*model // by name; "" unless router
}

// model follows one model through the engine's runs.
type model struct {
	*adapter
	server    server
	attaching chan struct{} // held while run is read or replaced
	run       *run
}

func (a *adapter) model(name string) *model {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.router {
		name = ""
	}
	if a.models[name] == nil {
		a.models[name] = &model{adapter: a, server: server{a.env.Client, name}, attaching: make(chan struct{}, 1)}
	}
	return a.models[name]
}

// runs lists the runs that are attached now.
func (a *adapter) runs(ctx context.Context) (runs []*run) {
	a.mu.Lock()
	models := slices.Collect(maps.Values(a.models))
	a.mu.Unlock()
	for _, m := range models {
		if acquire(ctx, m.attaching) != nil {
			break
		}
		if m.run != nil && m.run.life.Err() == nil {
			runs = append(runs, m.run)
		}
		<-m.attaching
	}
	return runs
}

func (a *adapter) Identify(ctx context.Context) (backend.Identity, error) {
	identity, err := a.identify(ctx)
	if refused(err) {
		return backend.Identity{}, nil // it may still serve; Check says what is wrong
	}
	return identity, err
}

func (a *adapter) identify(ctx context.Context) (backend.Identity, error) {
	quick, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	p, err := server{client: a.env.Client}.props(quick, false)
	if err != nil {
		return backend.Identity{}, err
	}
	a.mu.Lock()
	a.router = p.router
	a.mu.Unlock()
	if p.router {
		return backend.Identity{}, nil // asking about a model would load it
	}
	r, err := a.model("").current(ctx, &p)
	if err != nil {
		return backend.Identity{}, err
	}
	return r.identity, nil
}

func (a *adapter) Begin(ctx context.Context, req *backend.Request) (backend.Turn, error) {
	if req.Tenant != "" || req.Salt != "" {
		a.scoped.Store(true)
	}
	m := a.model(req.Model)
	for attempt := 0; ; attempt++ {
		t, err := m.begin(ctx, req)
		switch {
		case err == nil:
			return t, nil
		case errors.Is(err, errRunEnded) && attempt < 3:
		case m.server.model != "" && refused(err):
			// The router does not know this model, and its own error says so best.
			a.mu.Lock()
			delete(a.models, req.Model)
			a.mu.Unlock()
			return backend.PlainTurn{}, nil
		case refused(err):
			a.env.Store.Failed("ask the engine about its slots", err)
			if a.scoped.Load() {
				(&turn{req: req}).set("cache_prompt", false)
			}
			return backend.PlainTurn{}, nil
		default:
			return nil, err
		}
	}
}

func (m *model) begin(ctx context.Context, req *backend.Request) (*turn, error) {
	var seen *props
	if m.server.model != "" {
		// Loading this model may unload another, with its unsaved slots.
		for _, other := range m.runs(ctx) {
			if other.server != m.server {
				other.saveFinished(ctx)
			}
		}
		p, err := m.server.props(ctx, true)
		if err != nil {
			return nil, err
		}
		seen = &p
	}
	r, err := m.current(ctx, seen)
	if err != nil {
		return nil, err
	}
	edited := *req // an attempt that fails leaves no trace in the request
	t := newTurn(r, &edited)
	if err := r.admit(ctx, t); err != nil {
		return nil, err
	}
	*req = edited
	return t, nil
}

// current returns the attached run, attaching anew if that has ended or seen tells of another.
func (m *model) current(ctx context.Context, seen *props) (*run, error) {
	if err := acquire(ctx, m.attaching); err != nil {
		return nil, err
	}
	defer func() { <-m.attaching }()
	if r := m.run; r != nil {
		if seen != nil && seen.boot != r.props.boot {
			// seen may be older than r, so ask again before ending it.
			if err := r.verify(ctx); err != nil && !errors.Is(err, errRunEnded) {
				return nil, err
			}
		}
		if r.life.Err() == nil && !r.worthRetrying() {
			return r, nil
		}
		r.end()
	}
	r, err := m.attach(ctx)
	if err != nil {
		return nil, err
	}
	m.run = r
	m.workers.Go(r.saveInBackground)
	return r, nil
}

func (a *adapter) Prewarm(ctx context.Context) (err error) {
	for _, r := range a.runs(ctx) {
		err = errors.Join(err, r.prewarm(ctx))
	}
	return err
}

func (a *adapter) Forget(ctx context.Context) (err error) {
	for _, r := range a.runs(ctx) {
		err = errors.Join(err, r.forget(ctx))
	}
	return err
}

func (a *adapter) Close() {
	a.stop()
	a.workers.Wait()
}

// acquire takes a one-place channel as a lock. Waiters are served in order, and can give up.
func acquire(ctx context.Context, lock chan struct{}) error {
	select {
	case lock <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
