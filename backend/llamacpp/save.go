package llamacpp

import (
	"context"
	"errors"
	"slices"
	"time"

	"rekindle/backend"
	"rekindle/backend/internal/cost"
	"rekindle/cache"
)

// saveDelay lets an immediate follow-up in ahead of the copy, which holds the engine up.
const saveDelay = 20 * time.Millisecond

// saveInBackground copies finished slots out until the run ends.
func (r *run) saveInBackground() {
	defer r.dropUnsaved()
	for {
		select {
		case <-r.life.Done():
			return
		case <-r.saveWanted:
		}
		for pause := saveDelay; backend.Sleep(r.life, pause) == nil && r.saveFinished(r.life); {
			pause = longer(pause)
		}
	}
}

// saveFinished reports whether a finished turn is still unsaved: the engine takes a moment to stop a cancelled one.
func (r *run) saveFinished(ctx context.Context) (again bool) {
	if !r.props.hasSlots {
		return false
	}
	err := r.withSavedSlots(ctx, func() error {
		err := r.rescue(ctx)
		again = len(r.lost) > 0 || slices.ContainsFunc(r.slots, func(s slot) bool { return s.turn != nil && isClosed(s.turn.finished) })
		return err
	})
	if err != nil && ctx.Err() == nil {
		r.dropUnsaved() // the engine has gone, and its memory with it
	}
	return again && err == nil
}

func (r *run) dropUnsaved() {
	_ = r.gate.Lock(context.Background()) // that never ends
	defer r.leave()
	turns := r.lost
	for i := range r.slots {
		turns, r.slots[i].turn, r.slots[i].held = append(turns, r.slots[i].turn), nil, nil
	}
	for _, t := range append(turns, r.launching) {
		if t != nil {
			t.drop()
		}
	}
	r.lost = nil
}

// copyOutFinished saves every idle slot that has an unsaved turn, but for spare.
func (r *run) copyOutFinished(ctx context.Context, spare *turn) error {
	for i := range r.slots {
		s := &r.slots[i]
		t := s.turn
		if t == nil || t == spare || s.busy {
			continue
		}
		err := r.copyOut(ctx, i, t)
		if ctx.Err() != nil && err != nil {
			return ctx.Err() // it stays for the next caller
		}
		s.turn = nil
		switch {
		case errors.Is(err, errSlotTaken):
			s.held, r.lost = nil, append(r.lost, t)
			signal(r.saveWanted)
		case err != nil:
			err = r.missUnlessGone(ctx, "save a slot", err)
			if t.drop(); err != nil {
				return err
			}
		default:
			t.settle()
		}
	}
	return nil
}

var errSlotTaken = errors.New("the slot no longer holds the prompt")

func (r *run) copyOut(ctx context.Context, at int, t *turn) error {
	if !r.storing && !r.profile.Mixed {
		return nil
	}
	if r.refreshStored(t) {
		if r.slots[at].held != nil {
			again := *t.repeats
			again.restored, r.slots[at].held = false, &again
		}
		return nil
	}
	if err := r.tokenize(ctx, t); err != nil {
		return err
	}
	if t.store && (t.tokens != nil || t.mayBeMisread()) {
		return r.saveSlot(ctx, at, t)
	}
	if r.slots[at].held != nil {
		r.slots[at].held = r.expectedHolding(t)
		if t.failed() { // only a copy would tell how far it got
			r.slots[at].held = &holding{scope: t.scope}
		}
	}
	return nil
}

// mayBeMisread reports whether the engine has served t, though it refused what rekindle converted it to.
func (t *turn) mayBeMisread() bool {
	return (t.path == pathMessages || t.path == pathResponses) && t.outcomeSoFar().Complete
}

// refreshStored spares a repeated prompt with a short reply the copy of its whole slot: it only marks the stored chain as used.
func (r *run) refreshStored(t *turn) bool {
	if t.repeats == nil || !t.store || r.stateful() || !t.outcomeSoFar().Complete || t.outcome.CompletionTokens > cost.MinGain {
		return false
	}
	store, chain := r.env.Store, cache.Chain{Namespace: r.namespace(r.saveForms[0], t.scope), Tokens: t.repeats.tokens}
	if len(chain.Tokens) < max(t.outcome.PromptTokens, 1) || store.Match(chain).Local().Tokens < len(chain.Tokens) {
		return false
	}
	store.Enqueue(0, func(ctx context.Context) error {
		return store.Save(ctx, chain, func(int) ([]byte, error) {
			return nil, errors.New("the chain left the store before it could be marked as used")
		})
	})
	return true
}

// saveSlot copies a slot out and queues what belongs to t.
func (r *run) saveSlot(ctx context.Context, at int, t *turn) error {
	h, err := r.copySlot(ctx, at)
	if err != nil {
		return err
	}
	keep, err := r.ownTokens(ctx, h, at, t)
	if err != nil {
		h.close()
		return err
	}
	held := r.copiedHolding(t, h.slotFile)
	if t.failed() {
		held.cuts = nil // a cancelled prefill got only so far
	}
	r.slots[at].held = held
	r.rememberCuts(held)

	best := slices.IndexFunc(r.saveForms, func(f form) bool { return f.fits(h.slotFile) })
	if best < 0 || keep < trivialTokens || r.saveForms[best].whole && keep < len(h.tokens) {
		h.close()
		return nil
	}
	f := r.saveForms[best]
	h.storeAs(f, cache.Chain{Namespace: r.namespace(f, t.scope), Tokens: h.tokens[:keep]}, r.profile.Checkpoints)
	hints := saveHints{lasting: t.lasting}
	if old := t.from; old != nil && len(old.cuts) > 0 && cache.SharedCuts(old.cuts, t.cuts) == len(old.cuts) && !t.failed() && !begins(held, old) {
		hints.obsolete = old.tokens
	}
	t.from = nil
	r.enqueue(h, hints)
	return nil
}

// ownTokens counts the leading tokens of a copy that are certain to be t's, under this run's model.
func (r *run) ownTokens(ctx context.Context, h *handover, at int, t *turn) (int, error) {
	ctx, cancel := detached(ctx)
	defer cancel()
	if err := r.verify(ctx); err != nil {
		return 0, err
	}
	states, err := r.server.slots(ctx)
	if err != nil {
		return 0, err
	}
	if at >= len(states) || states[at].task != r.slots[at].task || len(h.tokens) == 0 {
		return 0, errSlotTaken
	}
	if t.partial {
		r.learnMedia(t, *t.rendering.Load(), h.prompt)
		t.prompt = r.withMedia(ctx, t.scope, *t.rendering.Load())
	}
	outcome := t.outcomeSoFar()
	shifted := outcome.PromptTokens+outcome.CompletionTokens >= r.props.context
	if outcome.Complete && !shifted && !t.explains(h.prompt, outcome.PromptTokens) {
		r.env.Store.Mismatched()
		if !t.mayBeMisread() || !r.relearnDialect(ctx, t, h.prompt) {
			r.stepWasted.Store(time.Now().UnixNano())
		}
	}
	if !t.partial && t.explains(h.prompt, -1) && !shifted {
		return len(h.tokens), nil
	}
	// The engine shifted its context, or made other tokens of the request than rekindle did.
	return h.whole(cache.SharedTokens(h.tokens, t.tokens)), nil
}

func (r *run) enqueue(h *handover, hints saveHints) {
	r.spooled.Lock()
	r.spool = append(r.spool, h)
	r.spooled.Unlock()
	release := func() {
		r.spooled.Lock()
		r.spool = slices.DeleteFunc(r.spool, func(other *handover) bool { return other == h })
		r.spooled.Unlock()
		h.close()
	}
	store := r.env.Store
	if !store.Enqueue(h.size, func(ctx context.Context) error {
		defer release()
		return h.commit(ctx, store, hints)
	}) {
		release()
	}
}

// rescue saves turns that finished in the very step in which another task
// started. The engine moved them to its RAM cache; asking for the prompt again brings them back.
func (r *run) rescue(ctx context.Context) error {
	const patience = 10 * time.Second // it is a copy, or else a prefill that nobody asked for
	for len(r.lost) > 0 && len(r.idleSlots()) > 0 {
		t := r.lost[0]
		r.lost = r.lost[1:]
		if !t.store || !r.profile.ClearsIdle || r.profile.Mixed || r.stateful() && !r.profile.Checkpoints || t.failed() || t.stepOf != nil {
			t.drop()
			continue
		}
		limited, cancel := context.WithTimeout(ctx, patience)
		err := r.bringBack(limited, t)
		if cancel(); err != nil {
			t.drop()
		}
		if err := errors.Join(r.observe(ctx), r.copyOutFinished(ctx, nil)); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) bringBack(ctx context.Context, t *turn) error {
	if err := r.tokenize(ctx, t); err != nil || t.partial || t.text() < len(t.tokens) || r.bestSource(t.scope, t.prompt).tokens == len(t.tokens) {
		t.settle()
		return err
	}
	if _, err := r.server.prefill(ctx, anySlot, t.tokens, true); err != nil {
		return err
	}
	t.slot, t.pinned, t.from = anySlot, false, r.ram.best(nil, t.tokens)
	r.launching = t
	return nil
}
