package llamacpp

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/internal/ctxlock"
)

// A router with no room unloads a model as soon as it has no request in flight. It
// does not see those that are being restored for, nor slots that are still unsaved. So
// a request for a model that is not loaded waits here for what the router would wait for.

// router is what is known of a llama-server that starts a child for each model.
type router struct {
	loading ctxlock.Mutex // held by the request that has a model loaded

	mu        sync.Mutex
	maxLoaded int
	listed    []gjson.Result // the entries of /v1/models
	users     map[string]int // by model: requests from Begin to Finish
	lastUsed  map[string]time.Time
	leaving   string        // the model that is making room
	changed   chan struct{} // closed and replaced when users or leaving change
}

func newRouter() *router {
	return &router{users: map[string]int{}, lastUsed: map[string]time.Time{}, changed: make(chan struct{})}
}

// when runs try under the lock, after each change, until it succeeds.
func (r *router) when(ctx context.Context, try func() bool) error {
	for {
		r.mu.Lock()
		changed, done := r.changed, try()
		if done {
			close(r.changed)
			r.changed = make(chan struct{})
		}
		r.mu.Unlock()
		if done {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (r *router) change(do func()) {
	_ = r.when(context.Background(), func() bool { do(); return true }) // it does not wait
}

// use keeps rekindle from having a model unloaded, until release is called.
func (r *router) use(ctx context.Context, name string) (release func(), err error) {
	err = r.when(ctx, func() bool {
		if r.leaving != "" && r.leaving == name {
			return false
		}
		r.users[name]++
		return true
	})
	return sync.OnceFunc(func() {
		r.change(func() {
			r.users[name]--
			if r.users[name] == 0 {
				delete(r.users, name)
			}
		})
	}), err
}

// entry finds a model by its name or an alias.
func (r *router) entry(name string) gjson.Result {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, entry := range r.listed {
		if entry.Get("id").Str == name || slices.ContainsFunc(entry.Get("aliases").Array(), func(alias gjson.Result) bool { return alias.Str == name }) {
			return entry
		}
	}
	return gjson.Result{}
}

// listModels returns those with one of the statuses.
func (a *adapter) listModels(ctx context.Context, statuses ...string) (names []string, err error) {
	reply, err := a.env.Client.Get(ctx, "/v1/models")
	if err != nil {
		return nil, err
	}
	listed := gjson.GetBytes(reply, "data").Array()
	for _, entry := range listed {
		if slices.Contains(statuses, entry.Get("status.value").Str) {
			names = append(names, entry.Get("id").Str)
		}
	}
	a.router.change(func() { a.router.listed = listed })
	return names, nil
}

// useLoaded has the router load m if need be, and keeps it loaded until release is called.
func (m *model) useLoaded(ctx context.Context) (_ props, release func(), err error) {
	if release, err = m.router.use(ctx, m.server.model); err != nil {
		return props{}, nil, err
	}
	p, err := m.server.props(ctx, false)
	if err == nil {
		m.router.change(func() { m.router.lastUsed[m.server.model] = time.Now() })
		return p, release, nil
	}
	release()
	if err := m.router.loading.Lock(ctx); err != nil {
		return props{}, nil, err
	}
	defer m.router.loading.Unlock()
	defer m.router.change(func() { m.router.leaving = "" })
	if err := m.makeRoom(ctx); err != nil {
		return props{}, nil, err
	}
	if p, err = m.server.props(ctx, true); err != nil {
		return props{}, nil, err
	}
	m.router.change(func() { m.router.lastUsed[m.server.model] = time.Now() })
	release, err = m.router.use(ctx, m.server.model)
	return p, release, err
}

// makeRoom waits until the router has a model that it can unload at no loss, if it must unload one for m.
func (m *model) makeRoom(ctx context.Context) error {
	running, err := m.listModels(ctx, "loaded", "loading", "sleeping")
	if err != nil || slices.Contains(running, m.server.model) || !m.router.entry(m.server.model).Exists() {
		return err
	}
	full := false
	err = m.router.when(ctx, func() bool {
		full = m.router.maxLoaded > 0 && len(running) >= m.router.maxLoaded
		if !full {
			return true
		}
		// The router takes the idle model that was asked for least recently.
		slices.SortFunc(running, func(a, b string) int { return m.router.lastUsed[a].Compare(m.router.lastUsed[b]) })
		idle := slices.IndexFunc(running, func(name string) bool { return m.router.users[name] == 0 })
		if idle >= 0 {
			m.router.leaving = running[idle]
		}
		return idle >= 0
	})
	if full && err == nil {
		for _, other := range m.runs(ctx) {
			other.saveFinished(ctx)
		}
	}
	return err
}

// prewarmLoaded prewarms, in the background, each model that the router has loaded for someone else or at its start.
func (a *adapter) prewarmLoaded(names []string) {
	for _, name := range names {
		m := a.model(name)
		if !a.prewarms.Load() || !m.prewarming.CompareAndSwap(false, true) {
			continue
		}
		a.workers.Go(func() {
			defer m.prewarming.Store(false)
			if err := m.prewarmIfNew(a.life); err != nil && a.life.Err() == nil && !refused(err) {
				a.env.Log.Warn("prewarming stopped early", "model", name, "cause", err)
			}
		})
	}
}

func (m *model) prewarmIfNew(ctx context.Context) error {
	release, err := m.router.use(ctx, m.server.model)
	if err != nil {
		return err
	}
	defer release()
	// Asking the child would count as a use, and keep the router from seeing which model is the least used.
	child := m.router.entry(m.server.model).Get("status.args").Raw
	if child == m.prewarmedChild {
		return nil
	}
	m.prewarmedChild = child
	p, err := m.server.props(ctx, false)
	if err != nil {
		return err
	}
	r, err := m.current(ctx, &p)
	if err != nil {
		return err
	}
	return r.prewarm(ctx)
}
