package llamacpp

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/cache"
)

const (
	// A prompt this close to what a slot holds is sent on without being tokenized.
	nearBytes = 1536
	// A follow-up may take over an unsaved slot for this long, so that back-to-back turns do not wait for copies.
	carryFor = 3 * time.Second
	// A shorter prefix is only the chat template's opening.
	trivialTokens = 32
	firstPoll     = 10 * time.Millisecond
)

// admit readies a slot for t. When it returns, t is the next task that the engine gets.
func (r *run) admit(ctx context.Context, t *turn) error {
	r.asked.Store(true)
	r.waiting.Store(t, true)
	defer r.waiting.Delete(t)
	var waitedFor []*turn
	for {
		leader, err := r.tryAdmit(ctx, t, waitedFor)
		if leader == nil || err != nil {
			return err
		}
		if err := r.awaitLeader(ctx, leader); err != nil {
			return err
		}
		waitedFor = append(waitedFor, leader)
	}
}

// tryAdmit returns another turn instead if that is prefilling what t needs.
func (r *run) tryAdmit(ctx context.Context, t *turn, waitedFor []*turn) (leader *turn, err error) {
	if err := r.enter(ctx); err != nil {
		return nil, err
	}
	defer r.leave()
	r.noteScope(t)
	if !r.props.hasSlots {
		return nil, r.admitBlind(ctx, t)
	}
	if err := r.awaitSlots(ctx, func() bool { return len(r.idleSlots()) > 0 }); err != nil {
		return nil, err
	}
	near := r.nearSlot(t)
	if err := r.copyOutFinished(ctx, t.continues); err != nil {
		return nil, err
	}
	switch chosen := gjson.GetBytes(t.body, "id_slot"); {
	case chosen.Type == gjson.Number && chosen.Int() >= 0 && !r.profile.Mixed && t.steerable():
		err = r.placeIn(ctx, t, int(chosen.Int())%len(r.slots))
	case near != anySlot && r.slots[near].held != nil:
		r.placeNear(t, near)
	case r.storing || r.profile.Mixed:
		leader, err = r.place(ctx, t, waitedFor)
	}
	if leader != nil || err != nil {
		return leader, err
	}
	t.req.Restoring = t.reuse.Took
	t.admitted, t.since, t.req = time.Now(), time.Now(), nil
	r.launching = t
	return nil, nil
}

// admitBlind serves an engine that hides its slots.
func (r *run) admitBlind(ctx context.Context, t *turn) error {
	if err := r.isolateBlind(ctx, t); err != nil {
		return err
	}
	t.admitted = time.Now()
	return r.verify(ctx)
}

// awaitSlots queues here and not in the engine, where the next task would destroy a slot the moment it finished.
func (r *run) awaitSlots(ctx context.Context, ready func() bool) error {
	for pause := firstPoll; ; {
		if err := r.observe(ctx); err != nil || ready() {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-r.slotFreed:
			pause = firstPoll
		case <-time.After(pause):
			pause = longer(pause)
		}
	}
}

// nearSlot finds, from hashes alone, an idle slot that holds nearly all of the prompt.
func (r *run) nearSlot(t *turn) int {
	t.continues = nil
	if r.snapshots() || (r.profile.Mixed && !t.steerable()) {
		return anySlot
	}
	best, most := anySlot, 0
	for _, i := range r.idleSlots() {
		if h, last := r.slots[i].held, r.slots[i].turn; h != nil && h.scope == t.scope && (last == nil || !last.failed()) {
			if shared := cache.SharedCuts(h.cuts, t.cuts); shared > most {
				best, most = i, shared
			}
		}
	}
	if best == anySlot {
		return anySlot
	}
	s, sharedBytes := r.slots[best], cache.PrefixBytes(t.cuts[:most])
	if cache.PrefixBytes(t.cuts)-sharedBytes > min(nearBytes, sharedBytes) || 2*sharedBytes < cache.PrefixBytes(s.held.cuts) {
		return anySlot
	}
	if most < len(t.cuts) && len(r.env.Store.History().Last(t.cuts)) > most {
		return anySlot // more of it has been served before, and may be in the store
	}
	if old := s.turn; old != nil && most == len(old.cuts) && old.store == t.store && time.Since(old.since) < carryFor {
		t.continues = old
	}
	return best
}

func (r *run) placeNear(t *turn, at int) {
	h := r.slots[at].held
	if h.restored {
		t.reuse.Restored = len(h.tokens)
	}
	if t.continues == nil && slices.Equal(h.cuts, t.cuts) {
		t.repeats = h
	}
	if t.slot = at; len(r.slots) > 1 || r.profile.Mixed {
		t.pin(at)
	}
}

// placeIn serves a client that chose its own slot.
func (r *run) placeIn(ctx context.Context, t *turn, at int) error {
	if err := r.awaitSlots(ctx, func() bool { return !r.slots[at].busy }); err != nil {
		return err
	}
	if err := r.copyOutFinished(ctx, nil); err != nil {
		return err
	}
	t.slot, t.pinned = at, true
	if err := r.tokenize(ctx, t); err != nil || t.tokens == nil {
		return err
	}
	_, err := r.restoreIfBetter(ctx, t, at, r.usable(r.slots[at].held, t))
	return err
}

// place weighs the slots, the engine's RAM cache and the store, token by token.
func (r *run) place(ctx context.Context, t *turn, waitedFor []*turn) (leader *turn, err error) {
	started := time.Now()
	if err := r.tokenize(ctx, t); err != nil {
		return nil, err
	}
	if t.tokens == nil {
		return nil, r.isolate(ctx, t, r.spareSlot(), 0)
	}
	closest, inSlot := r.closestSlot(t)
	stashed, inRAM := r.ram.best(t.tokens)
	if inRAM <= inSlot || r.profile.Mixed || r.ramMisled.Load() || r.anyMostlyKept(t) {
		stashed, inRAM = nil, 0
	}
	if leader = r.leaderFor(t, max(inSlot, inRAM), waitedFor); leader != nil {
		return leader, nil
	}
	at := closest
	if !mostlyKept(r.slots[closest].held, t.tokens) {
		at = r.spareSlot()
	}
	restored, err := r.restoreIfBetter(ctx, t, at, max(inSlot, inRAM))
	switch {
	case err != nil:
		return nil, err
	case restored:
		t.reuse.Took = time.Since(started)
	case stashed != nil:
		r.ram.remove(stashed)
		if t.promised = inRAM; stashed.restored {
			t.reuse.Restored = inRAM
		}
		return nil, nil
	case inSlot >= trivialTokens:
		at = closest
	}
	return nil, r.prepare(ctx, t, at, restored)
}

// prepare does the prefill that must come before t in the slot chosen for it, and steers t there.
func (r *run) prepare(ctx context.Context, t *turn, at int, justRestored bool) (err error) {
	held := r.slots[at].held
	have := r.usable(held, t)
	if have > 0 && held.restored {
		t.reuse.Restored = have
	}
	if have, err = r.snapshotBoundaries(ctx, t, at, have); err != nil {
		return err
	}
	if have, err = r.prefillShared(ctx, t, at, have); err != nil {
		return err
	}
	// Left to itself the engine puts a displaced prompt in its RAM cache, which
	// is welcome; but it also gives a long conversation's slot to a short request
	// that shares a few tokens with it, and overlooks a short restored prefix.
	if t.slot = at; justRestored || t.req.Prefilled > 0 || (have < trivialTokens && len(r.slots) > 1 && t.store) {
		t.pin(at)
	}
	return r.isolate(ctx, t, at, have)
}

func (r *run) closestSlot(t *turn) (closest, most int) {
	closest = r.spareSlot()
	for _, i := range r.idleSlots() {
		if n := r.usable(r.slots[i].held, t); n > most {
			closest, most = i, n
		}
	}
	return closest, most
}

func (r *run) anyMostlyKept(t *turn) bool {
	return slices.ContainsFunc(r.idleSlots(), func(i int) bool { return mostlyKept(r.slots[i].held, t.tokens) })
}

// usable is how many of t's tokens a holding spares the engine.
func (r *run) usable(h *holding, t *turn) int {
	if h == nil || h.scope != t.scope {
		return 0
	}
	shared := cache.SharedTokens(h.tokens, t.tokens)
	if r.snapshots() && (shared < len(h.tokens) || shared == len(t.tokens)) {
		return 0 // such state can only be continued, and by a token at least
	}
	return shared
}

// missUnlessGone counts a failure as the cache's, unless the request or the engine has gone.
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
	if !cache.Counted(err) && !errors.Is(err, errTooLong) {
		r.env.Store.Failed(step, err)
	}
	return nil
}
