package llamacpp

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"rekindle/backend"
	"rekindle/backend/internal/cost"
	"rekindle/backend/llamacpp/internal/settings"
	"rekindle/backend/process"
	"rekindle/internal/ctxlock"
)

// run is one model in one start of the engine.
type run struct {
	// Fixed once attached.
	env                     backend.Env
	server                  server
	props                   props
	adapters                string
	process                 process.Info
	flags                   process.Info // the process's, or a router's child's
	settings                settings.Settings
	projector               string
	saveForms, restoreForms []form
	local, fresh            bool
	attached                time.Time
	identity                backend.Identity
	fingerprints            []string // under which the store may have its KV
	slotDir                 string
	storing                 bool
	problem                 error // why slots cannot be saved
	passingProblem          bool
	life                    context.Context
	end                     context.CancelFunc
	workers                 *sync.WaitGroup

	slotFreed, saveWanted chan struct{}
	asked                 atomic.Bool // a request has come
	waiting               sync.Map    // the requests that are not admitted yet
	ramMisled             atomic.Bool
	stepWasted            atomic.Int64 // when, in Unix nanoseconds
	rates                 cost.Rates

	// Lock order: line, then gate.
	line       ctxlock.Mutex // held by the request that is next to get a slot
	gate       ctxlock.Mutex // guards the fields below
	profile    profile
	slots      []slot
	launching  *request   // admitted, and not yet seen in a slot
	lost       []*request // whose slot was taken before it was copied out
	ram        ramCache
	transfers  transfers
	tails      map[string]int // by the template's options
	expansions map[string]expansion

	spooled sync.Mutex
	spool   []*handover // copied out, and waiting for their commit
}

// scope is who may share KV.
type scope struct {
	Tenant, Salt string
	Variant      string // what the request chose that shapes its KV
}

type slot struct {
	slotState
	request *request // running here, or finished and not yet saved
	held    *holding // nil if empty or unknown
	used    time.Time

	reserved     chan struct{} // no other request gets the slot until this closes
	betweenSteps bool          // it is reserved for the rest of a prefill
}

func (s slot) isReserved() bool { return s.reserved != nil && !isClosed(s.reserved) }

// stateful reports whether a prompt can be resumed only at some positions.
func (r *run) stateful() bool { return r.profile.Saves && (r.profile.Stateful || !r.profile.Known) }

func (r *run) enter(ctx context.Context) error {
	if err := r.gate.Lock(ctx); err != nil {
		return err
	}
	if r.life.Err() != nil {
		r.leave()
		return errRunEnded
	}
	return nil
}

func (r *run) leave() { r.gate.Unlock() }

// longer backs a poll of /slots off. The engine looks for clients that have left only after a
// whole second in which it has answered nobody, so steady polling would keep cancelled work running.
func longer(pause time.Duration) time.Duration { return min(3*pause, 1200*time.Millisecond) }

// observe brings the slots up to date. It returns once the last request admitted has a slot, or has ended without.
func (r *run) observe(ctx context.Context) error {
	for pause := time.Millisecond; ; pause = longer(pause) {
		req := r.launching
		over := req == nil || isClosed(req.finished)
		changed, err := r.refresh(ctx)
		if err != nil {
			return err
		}
		if req != nil && req.pinned && !slices.Contains(changed, req.slot) {
			req = nil // the new tasks, if any, are other clients'
		}
		if err := r.attribute(ctx, changed, req); err != nil || r.launching == nil {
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
		// An idle slot is emptied by a task on another, which moves it to the RAM cache, or else someone has erased it.
		if s := &r.slots[i]; s.empty && !s.busy && (s.request != nil || len(changed) == 0) && !slices.Contains(changed, i) {
			if s.request != nil && r.profile.ClearsIdle {
				r.stash(s.held)
			}
			s.held = nil
		}
	}
	slices.SortFunc(changed, func(a, b int) int { return r.slots[a].task - r.slots[b].task })
	return changed, nil
}

// attribute gives one of the new tasks to req, if there is a req, and accounts for what they all displaced.
func (r *run) attribute(ctx context.Context, changed []int, req *request) error {
	if len(changed) == 0 {
		return nil
	}
	if req != nil && !slices.Contains(changed, req.slot) {
		req.slot = changed[0]
	}
	for _, i := range changed {
		s := &r.slots[i]
		switch old := s.request; {
		case old == nil:
		case req != nil && i == req.slot && old == req.continues:
			req.inherit(old)
		default:
			r.lost = append(r.lost, old)
		}
		if req != nil && i == req.slot && req.tokens != nil && r.turnsToRAM(i, req, req.pinned) {
			r.ram.remove(req.from)
			r.stash(s.held)
		}
		s.request, s.held, s.used = nil, nil, time.Now()
	}
	r.clearIdle(changed)
	if req != nil {
		s := &r.slots[req.slot]
		s.request, s.held = req, r.expectedHolding(req)
		if req.stepOf != nil && req.stepOf.step == req {
			s.reserved, s.betweenSteps = req.stepOf.decided, true
		}
		r.launching, req.continues = nil, nil
	}
	if req == nil || len(changed) > 1 {
		r.distrustAdapters()
		return r.verify(ctx) // an unexpected task may be the first sign of a restart
	}
	return nil
}

// clearIdle mirrors what the engine does to its idle slots when a task starts.
// A slot with a request may have been busy then; copying it out will tell.
func (r *run) clearIdle(except []int) {
	for i := range r.slots {
		if s := &r.slots[i]; r.profile.ClearsIdle && s.request == nil && s.held != nil && !slices.Contains(except, i) {
			r.stash(s.held)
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

func (r *run) allSlots() (all []int) {
	for i := range r.slots {
		all = append(all, i)
	}
	return all
}

func (r *run) idleSlots() []int {
	return slices.DeleteFunc(r.allSlots(), func(i int) bool { return r.slots[i].busy || r.slots[i].isReserved() })
}

// spareSlot picks the idle slot that is least missed: an empty one, or else the least recently used.
func (r *run) spareSlot() int {
	slots := r.idleSlots()
	if len(slots) == 0 { // another client of the engine has just taken the last
		slots = r.allSlots()
	}
	return slices.MinFunc(slots, func(a, b int) int {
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
