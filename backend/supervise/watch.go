// Package supervise keeps engines going: it starts and stops their commands, checks their health,
// and gives each the adapter of its kind.
//
// Invariant: it stops only a process that this or an earlier rekindle started.
package supervise

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
)

const (
	pollUp            = time.Second
	pollStarting      = 2 * time.Millisecond
	pollDown          = 100 * time.Millisecond
	defaultStallAfter = 20 * time.Second
	modelsEvery       = 30 * time.Second
)

// Backend is one engine under watch: started if it has a command, checked for
// health, given the adapter of its kind, and prewarmed after each start.
// An on-demand one is started and watched only during Run.
type Backend struct {
	env        backend.Env
	name       string
	engines    []backend.Engine
	prewarm    bool
	stallAfter time.Duration

	life      context.Context
	stop      context.CancelFunc
	workers   sync.WaitGroup
	wake      chan struct{}
	heard     atomic.Bool  // since the latest ping was sent
	busy      atomic.Int64 // requests that the engine has, prewarming too
	maybeBusy atomic.Bool  // it has had one since it last answered while idle
	noAdopt   bool
	extras    extras
	// closeAdapter belongs to the watch while that runs, and to whoever has waited for its end.
	closeAdapter func()

	mu        sync.Mutex
	status    Status
	adapter   backend.Adapter
	changed   chan struct{} // closed and replaced after each check
	checks    int           // begun
	checked   int           // ended
	stalled   context.Context
	stall     context.CancelFunc
	warmedFor *backend.Identity
	warming   int
}

// Status is the result of the latest check.
type Status struct {
	Engine   backend.Engine // zero until the kind is known
	Identity backend.Identity
	Up       bool
	Ready    bool  // up, and prewarmed
	Err      error // why it is not up
	// Starting means that its command is expected to bring it up.
	Starting bool
	// Stopped means that it is on demand, and has no process now.
	Stopped bool
	// Attaching means that it answers, and its adapter is getting to know it.
	Attaching bool
	// Recalled means that Models is from before this watch began, so the engine may come up with others.
	Recalled bool
	Models   []gjson.Result // the entries of its /v1/models; while it is down, the last that it gave
}

// Options say how a backend is watched.
type Options struct {
	// Engines are tried in order for kind "auto". The last must accept any server.
	Engines []backend.Engine
	Prewarm bool
	// StallAfter is how long a health check may go unanswered; 0 is 20 s.
	StallAfter time.Duration
	// NoAdopt uses an engine that is already running without adopting it, so Close leaves it alone.
	NoAdopt bool
	// After, if set, delays the start until it is closed: the URL's previous owner is still stopping.
	// It and NoAdopt do not apply to an on-demand backend.
	After <-chan struct{}
}

// Watch starts watching a backend. env needs no Client.
func Watch(env backend.Env, opts Options) *Backend {
	env.Client = backend.NewClient(env.Config.URL, env.Config.APIKey)
	env.Started = len(env.Config.Command) > 0
	env.Log = env.Log.With("backend", env.Config.Name())
	b := &Backend{
		env: env, name: env.Config.Name(), engines: opts.Engines, prewarm: opts.Prewarm, noAdopt: opts.NoAdopt, stallAfter: cmp.Or(opts.StallAfter, defaultStallAfter),
		wake: make(chan struct{}, 1), changed: make(chan struct{}), closeAdapter: func() {},
		status: Status{Err: errors.New("not checked yet"), Starting: len(env.Config.Command) > 0 || opts.After != nil || env.Config.Guest != ""},
	}
	b.recallModels()
	b.life, b.stop = context.WithCancel(context.Background())
	b.stalled, b.stall = context.WithCancel(context.Background())
	configured := slices.IndexFunc(b.engines, func(e backend.Engine) bool { return e.Kind == env.Config.Kind })
	if env.Config.OnDemand {
		b.prewarm = false // a request is waiting at every start, and it knows best what to load
		b.status.Starting, b.status.Stopped, b.status.Err = false, true, errNotStarted
		if configured >= 0 {
			b.status.Engine = b.engines[configured]
		}
		return b
	}
	b.workers.Go(func() {
		if opts.After != nil {
			<-opts.After
			b.update(func(s *Status) { s.Starting = len(env.Config.Command) > 0 })
		}
		if configured >= 0 {
			b.use(b.engines[configured])
		}
		if len(env.Config.Command) > 0 {
			b.workers.Go(b.supervise)
		}
		b.watch(b.life)
	})
	return b
}

// Name is that of its Config.
func (b *Backend) Name() string { return b.name }

// Config is what the backend was made from.
func (b *Backend) Config() backend.Config { return b.env.Config }

// Client talks to the engine.
func (b *Backend) Client() *backend.Client { return b.env.Client }

// Status returns the latest status, and a channel that closes when there is a newer one.
func (b *Backend) Status() (Status, <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.status, b.changed
}

// Adapter is nil until the backend's kind is known.
func (b *Backend) Adapter() backend.Adapter {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.adapter
}

// Stalled ends if the engine stops answering without closing its connections.
func (b *Backend) Stalled() context.Context {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.stalled
}

// Heard says that some of a reply has just come from the engine.
func (b *Backend) Heard() { b.heard.Store(true) }

// Busy says that the engine has a request until done is called, so that its silence may be a long prefill.
func (b *Backend) Busy() (done func()) {
	b.busy.Add(1)
	b.maybeBusy.Store(true)
	return func() { b.busy.Add(-1) }
}

// MarkDown keeps requests away until the next check, which it asks for.
func (b *Backend) MarkDown(cause error) {
	b.update(func(s *Status) { s.Up, s.Ready, s.Err = false, false, cause })
	b.askForCheck()
}

// Probe returns the status after a check that began after this call, or the latest one when ctx ends.
func (b *Backend) Probe(ctx context.Context) Status {
	b.mu.Lock()
	wanted := b.checks + 1
	b.mu.Unlock()
	b.askForCheck()
	for {
		b.mu.Lock()
		status, changed, done := b.status, b.changed, b.checked >= wanted || b.status.Stopped
		b.mu.Unlock()
		if done {
			return status
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return status
		case <-b.life.Done():
			return status
		}
	}
}

// Close stops the watch, the adapter, and the engine if it has a command.
func (b *Backend) Close() {
	b.stop()
	b.workers.Wait()
	b.closeAdapter()
	b.stall()
	b.env.Client.Close()
}

func (b *Backend) askForCheck() {
	select {
	case b.wake <- struct{}{}:
	default:
	}
}

func (b *Backend) update(edit func(*Status)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	edit(&b.status)
	close(b.changed)
	b.changed = make(chan struct{})
}

func (b *Backend) use(e backend.Engine) {
	fresh, closeOld := e.New(b.env), b.closeAdapter
	b.update(func(s *Status) { s.Engine, b.adapter = e, fresh })
	b.closeAdapter = sync.OnceFunc(fresh.Close)
	closeOld()
}

func (b *Backend) watch(ctx context.Context) {
	var listed time.Time
	began := time.Now()
	for wasUp, first, asked := false, true, false; ; first = false {
		b.mu.Lock()
		b.checks++
		before := b.status
		b.mu.Unlock()
		identity, err := b.check(ctx, before)
		if ctx.Err() != nil {
			return
		}
		models := before.Models
		if err == nil && !before.Engine.LogsRequests && (asked || !before.Up || identity != before.Identity || time.Since(listed) > modelsEvery) {
			// One failed call must not make it a backend that serves any model.
			if fresh := b.listModels(ctx); len(fresh) > 0 || identity != before.Identity {
				models = fresh
			}
			listed = time.Now()
			b.rememberModels(models, identity)
		}
		b.update(func(s *Status) {
			b.checked = b.checks
			s.Up, s.Ready, s.Attaching, s.Models = err == nil, false, false, models
			// A command that keeps failing has left the better explanation.
			if s.Up || s.Starting || len(b.env.Config.Command) == 0 {
				s.Err = err
			}
			if s.Up {
				s.Identity, s.Recalled = identity, false
				s.Ready = b.ensureWarm(identity)
			}
		})
		now, _ := b.Status()
		if now.Up && !wasUp {
			b.env.Log.Info("the engine is up", "kind", now.Engine.Kind)
		} else if !now.Up && (wasUp || first && !now.Starting) {
			b.env.Log.Warn("the engine is down", "cause", err)
		}
		pause := pollDown
		wasUp = now.Up
		if wasUp {
			pause = pollUp
		} else if b.env.Config.OnDemand || b.env.Config.Guest != "" { // a request is waiting, and should lose little beside the start itself
			pause = min(max(time.Since(began)/100, pollStarting), pollDown)
		}
		select {
		case <-ctx.Done():
			return
		case <-b.wake:
			asked = true
		case <-time.After(pause):
			asked = false
		}
	}
}

func (b *Backend) check(ctx context.Context, before Status) (backend.Identity, error) {
	if b.extras.failed.Load() {
		return backend.Identity{}, errCannotSave
	}
	if err := b.ping(ctx); err != nil {
		if a := b.Adapter(); a != nil && !errors.Is(err, errStalled) {
			_, _ = a.Identify(ctx) // it learns of a restart from seeing the engine gone
		}
		return backend.Identity{}, err
	}
	if !before.Up {
		b.update(func(s *Status) { s.Attaching = true })
	}
	// After an outage, another kind of server may have the address.
	if kind := b.env.Config.Kind; (kind == "" || kind == "auto") && !before.Up {
		detecting, cancel := context.WithTimeout(ctx, b.stallAfter)
		defer cancel()
		at := slices.IndexFunc(b.engines, func(e backend.Engine) bool { return e.Detect(detecting, b.env) })
		if err := b.ping(ctx); err != nil { // or a server that went away would pass for the last kind
			return backend.Identity{}, err
		}
		if b.engines[at].Kind != before.Engine.Kind {
			b.use(b.engines[at])
		}
	}
	identity, err := b.Adapter().Identify(ctx)
	if err == nil {
		err = b.judgeExtras()
	}
	return identity, err
}

var errStalled = errors.New("no answer")

// ping takes any answer but 503 as a sign of life: not every server has /health.
func (b *Backend) ping(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, b.stallAfter)
	defer cancel()
	if status, _ := b.Status(); status.Engine.LogsRequests {
		return b.env.Client.Connects(ctx)
	}
	b.heard.Store(false)
	_, err := b.env.Client.Get(ctx, "/health")
	if status, ok := errors.AsType[*backend.StatusError](err); err == nil || ok && status.Status != http.StatusServiceUnavailable {
		b.maybeBusy.Store(b.busy.Load() > 0)
		return nil
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		if b.heard.Load() {
			return nil // a server with one thread answers nothing else while it streams
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		b.stall()
		b.stalled, b.stall = context.WithCancel(context.Background())
		return fmt.Errorf("%w for %s", errStalled, b.stallAfter)
	}
	return err
}

// ensureWarm starts prewarming a run that has not been, and reports whether that is over. The caller holds mu.
func (b *Backend) ensureWarm(identity backend.Identity) bool {
	if !b.prewarm || !b.env.Persist {
		return true
	}
	if b.warmedFor != nil && *b.warmedFor == identity {
		return b.warming == 0
	}
	b.warmedFor = &identity
	b.warming++
	adapter := b.adapter
	b.workers.Go(func() {
		defer b.Busy()()
		if err := adapter.Prewarm(b.life); err != nil && b.life.Err() == nil {
			b.env.Log.Warn("prewarming stopped early", "cause", err)
		}
		b.update(func(s *Status) {
			b.warming--
			s.Ready = s.Up && b.warming == 0
		})
	})
	return false
}
