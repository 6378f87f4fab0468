package llamacpp

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"time"

	"rekindle/backend"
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
	r.gate <- struct{}{}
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
		r.slots[at].held = &holding{scope: t.scope, cuts: t.cuts, tokens: t.repeats.tokens}
		return nil
	}
	if err := r.tokenize(ctx, t); err != nil {
		return err
	}
	held := &holding{scope: t.scope, cuts: t.cuts, tokens: t.tokens}
	if t.failed() {
		held.cuts = nil // a cancelled prefill got only so far
	}
	if !t.store || t.tokens == nil || r.snapshots() && !worthASnapshot(t) {
		if r.slots[at].held = held; r.snapshots() || t.failed() {
			held.tokens = nil // only a copy would tell what can be reused
		}
		return nil
	}
	tokens, err := r.saveSlot(ctx, at, t)
	if held.tokens = tokens; err == nil {
		r.slots[at].held = held
		r.rememberCuts(held)
	}
	return err
}

// refreshStored spares a repeated prompt with a short reply the copy of its whole slot: it only marks the stored chain as used.
func (r *run) refreshStored(t *turn) bool {
	if t.repeats == nil || !t.store || !isClosed(t.finished) || t.failed() || t.outcome.CompletionTokens > minGain {
		return false
	}
	store, chain := r.env.Store, cache.Chain{Namespace: r.namespace(t.scope), Tokens: t.repeats.tokens}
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

// worthASnapshot is false when the reply adds little to the snapshot taken just before it.
func worthASnapshot(t *turn) bool {
	return !isClosed(t.finished) || !t.outcome.Complete || t.outcome.CompletionTokens*32 > len(t.tokens)
}

// saveSlot copies a slot out and queues what belongs to t. It returns the slot's tokens.
func (r *run) saveSlot(ctx context.Context, at int, t *turn) (_ []int32, err error) {
	h, err := r.copySlot(ctx, at)
	if err != nil {
		return nil, err
	}
	keep, err := r.ownTokens(ctx, h, at, t)
	if err != nil || len(keep) < trivialTokens {
		h.close()
		return h.tokens, err
	}
	h.chain = cache.Chain{Namespace: r.namespace(t.scope), Tokens: keep}
	r.enqueue(h)
	return h.tokens, nil
}

// ownTokens returns the leading tokens of a copy that are certain to be t's, under this run's model.
func (r *run) ownTokens(ctx context.Context, h *handover, at int, t *turn) ([]int32, error) {
	ctx, cancel := detached(ctx)
	defer cancel()
	if err := r.verify(ctx); err != nil {
		return nil, err
	}
	states, err := r.server.slots(ctx)
	if err != nil {
		return nil, err
	}
	shared := cache.SharedTokens(h.tokens, t.tokens)
	switch {
	case at >= len(states) || states[at].task != r.slots[at].task || len(h.tokens) == 0:
		return nil, errSlotTaken
	case !r.snapshots() && !reflect.DeepEqual(h.layout, r.profile.Layout):
		return nil, errors.New("the slot file's layout is not the probe's")
	case shared == min(len(h.tokens), len(t.tokens)):
		return h.tokens, nil
	case r.snapshots():
		return nil, nil
	}
	// The engine shifted its context, or made other tokens of the request than rekindle did.
	return h.tokens[:shared], nil
}

func (r *run) enqueue(h *handover) {
	r.spooled.Lock()
	r.spool = append(r.spool, h)
	r.spooled.Unlock()
	release := func() {
		r.spooled.Lock()
		r.spool = slices.DeleteFunc(r.spool, func(other *handover) bool { return other == h })
		r.spooled.Unlock()
		h.close()
	}
	store, rows := r.env.Store, !r.snapshots()
	if !store.Enqueue(h.size, func(ctx context.Context) error {
		defer release()
		return h.commit(ctx, store, rows)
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
		if !t.store || !r.profile.ClearsIdle || r.profile.Mixed || r.snapshots() || t.failed() {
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
	if err := r.tokenize(ctx, t); err != nil || r.bestSource(t).tokens == len(t.tokens) {
		t.settle()
		return err
	}
	if _, err := r.server.prefill(ctx, anySlot, t.tokens, true); err != nil {
		return err
	}
	t.slot, t.pinned = anySlot, false
	r.launching = t
	return nil
}
