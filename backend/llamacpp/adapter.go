// Package llamacpp adapts the stock llama-server, through the slot files that --slot-save-path turns on.
//
// Package placement decides; this one carries the plans out. One request goes through these files, in order:
//
//	adapter.go  finds the run of its model.
//	request.go  reads its fields and its tokens; guess.go spares a known conversation the tokenizer.
//	admit.go    waits for its place in the queue, and does what placement asks, until that says to launch.
//	restore.go  fills a slot.
//	turn.go     launches it, or first the steps of its prefill (steps.go), and hears how it ends.
//	steer.go    is the only way out to the engine.
//	save.go     decides when its slot is copied, and copy.go copies it.
//
// Beside them, slots.go keeps the table of what each slot holds, and unsaved.go the copies that are owed.
//
// Invariants:
//
//   - The gate covers decisions and calls to the engine, never a read from the store.
//   - A task gets cache_prompt: false unless its plan allows reuse.
//   - A turn that was to be stored ends up in the store or in the count of dropped saves.
//   - The engine accepts any file of the right shape, so its identity is checked again after every save and restore.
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
	"golang.org/x/sync/semaphore"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/client"
)

// Engine is llama.cpp's entry for the wiring.
var Engine = backend.Engine{
	Kind:          "llamacpp",
	CountsUnasked: true,
	TakesSlot:     takesSlot,
	Launch:        launch,
	Relocate:      relocate,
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
	models map[string]*model // by the names that a router lists; otherwise only ""
}

func (a *adapter) Begin(ctx context.Context, outgoing backend.Request) (backend.Admission, error) {
	if outgoing.Tenant != "" || outgoing.Salt != "" {
		a.scoped.Store(true)
	}
	m, err := a.modelFor(ctx, outgoing.Model)
	if m == nil {
		if err != nil && !client.Refused(err) {
			return backend.Admission{}, err
		}
		// The router does not know this model, and its own error says so best.
		return sendUnplanned(outgoing, !a.scoped.Load(), backend.Identity{}, func() {})
	}
	for attempt := 0; ; attempt++ {
		admitted, err := m.begin(ctx, outgoing)
		switch {
		case errors.Is(err, errRunEnded) && attempt < 3:
		case client.Refused(err) || errors.Is(err, errRunEnded):
			a.env.Store.Failed("ask the engine about its slots", err)
			return m.sendAfterRefusal(outgoing)
		default:
			return admitted, err
		}
	}
}

// modelFor is nil for a name that the router does not list.
func (a *adapter) modelFor(ctx context.Context, name string) (*model, error) {
	if !a.isRouter.Load() {
		return a.model(""), nil
	}
	if !a.router.entry(name).Exists() {
		if _, err := a.listModels(ctx); err != nil || !a.router.entry(name).Exists() {
			return nil, err
		}
	}
	return a.model(a.router.entry(name).Get("id").Str), nil
}

func (a *adapter) model(id string) *model {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.models[id] == nil {
		a.models[id] = &model{adapter: a, attaching: semaphore.NewWeighted(1), server: client.Server{HTTP: a.env.Client, Model: id}}
	}
	return a.models[id]
}

// runs lists the runs that are attached now.
func (a *adapter) runs() (runs []*run) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(a.models)) {
		if r := a.models[id].run.Load(); r != nil && r.life.Err() == nil {
			runs = append(runs, r)
		}
	}
	return runs
}

func (a *adapter) eachRun(do func(*run) error) (err error) {
	for _, r := range a.runs() {
		err = errors.Join(err, do(r))
	}
	return err
}

func (a *adapter) Identify(ctx context.Context) (backend.Identity, error) {
	identity, err := a.identify(ctx)
	if why := a.env.Client.WhyKeyRefused(err); why != "" {
		a.problem.Store(new(errors.New(why)))
	}
	if client.Refused(err) {
		return backend.Identity{}, nil // it may still serve; Check says what is wrong
	}
	return identity, err
}

func (a *adapter) identify(ctx context.Context) (backend.Identity, error) {
	quick, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	p, err := client.Server{HTTP: a.env.Client}.Props(quick)
	if err != nil {
		return backend.Identity{}, err
	}
	a.isRouter.Store(p.Router)
	if p.Router {
		a.router.change(func() { a.router.maxLoaded = p.MaxLoaded })
		return backend.Identity{}, a.prewarmLoaded(quick) // asking about a model would load it
	}
	r, err := a.model("").current(ctx, &p)
	if err != nil {
		return backend.Identity{}, err
	}
	return r.identity, nil
}

func (a *adapter) WhyNotSaving() string {
	if problem := a.problem.Load(); problem != nil && *problem != nil {
		return (*problem).Error()
	}
	return ""
}

func (a *adapter) Prewarm(ctx context.Context) error {
	if a.prewarms.Store(true); a.isRouter.Load() {
		return a.prewarmLoaded(ctx)
	}
	return a.eachRun(func(r *run) error { return r.prewarm(ctx) })
}

func (a *adapter) AwaitSaves(ctx context.Context) error {
	return a.eachRun(func(r *run) error { return r.awaitSaves(ctx) })
}

func (a *adapter) Forget(ctx context.Context) error {
	return a.eachRun(func(r *run) error { return r.forget(ctx) })
}

func (a *adapter) Close() {
	a.stop()
	a.workers.Wait()
}
