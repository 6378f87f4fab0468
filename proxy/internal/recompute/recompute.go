// Package recompute has idle engines compute again what the store has only as KV that no longer fits.
// The store says what that is, and in which order; each adapter computes it; this package decides when.
//
// Invariants:
//
//   - It starts no engine, and keeps none from stopping.
//   - It waits for a pause in the requests, and a request ends its turn.
//   - Work that is still to be done counts as a pending save, unless the engine has been too busy for it for minutes.
package recompute

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"rekindle/backend"
	"rekindle/cache"
)

const lookEvery = 500 * time.Millisecond

// Engine is one model of a backend that is ready.
type Engine struct {
	Backend string
	// Awaited means that it may have been started for a request which is yet to arrive.
	Awaited bool
	backend.Recomputer
}

// Backends is what the planner needs of the pool.
type Backends interface {
	// Engines must not wait for any of them.
	Engines() []Engine
	// WhileIdle runs work with a context that ends when a request comes. It starts no engine, and gives pool.ErrBusy for one that has a request.
	WhileIdle(ctx context.Context, name string, work func(context.Context) error) error
	// HasOtherWork reports whether a next turn, which is more urgent, is being computed there.
	HasOtherWork(name string) bool
}

// Planner is safe for concurrent use.
type Planner struct {
	store    *cache.Store
	backends Backends
	log      *slog.Logger
	life     context.Context
	stop     context.CancelFunc
	workers  sync.WaitGroup

	mu       sync.Mutex
	paused   int
	jobs     map[string]*job      // by the model's fingerprint, so that replicas do not repeat each other's work
	looked   map[string]int64     // the same: the store's OutdatedVersion when it last had nothing left to do
	lastBusy map[string]time.Time // by backend
	failures map[promptKey]int
	unused   []*result
	byTenant map[string]Figures
}

// New returns a planner that must be closed. Without backends, it does nothing.
func New(store *cache.Store, backends Backends, log *slog.Logger) *Planner {
	p := &Planner{
		store: store, backends: backends, log: log, failures: map[promptKey]int{},
		jobs: map[string]*job{}, looked: map[string]int64{}, lastBusy: map[string]time.Time{}, byTenant: map[string]Figures{},
	}
	p.life, p.stop = context.WithCancel(context.Background())
	if backends != nil {
		p.workers.Go(func() {
			for backend.Sleep(p.life, lookEvery) == nil {
				p.Look()
			}
		})
	}
	return p
}

// Close waits for a batch that is running. The rest is done after the next start.
func (p *Planner) Close() {
	p.mu.Lock()
	p.stop()
	p.mu.Unlock()
	p.workers.Wait()
}

// Look finds any new work. When it returns, that is in the figures and counts as a pending save.
func (p *Planner) Look() {
	if p.backends == nil {
		return
	}
	engines := p.backends.Engines()
	p.mu.Lock()
	maps.DeleteFunc(p.lastBusy, func(name string, at time.Time) bool {
		return time.Since(at) > restedAfter && !slices.ContainsFunc(engines, func(e Engine) bool { return e.Backend == name })
	})
	var listing []*job
	for _, e := range engines {
		if e.Awaited && p.lastBusy[e.Backend].IsZero() {
			p.lastBusy[e.Backend] = time.Now()
		}
		if j := p.jobFor(e); j != nil {
			listing = append(listing, j)
		}
	}
	p.mu.Unlock()
	for _, j := range listing {
		<-j.listed
	}
}

// jobFor returns the running job of an engine's model, or starts one if there may be work. The caller holds mu.
func (p *Planner) jobFor(e Engine) *job {
	version := p.store.OutdatedVersion()
	if last, ok := p.looked[e.Fingerprint]; p.jobs[e.Fingerprint] != nil || ok && last == version || p.paused > 0 || p.life.Err() != nil {
		return p.jobs[e.Fingerprint]
	}
	model, known := p.store.Model(e.Fingerprint)
	earlier := p.store.EarlierModels(model)
	if !known || len(earlier) == 0 {
		p.looked[e.Fingerprint] = version
		return nil
	}
	ctx, cancel := context.WithCancel(p.life)
	j := &job{planner: p, first: e, model: model, earlier: earlier, version: version, cancel: cancel, listed: make(chan struct{}), settle: p.store.ReserveSave()}
	p.jobs[e.Fingerprint] = j
	p.workers.Go(func() {
		defer cancel()
		finished := j.run(ctx)
		p.mu.Lock()
		defer p.mu.Unlock()
		if delete(p.jobs, e.Fingerprint); finished {
			p.looked[e.Fingerprint] = version
		}
		if version != p.store.OutdatedVersion() {
			p.jobFor(e) // before this one stops counting as pending
		}
		j.settle()
	})
	return j
}

// Pause ends all work, and drops the tokens that are held for it, until resume is called.
func (p *Planner) Pause() (resume func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.paused++
	for _, j := range p.jobs {
		j.cancel()
	}
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.paused--
	}
}

// DropResults is for a purge, while the work is paused. The tokens of what has been recomputed are no longer held to see whether requests use it.
func (p *Planner) DropResults() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unused = nil
}

// result is a recomputed prompt that no request has used yet.
type result struct {
	cache.Outdated
	model cache.Model
	from  int // where the work began: what comes before is owed to another prompt
}

// Served takes note of a request that has ended. It calls tokens, which gives the prompt's, only if that could be a recomputed one.
func (p *Planner) Served(backendName, fingerprint, tenant, salt string, cached int, tokens func() []int32) {
	if p.backends == nil {
		return
	}
	p.noteBusy(backendName)
	mayServe := func(r *result) bool {
		return r.Tenant == tenant && r.Salt == salt && cached > r.from && slices.Contains(r.model.StoredUnder(), fingerprint)
	}
	p.mu.Lock()
	worthALook := slices.ContainsFunc(p.unused, mayServe)
	p.mu.Unlock()
	if !worthALook {
		return
	}
	prompt := tokens()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unused = slices.DeleteFunc(p.unused, func(r *result) bool {
		used := min(cache.SharedTokens(r.Tokens, prompt), cached) - r.from
		// A few tokens are only the template's.
		if !mayServe(r) || used < min(cache.DefaultBlockTokens, (len(r.Tokens)-r.from+1)/2) {
			return false
		}
		p.count(tenant, Figures{UsedTokens: int64(used)})
		if r.Pin == "" {
			p.store.NoteRecomputedUsed(r.model)
		}
		return true
	})
}

func (p *Planner) noteBusy(backendName string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lastBusy[backendName] = time.Now()
}

func (p *Planner) idleFor(backendName string) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Since(p.lastBusy[backendName])
}
