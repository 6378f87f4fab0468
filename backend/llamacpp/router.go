package llamacpp

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"
	"golang.org/x/sync/semaphore"

	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/settings"
	"rekindle/backend/process"
)

// A router with no room unloads a model as soon as it has no request in flight. It
// does not see those that are being restored for, nor slots that are still unsaved. So
// a request for a model that is not loaded waits here for what the router would wait for.

// router is what is known of a llama-server that starts a child for each model.
type router struct {
	loading *semaphore.Weighted // held by the request that has a model loaded
	crowded atomic.Bool         // see mayUnloadAny

	mu        sync.Mutex
	maxLoaded int
	listed    []gjson.Result // the entries of /v1/models
	users     map[string]int // by model: requests from Begin to Finish, and saves
	saves     map[string]int // how many of those are saves
	lastUsed  map[string]time.Time
	leaving   string        // the model that is making room
	changed   chan struct{} // closed and replaced when users or leaving change
}

func newRouter() *router {
	return &router{loading: semaphore.NewWeighted(1), users: map[string]int{}, saves: map[string]int{}, lastUsed: map[string]time.Time{}, changed: make(chan struct{})}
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

// use keeps rekindle from having a model unloaded, until release is called. It waits while that model is making room.
func (r *router) use(ctx context.Context, name string) (release func(), err error) {
	if name == "" {
		return func() {}, nil
	}
	err = r.when(ctx, func() bool {
		if r.leaving == name {
			return false
		}
		r.users[name]++
		return true
	})
	return sync.OnceFunc(func() { r.change(func() { r.users[name]-- }) }), err
}

// hold is use for a save. Its request is still using the model, so it need not wait.
func (r *router) hold(name string) (release func()) {
	if name == "" {
		return func() {}
	}
	r.change(func() { r.users[name]++; r.saves[name]++ })
	return sync.OnceFunc(func() { r.change(func() { r.users[name]--; r.saves[name]-- }) })
}

// mayUnloadAny reports whether a model is being loaded for which the router may unload another, as soon as that has no call in flight.
func (r *router) mayUnloadAny() bool { return r.crowded.Load() }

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
func (m *model) useLoaded(ctx context.Context) (_ client.Props, release func(), err error) {
	name := m.server.Model
	if release, err = m.router.use(ctx, name); err != nil {
		return client.Props{}, nil, err
	}
	p, err := m.server.Props(ctx)
	if err == nil {
		m.router.change(func() { m.router.lastUsed[name] = time.Now() })
		return p, release, nil
	}
	release()
	if err := m.router.loading.Acquire(ctx, 1); err != nil {
		return client.Props{}, nil, err
	}
	defer m.router.loading.Release(1)
	defer m.router.crowded.Store(false)
	defer m.router.change(func() { m.router.leaving = "" })
	if err := m.makeRoom(ctx); err != nil {
		return client.Props{}, nil, err
	}
	if p, err = m.server.Load(ctx); err != nil {
		return client.Props{}, nil, err
	}
	m.router.change(func() { m.router.lastUsed[name] = time.Now() })
	release, err = m.router.use(ctx, name)
	return p, release, err
}

// makeRoom waits until the router can unload at no loss whatever it must unload for m.
func (m *model) makeRoom(ctx context.Context) error {
	running, err := m.listModels(ctx, "loaded", "loading", "sleeping")
	if err != nil || len(running) == 0 || slices.Contains(running, m.server.Model) {
		return err
	}
	var full bool
	m.router.change(func() { full = m.router.maxLoaded > 0 && len(running) >= m.router.maxLoaded })
	byMemory := m.unloadsByMemory(ctx)
	if !full && !byMemory {
		return nil
	}
	m.router.crowded.Store(true)
	for _, other := range m.runs() {
		other.changes.notify()
	}
	// Nothing tells which models such a router will unload, if any. A running turn has a save queued behind it instead.
	if byMemory {
		if err := m.eachRun(func(other *run) error { return other.awaitIdleSaves(ctx) }); err != nil || !full {
			return err
		}
	}
	return m.router.when(ctx, func() bool {
		// The router takes the idle model that was asked for least recently. It does not know of unsaved turns.
		slices.SortFunc(running, func(a, b string) int { return m.router.lastUsed[a].Compare(m.router.lastUsed[b]) })
		oldest := slices.IndexFunc(running, func(name string) bool { return m.router.users[name] <= m.router.saves[name] })
		if oldest < 0 || m.router.users[running[oldest]] > 0 {
			return false
		}
		m.router.leaving = running[oldest]
		return true
	})
}

// unloadsByMemory is also true if the router's settings cannot be read.
func (a *adapter) unloadsByMemory(ctx context.Context) bool {
	info, _ := process.Listener(ctx, a.env.Client.Base())
	s := settings.Read(info)
	margin, given := s.Option("LLAMA_ARG_MODELS_MEMORY_MARGIN", "--models-memory-margin")
	return !isServer(info, s) || given && margin != "0"
}

// prewarmLoaded prewarms, in the background, each model that the router has loaded for someone else or at its start.
func (a *adapter) prewarmLoaded(ctx context.Context) error {
	names, err := a.listModels(ctx, "loaded")
	for _, name := range names {
		m := a.model(name)
		if !a.prewarms.Load() || !m.prewarming.CompareAndSwap(false, true) {
			continue
		}
		a.workers.Go(func() {
			defer m.prewarming.Store(false)
			if err := m.prewarmIfNew(a.life); err != nil && a.life.Err() == nil && !client.Refused(err) {
				a.env.Log.Warn("prewarming stopped early", "model", name, "cause", err)
			}
		})
	}
	return err
}

func (m *model) prewarmIfNew(ctx context.Context) error {
	release, err := m.router.use(ctx, m.server.Model)
	if err != nil {
		return err
	}
	defer release()
	// Asking the child would count as a use, and keep the router from seeing which model is the least used.
	child := m.router.entry(m.server.Model).Get("status.args").Raw
	if child == m.prewarmedChild {
		return nil
	}
	m.prewarmedChild = child
	p, err := m.server.Props(ctx)
	if err != nil {
		return err
	}
	r, err := m.current(ctx, &p)
	if err != nil {
		return err
	}
	return r.prewarm(ctx)
}
