package llamacpp

import (
	"context"
	"slices"
	"time"

	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/handover"
	"rekindle/backend/llamacpp/internal/placement"
)

// llama-server tells of each slot only the number of its latest task. So what a slot holds is known
// from the turns that were sent to it, and a task that no turn accounts for makes its content unknown.

// maxLeftBehind bounds the list of prompts that may be in the engine's RAM cache.
const maxLeftBehind = 64

// slotTable is what is known of the engine's memory. The run's gate guards it.
type slotTable struct {
	slots        []slot
	unpinned     []*turn // whose slot the engine picks: until it is seen, or for several slots until it ends
	observed     time.Time
	idleSince    time.Time // every look from then on has shown the same tasks, all ended; zero if the latest did not
	ramCacheUsed bool
	leftBehind   []*placement.Holding
}

type slot struct {
	client.SlotState
	coming *turn // sent here, and not seen yet
	turn   *turn // running here, or ended and not copied yet
	aside  bool  // rekindle has run a task here that is no turn
	used   time.Time
	// forked means that it has served one of several choices, or a task that may have been one. Between slots with a cache each, the
	// engine copies the prompt's KV only with its next batch. If the choices end at their first token, that copy would spoil a restore.
	forked bool
	// staleDecoded is the previous task's count of its reply, which older builds show until the new one's prefill has ended.
	staleDecoded int

	// What it held when it last had no turn.
	holding *placement.Holding
	unknown int            // if there is no holding, how many tokens it may have
	copy    *handover.Copy // of that content
	stored  bool           // the store has that content

	copying *slotCopy
}

// hold sets the content, as kept nowhere else.
func (s *slot) hold(h *placement.Holding) { s.holding, s.unknown, s.copy, s.stored = h, 0, nil, false }

// decoded is how many tokens of its reply the slot's task has.
func (s *slot) decoded() int {
	if s.Tokens < 0 && s.Decoded == s.staleDecoded {
		return 0
	}
	return s.Decoded
}

// lengthIn is how many tokens a slot holds, or else the most that it can.
func (r *run) lengthIn(state client.SlotState) int {
	if state.Tokens < 0 {
		return r.props.Context
	}
	return state.Tokens
}

// observe brings the table up to date from /slots.
func (r *run) observe(ctx context.Context) error {
	asked := time.Now()
	states, err := r.server.Slots(ctx)
	if err != nil {
		return r.endIfUnloaded(err)
	}
	restarted := len(states) != len(r.slots)
	for i := 0; i < len(states) && !restarted; i++ {
		restarted = states[i].Task == client.NoTask && r.slots[i].Task != client.NoTask
	}
	if restarted {
		r.end()
		return errRunEnded
	}
	var started []int
	for at, state := range states {
		s := &r.slots[at]
		if state.Task != s.Task {
			started = append(started, at)
			if s.staleDecoded = s.Decoded; s.Busy { // its final count was never seen
				s.staleDecoded = state.Decoded
			}
		}
		s.SlotState = state
	}
	if len(started) > 0 || slices.ContainsFunc(states, func(s client.SlotState) bool { return s.Busy }) {
		r.idleSince = time.Time{}
	} else if r.idleSince.IsZero() {
		r.idleSince = time.Now()
	}
	slices.SortFunc(started, func(a, b int) int { return states[a].Task - states[b].Task })
	foreign := false
	for _, at := range started {
		foreign = !r.attribute(at) || foreign
	}
	r.observed = asked
	for at := range r.slots {
		if s := &r.slots[at]; s.turn != nil {
			s.turn.notePrefill(s.decoded(), asked)
		}
		r.review(at)
	}
	r.unpinned = slices.DeleteFunc(r.unpinned, func(t *turn) bool { return t.giveUpBy(asked) || t.onlyAwaitsItsClient() })
	if !foreign {
		return nil
	}
	r.ramCacheUsed = r.engine.RAMCache
	if r.adapters != "" { // another client of the engine may have chosen other scales
		r.distrustMemory()
	}
	return r.verify(ctx) // an unexpected task may be the first sign of a restart
}

// attribute gives a slot's new task to the turn that is expected there, and reports whether there is one.
func (r *run) attribute(at int) bool {
	s := &r.slots[at]
	if s.aside {
		return true
	}
	t := s.coming
	if t == nil && len(r.unpinned) > 0 {
		t = r.unpinned[0]
	}
	if t == nil || s.turn == nil || t.unsaved != s.turn.unsaved {
		r.lose(at, t)
	}
	s.used, s.coming, s.turn = time.Now(), nil, nil
	s.forked = s.forked || t == nil || t.req.choices() > 1
	switch {
	case t == nil:
		return r.hasSeveralChoices()
	case t.req.Form == placement.OnePrompt:
		s.turn, r.unpinned = t, slices.DeleteFunc(r.unpinned, func(other *turn) bool { return other == t })
	case t.plan.Flood && t.req.Form != placement.PromptList && r.profile.MultiScope: // it has had the engine to itself
		s.hold(&placement.Holding{Scope: t.req.Scope, Length: r.props.Context})
	}
	t.seen = true
	return true
}

// hasSeveralChoices reports whether a turn accounts for tasks beside its own.
func (r *run) hasSeveralChoices() bool {
	return slices.ContainsFunc(r.slots, func(s slot) bool { return s.turn != nil && s.turn.req.Tasks > 1 })
}

// lose notes that a slot's content has gone, unless next goes on from it.
func (r *run) lose(at int, next *turn) {
	s := &r.slots[at]
	h := s.holding
	if s.turn != nil {
		h = s.turn.expected(s.SlotState)
		s.turn.unsaved.drop()
		s.copying.abandon()
	} else if next != nil && h == next.plan.From && h != nil {
		if !h.ExtendedBy(next.req.forPlacement()) {
			r.leaveBehind(h, r.kept(s))
		}
		return // a repeated prompt leaves it as it is
	}
	r.leaveBehind(h, r.kept(s))
	s.hold(nil)
	s.turn, s.unknown = nil, r.lengthIn(s.SlotState)
}

func (r *run) leaveBehind(h *placement.Holding, kept placement.Kept) {
	if r.engine.RAMCache && h != nil && kept != placement.InMemory && len(h.Tokens) > 0 {
		r.leftBehind = append(r.leftBehind[max(len(r.leftBehind)+1-maxLeftBehind, 0):], h)
	}
}

// review settles what has happened to a slot beside the start of a task.
func (r *run) review(at int) {
	s := &r.slots[at]
	if s.aside = false; s.coming != nil && s.coming.giveUpBy(r.observed) {
		s.coming = nil
	}
	switch t := s.turn; {
	case s.Busy:
	case s.copying != nil:
		s.copying.abandonIfStuck()
	case s.Tokens == 0: // a task on another slot has cleared it, or it was erased
		r.lose(at, nil)
	case t == nil || !t.endedBefore(r.observed):
	case t.repeatedStored():
		s.holding, s.turn = t.afterRepeat(s.SlotState), nil
	case t.unsaved == nil || t.givenUp && s.coming == nil:
		t.unsaved.settle()
		s.hold(t.expected(s.SlotState))
		if s.turn = nil; !t.outcome.Complete || t.unaccounted {
			s.holding, s.unknown = nil, r.lengthIn(s.SlotState)
		}
	}
}

func (r *run) kept(s *slot) placement.Kept {
	switch {
	case s.turn != nil:
	case s.copy != nil && r.folder.Tier.Keeps(s.copy):
		return placement.InMemory
	case s.stored:
		return placement.InStore
	}
	return placement.Nowhere
}

// state is the table as placement sees it.
func (r *run) state() placement.State {
	state := placement.State{
		Engine: r.engine, Slots: make([]placement.Slot, len(r.slots)), MultiScope: r.profile.MultiScope,
		Strays: r.model.strays.Load() > 0, Promised: r.queue.building(), RAMCacheUsed: r.ramCacheUsed, LeftBehind: r.leftBehind,
	}
	for _, t := range r.unpinned {
		state.Flood = state.Flood || t.plan.Flood
		state.Unseen = state.Unseen || !t.seen && (t.req.Form != placement.OnePrompt || r.worthAwaiting(t))
	}
	for at := range r.slots {
		s := &r.slots[at]
		view := placement.Slot{Holding: s.holding, Unknown: s.unknown, Kept: r.kept(s), Used: s.used, Busy: s.Busy, Copying: s.copying != nil}
		t := s.turn
		if s.coming != nil {
			t, view.Busy, view.Kept = s.coming, true, placement.Nowhere
			state.Unseen = state.Unseen || (r.engine.ClearsIdle || t.req.Tasks > 1) && r.worthAwaiting(t)
		}
		if t != nil {
			ended := isClosed(t.ended)
			view.Holding, view.Unsaved, view.Ahead = t.expected(s.SlotState), t.unsaved != nil, t.req.Ahead
			view.OffDisk = t.unsaved != nil && !t.unsaved.store
			view.Busy = view.Busy || t.stop > 0 && !ended
			view.Unsure, view.Due = !ended || !t.outcome.Complete || t.unaccounted, r.due(s, t)
			if view.Unsure && !view.Unsaved && !view.Busy {
				view.Holding, view.Unknown = nil, r.lengthIn(s.SlotState)
			}
			view.Phase = t.phase(s.SlotState)
		}
		state.Slots[at] = view
	}
	return state
}

// worthAwaiting reports whether other requests should wait for the start of t's task. They do not while the engine tokenizes a
// prompt that it is going to refuse, or fetches an image from a slow server. Only where scopes must be kept apart is that awaited too.
func (r *run) worthAwaiting(t *turn) bool {
	const fetch = 250 * time.Millisecond
	fetching := t.req.isRead() && t.req.forPlacement().Partial && r.observed.Sub(t.sent) > fetch
	return !t.req.oversized() && (!fetching || r.profile.MultiScope)
}

// erase empties a slot. Its turn, if it has one, is lost.
func (r *run) erase(ctx context.Context, at int) error {
	ctx, cancel := client.Detached(ctx)
	defer cancel()
	s := &r.slots[at]
	if s.turn != nil {
		s.turn.unsaved.drop()
	}
	s.hold(nil)
	_, err := r.server.Erase(ctx, at)
	if s.turn = nil; err != nil {
		s.unknown = r.props.Context
	}
	return err
}

// runAside accounts for a task of rekindle's own that is no turn, and has ended when do returns. It leaves the slot's content unknown.
func (r *run) runAside(ctx context.Context, at int, do func(context.Context) error) error {
	ctx, cancel := client.Detached(ctx)
	defer cancel()
	r.lose(at, nil)
	r.clearIdle(at)
	r.slots[at].aside, r.slots[at].unknown = true, 1
	if err := do(ctx); err != nil {
		return err
	}
	return r.observe(ctx)
}

// clearIdle notes what a task that starts in one slot does to the others. Newer builds would show it, but older ones do not.
func (r *run) clearIdle(except int) {
	for at := range r.slots {
		if s := &r.slots[at]; r.profile.ClearsIdle && at != except && !s.Busy && s.coming == nil && s.copying == nil {
			held := s.holding != nil || s.turn != nil || s.unknown > 0
			r.lose(at, nil)
			// If the engine refuses the task, the slot keeps its tokens, and another scope must still have it erased.
			if s.unknown = 0; held {
				s.unknown = 1
			}
		}
	}
}
