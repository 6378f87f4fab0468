package llamacpp

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"rekindle/backend"
	"rekindle/backend/process"
	"rekindle/cache"
)

// run is one model in one start of the engine.
type run struct {
	// Fixed once attached.
	env            backend.Env
	server         server
	props          props
	adapters       string
	process        process.Info
	local, fresh   bool
	attached       time.Time
	identity       backend.Identity
	slotDir        string
	storing        bool
	problem        error // why slots cannot be saved
	passingProblem bool
	life           context.Context
	end            context.CancelFunc
	workers        *sync.WaitGroup

	slotFreed, saveWanted chan struct{}
	asked                 atomic.Bool // a request has come
	waiting               sync.Map    // the turns that are not admitted yet
	ramMisled             atomic.Bool
	prefillPace           pace
	restorePace           pace

	gate      chan struct{} // guards the fields below
	profile   profile
	slots     []slot
	launching *turn   // admitted, and not yet seen in a slot
	lost      []*turn // whose slot was taken before it was copied out
	ram       ramCache

	spooled sync.Mutex
	spool   []*handover // copied out, and waiting for their commit
}

// scope is who may share KV.
type scope struct{ Tenant, Salt, LoRA string }

type slot struct {
	slotState
	turn *turn    // running here, or finished and not yet saved
	held *holding // nil if empty or unknown
	used time.Time
}

// holding is a prompt in the engine's memory.
type holding struct {
	scope    scope
	cuts     []cache.Cut
	tokens   []int32
	restored bool // from the store, and not yet used
}

func (r *run) namespace(s scope) cache.Namespace {
	return cache.Namespace{Fingerprint: r.identity.Fingerprint, Tenant: s.Tenant, Salt: s.Salt, Label: r.props.alias}
}

func (r *run) snapshots() bool { return r.profile.Saves && r.profile.Layout == nil }

func (r *run) enter(ctx context.Context) error {
	if err := acquire(ctx, r.gate); err != nil {
		return err
	}
	if r.life.Err() != nil {
		r.leave()
		return errRunEnded
	}
	return nil
}

func (r *run) leave() { <-r.gate }

// longer backs a poll of /slots off. The engine looks for clients that have left only after a
// whole second in which it has answered nobody, so steady polling would keep cancelled work running.
func longer(pause time.Duration) time.Duration { return min(3*pause, 1200*time.Millisecond) }

// observe brings the slots up to date. It returns once the last request admitted has a slot, or has ended without.
func (r *run) observe(ctx context.Context) error {
	for pause := time.Millisecond; ; pause = longer(pause) {
		t := r.launching
		over := t == nil || isClosed(t.finished)
		changed, err := r.refresh(ctx)
		if err != nil {
			return err
		}
		if t != nil && t.pinned && !slices.Contains(changed, t.slot) {
			t = nil // the new tasks, if any, are other clients'
		}
		if err := r.attribute(ctx, changed, t); err != nil || r.launching == nil {
			return err
		}
		if over {
			r.launching.settle()
			r.launching = nil
			return nil
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-r.launching.finished:
		case <-time.After(pause):
		}
	}
}

// refresh reads /slots and lists those with a new task, the oldest task first.
func (r *run) refresh(ctx context.Context) (changed []int, err error) {
	states, err := r.server.slots(ctx)
	if err != nil {
		return nil, r.endIfUnloaded(err)
	}
	ended := len(states) != len(r.slots)
	for i := 0; i < len(states) && !ended; i++ {
		ended = states[i].task == noTask && r.slots[i].task != noTask
	}
	if ended {
		r.end()
		return nil, errRunEnded
	}
	for i, state := range states {
		if state.task != r.slots[i].task {
			changed = append(changed, i)
		}
		r.slots[i].slotState = state
	}
	for i := range r.slots {
		// Emptied with no new task, so not moved to the RAM cache: someone else has erased it.
		if s := &r.slots[i]; len(changed) == 0 && s.empty && !s.busy {
			s.held = nil
		}
	}
	slices.SortFunc(changed, func(a, b int) int { return r.slots[a].task - r.slots[b].task })
	return changed, nil
}

// attribute gives one of the new tasks to t, if there is a t, and accounts for what they all displaced.
func (r *run) attribute(ctx context.Context, changed []int, t *turn) error {
	if len(changed) == 0 {
		return nil
	}
	if t != nil && !slices.Contains(changed, t.slot) {
		t.slot = changed[0]
	}
	for _, i := range changed {
		s := &r.slots[i]
		switch old := s.turn; {
		case old == nil:
		case t != nil && i == t.slot && old == t.continues:
			t.inherit(old)
		default:
			r.lost = append(r.lost, old)
		}
		if t != nil && i == t.slot && !t.pinned && s.held != nil && t.tokens != nil && !mostlyKept(s.held, t.tokens) {
			r.ram.stash(s.held)
		}
		s.turn, s.held, s.used = nil, nil, time.Now()
	}
	r.clearIdle(changed)
	if t != nil {
		r.slots[t.slot].turn, r.slots[t.slot].held = t, &holding{scope: t.scope, cuts: t.cuts, tokens: t.tokens}
		r.launching, t.continues = nil, nil
	}
	if t == nil || len(changed) > 1 {
		return r.verify(ctx) // an unexpected task may be the first sign of a restart
	}
	return nil
}

// clearIdle mirrors what the engine does to its idle slots when a task starts.
// A slot with a turn may have been busy then; copying it out will tell.
func (r *run) clearIdle(except []int) {
	for i := range r.slots {
		if s := &r.slots[i]; r.profile.ClearsIdle && s.turn == nil && s.held != nil && !slices.Contains(except, i) {
			r.ram.stash(s.held)
			s.held = nil
		}
	}
}

// ownTask accounts for a task that rekindle itself has just run to its end on a slot.
func (r *run) ownTask(ctx context.Context, at int) error {
	changed, err := r.refresh(ctx)
	if err != nil {
		return err
	}
	r.clearIdle([]int{at})
	return r.attribute(ctx, slices.DeleteFunc(changed, func(i int) bool { return i == at }), nil)
}

func (r *run) idleSlots() (idle []int) {
	for i, s := range r.slots {
		if !s.busy {
			idle = append(idle, i)
		}
	}
	return idle
}

// spareSlot picks the idle slot that is least missed: an empty one, or else the least recently used.
func (r *run) spareSlot() int {
	return slices.MinFunc(r.idleSlots(), func(a, b int) int {
		x, y := r.slots[a], r.slots[b]
		switch {
		case x.held == nil && y.held != nil:
			return -1
		case x.held != nil && y.held == nil:
			return 1
		}
		return x.used.Compare(y.used)
	})
}

// erase returns how many tokens the slot held.
func (r *run) erase(ctx context.Context, at int) (int, error) {
	r.slots[at].held = nil
	reply, err := r.server.slotAction(ctx, at, "erase", "")
	return int(reply.Get("n_erased").Int()), err
}

// forget erases the idle slots. The engine's RAM cache cannot be emptied, so it is no longer counted on.
func (r *run) forget(ctx context.Context) error {
	return r.withSavedSlots(ctx, func() error {
		r.ram.entries = nil
		for _, i := range r.idleSlots() {
			if _, err := r.erase(ctx, i); err != nil {
				return err
			}
		}
		return nil
	})
}

// withSavedSlots runs do inside the gate, once every finished slot is safe to destroy.
func (r *run) withSavedSlots(ctx context.Context, do func() error) error {
	if err := r.enter(ctx); err != nil {
		return err
	}
	defer r.leave()
	if err := r.observe(ctx); err != nil {
		return err
	}
	if err := r.copyOutFinished(ctx, nil); err != nil {
		return err
	}
	return do()
}
