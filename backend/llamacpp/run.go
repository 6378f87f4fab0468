package llamacpp

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"rekindle/backend"
	"rekindle/backend/internal/cost"
	"rekindle/backend/internal/pending"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/handover"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/profile"
	"rekindle/backend/llamacpp/internal/prompt"
	"rekindle/backend/llamacpp/internal/settings"
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/backend/process"
	"rekindle/cache"
)

// errRunEnded means that the engine restarted, slept or changed its adapters.
var errRunEnded = errors.New("the engine's run has ended")

// run is one model in one start of the engine.
type run struct {
	// Fixed once attached.
	model        *model
	server       client.Server
	store        cache.KV
	props        client.Props
	adapters     string // the engine's list of LoRA adapters
	process      process.Info
	settings     settings.Settings
	local, fresh bool // the engine runs on this machine; it had had no task
	attached     time.Time
	identity     backend.Identity
	probed       profile.Profile // as it was then
	engine       placement.Engine
	storing      bool
	whyNotSaving profile.Problem
	life         context.Context
	end          context.CancelFunc

	// These are safe for concurrent use.
	reader      *prompt.Reader
	folder      *handover.Folder
	queue       queue
	changes     signal // a slot, a turn or the queue has changed
	owed        pending.Saves
	rates       cost.Rates
	tokenTime   atomic.Int64 // of one token of a reply, as a time.Duration
	asked       atomic.Bool  // a request with a prompt has come
	stepWasted  atomic.Int64 // when, in Unix nanoseconds
	otherWindow atomic.Bool  // the whole slots in the store were saved under another sliding window

	gate *semaphore.Weighted // guards the fields below
	slotTable
	profile profile.Profile // with the scopes that have come since
}

func (r *run) lock(ctx context.Context) error {
	if err := r.gate.Acquire(ctx, 1); err != nil {
		return err
	}
	if r.life.Err() != nil {
		r.unlock()
		return errRunEnded
	}
	return nil
}

func (r *run) unlock() { r.gate.Release(1) }

func (r *run) namespace(f slotfile.Form, s placement.Scope) cache.Namespace {
	return profile.Namespace(f, s, r.props.Alias)
}

// verify ends the run unless the engine is still the one that was attached.
func (r *run) verify(ctx context.Context) error {
	now, err := r.server.Props(ctx)
	if err != nil {
		return r.endIfUnloaded(err)
	}
	same := now.Boot == r.props.Boot && (r.props.HasBootID || !r.local || r.process.Running())
	if same && r.adapters != "" {
		adapters, err := r.server.LoRAAdapters(ctx)
		if err != nil {
			return err
		}
		same = adapters == r.adapters
	}
	if !same {
		r.end()
		return errRunEnded
	}
	return nil
}

// endIfUnloaded turns a router's "model is not loaded" into the end of the run.
func (r *run) endIfUnloaded(err error) error {
	if status, ok := errors.AsType[*backend.StatusError](err); ok && r.server.Model != "" && status.Status < 500 {
		r.end()
		return errRunEnded
	}
	return err
}

// missUnlessGone counts a failure as the cache's and returns nil, unless the request or the engine has gone.
func (r *run) missUnlessGone(ctx context.Context, step string, err error) error {
	switch {
	case err == nil || errors.Is(err, errRunEnded):
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	}
	if gone := r.verify(ctx); gone != nil {
		return gone
	}
	if !cache.AlreadyCounted(err) {
		r.store.Failed(step, err)
	}
	return nil
}

// noteScope records whose KV the engine is about to get. The caller holds the gate.
func (r *run) noteScope(scope placement.Scope, offDisk bool) {
	p := &r.profile
	multiScope := p.MultiScope || p.Scope != nil && *p.Scope != scope || r.model.strayScopes.Load()
	if p.Scope != nil && p.MultiScope == multiScope && (p.OffDisk || !offDisk) {
		return
	}
	if p.Scope == nil {
		p.Scope = &scope
	}
	p.MultiScope, p.OffDisk = multiScope, p.OffDisk || offDisk
	p.Keep(r.store, r.model.name())
}

// distrustMemory says that the engine holds KV which no request may reuse. The caller holds the gate.
func (r *run) distrustMemory() {
	if !r.profile.MultiScope {
		r.profile.MultiScope = true
		r.profile.Keep(r.store, r.model.name())
	}
}

// signal wakes all who wait for a change. The zero value is ready.
type signal struct {
	mu      sync.Mutex
	changed chan struct{}
}

// next returns a channel that the next notify closes. Take it before looking at what may change.
func (s *signal) next() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.changed == nil {
		s.changed = make(chan struct{})
	}
	return s.changed
}

func (s *signal) notify() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}

// await returns when the channel closes or the pause is over. A pause of 0 never ends.
func (r *run) await(ctx context.Context, changed <-chan struct{}, pause time.Duration) error {
	var over <-chan time.Time
	if pause > 0 {
		over = time.After(pause)
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-r.life.Done():
		return errRunEnded
	case <-changed:
	case <-over:
	}
	return nil
}

// slowestPoll is where polls of /slots back off to. The engine looks for clients that have left only
// after a whole second in which it has answered nobody, so steady polling would keep cancelled work running.
const slowestPoll = 1200 * time.Millisecond

// pollAfter is the pause before the next look at something that has been awaited for so long.
func pollAfter(waited time.Duration) time.Duration {
	return min(max(2*waited, time.Millisecond), slowestPoll)
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
