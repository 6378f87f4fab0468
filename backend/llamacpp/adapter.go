// Package llamacpp adapts the stock llama-server, through the slot files that
// --slot-save-path turns on.
//
// Invariants:
//
//   - Requests reach the engine one at a time, through a gate, so the next new
//     task in /slots is known to be the last request admitted (slots.go).
//   - The engine's own reuse is left alone unless another slot or the store holds clearly more (memory.go, place.go).
//   - A finished slot is copied out before anything that could destroy it is let in (save.go).
//   - The engine accepts any file of the right shape, so its identity is checked
//     again after every save and restore (attach.go).
//   - Once two tenants or salts have used an engine, a request reuses only a
//     slot that is known to be its own (isolate.go).
package llamacpp

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/internal/ctxlock"
)

// Engine is llama.cpp's entry for the wiring.
var Engine = backend.Engine{
	Kind:          "llamacpp",
	CountsUnasked: true,
	TakesSlot:     takesSlot,
	Launch:        launch,
	Translation:   backend.Translation{Always: true, ThinkingBudget: "thinking_budget_tokens", NoNamedTool: true},
	Detect: func(ctx context.Context, env backend.Env) bool {
		props, err := env.Client.Get(ctx, "/props")
		return err == nil && gjson.GetBytes(props, "default_generation_settings").Exists()
	},
	New: func(env backend.Env) backend.Adapter {
		a := &adapter{env: env, models: map[string]*model{}, router: newRouter()}
		a.life, a.stop = context.WithCancel(context.Background())
		return a
	},
}

type adapter struct {
	env      backend.Env
	life     context.Context
	stop     context.CancelFunc
	workers  sync.WaitGroup
	scoped   atomic.Bool // a request has had a tenant or a salt
	prewarms atomic.Bool
	problem  atomic.Pointer[error] // why the latest run saves nothing
	isRouter atomic.Bool           // the server starts a child for each model
	router   *router

	mu     sync.Mutex
	models map[string]*model // by name; "" unless it is a router
}

// model follows one model through the engine's runs.
type model struct {
	*adapter
	server    server
	attaching ctxlock.Mutex // held while run is read or replaced
	run       *run

	prewarming     atomic.Bool // guards the field below
	prewarmedChild string      // the command line, with its port, of the router's child that was prewarmed last
}

func (a *adapter) model(name string) *model {
	name = cmp.Or(a.router.entry(name).Get("id").Str, name)
	if !a.isRouter.Load() {
		name = ""
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.models[name] == nil {
		a.models[name] = &model{adapter: a, server: server{a.env.Client, name}}
	}
	return a.models[name]
}

// runs lists the runs that are attached now.
func (a *adapter) runs(ctx context.Context) (runs []*run) {
	a.mu.Lock()
	models := slices.Collect(maps.Values(a.models))
	a.mu.Unlock()
	for _, m := range models {
		if m.attaching.Lock(ctx) != nil {
			break
		}
		if m.run != nil && m.run.life.Err() == nil {
			runs = append(runs, m.run)
		}
		m.attaching.Unlock()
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
	a.isRouter.Store(p.router)
	if p.router {
		a.router.change(func() { a.router.maxLoaded = p.maxLoaded })
		loaded, err := a.listModels(quick, "loaded")
		a.prewarmLoaded(loaded)
		return backend.Identity{}, err // asking about a model would load it
	}
	r, err := a.model("").current(ctx, &p)
	if err != nil {
		return backend.Identity{}, err
	}
	return r.identity, nil
}

func (a *adapter) Begin(ctx context.Context, outgoing backend.Request) (backend.Admission, error) {
	if outgoing.Opaque {
		return backend.Admission{ActiveRequest: backend.PlainRequest{}, Body: outgoing.Body}, nil
	}
	active, err := a.beginEditing(ctx, &outgoing)
	admission := backend.Admission{ActiveRequest: active, Body: outgoing.Body}
	if req, ok := active.(*request); ok {
		admission.Restoring, admission.Prefilled, admission.PrefillTook = req.restoring, req.prefilled, req.prefillTook
	}
	return admission, err
}

func (a *adapter) beginEditing(ctx context.Context, outgoing *backend.Request) (backend.ActiveRequest, error) {
	if outgoing.Tenant != "" || outgoing.Salt != "" {
		a.scoped.Store(true)
	}
	m := a.model(outgoing.Model)
	for attempt := 0; ; attempt++ {
		req, err := m.begin(ctx, outgoing)
		switch {
		case err == nil:
			return req, nil
		case errors.Is(err, errRunEnded) && attempt < 3:
		case m.server.model != "" && refused(err):
			// The router does not know this model, and its own error says so best.
			a.mu.Lock()
			delete(a.models, m.server.model)
			a.mu.Unlock()
			return backend.PlainRequest{}, nil
		case refused(err):
			a.env.Store.Failed("ask the engine about its slots", err)
			if a.scoped.Load() {
				(&request{outgoing: outgoing}).set("cache_prompt", false)
			}
			return backend.PlainRequest{}, nil
		default:
			return nil, err
		}
	}
}

func (m *model) begin(ctx context.Context, outgoing *backend.Request) (admitted *request, err error) {
	var seen *props
	release := func() {}
	if m.server.model != "" {
		seen = &props{}
		if *seen, release, err = m.useLoaded(ctx); err != nil {
			return nil, err
		}
	}
	defer func() {
		if admitted == nil && release != nil {
			release()
		}
	}()
	r, err := m.current(ctx, seen)
	if err != nil {
		return nil, err
	}
	edited := *outgoing // an attempt that fails leaves no trace in the request
	req := newRequest(r, &edited)
	req.release = release
	if err := r.admit(ctx, req); err != nil {
		return nil, err
	}
	*outgoing = edited
	return req, nil
}

// current returns the attached run, attaching anew if that has ended or seen tells of another.
func (m *model) current(ctx context.Context, seen *props) (*run, error) {
	if err := m.attaching.Lock(ctx); err != nil {
		return nil, err
	}
	defer m.attaching.Unlock()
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
	m.problem.Store(&r.problem)
	m.workers.Go(func() { r.saveInBackground(m.router) })
	return r, nil
}

// WhyNotSaving implements backend.Adapter.
func (a *adapter) WhyNotSaving() string {
	if problem := a.problem.Load(); problem != nil && *problem != nil {
		return (*problem).Error()
	}
	return ""
}

func (a *adapter) Prewarm(ctx context.Context) (err error) {
	a.prewarms.Store(true)
	if a.isRouter.Load() {
		loaded, err := a.listModels(ctx, "loaded")
		a.prewarmLoaded(loaded)
		return err
	}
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
