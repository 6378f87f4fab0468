package llamacpp

import (
	"context"
	"slices"
	"time"

	"rekindle/backend/internal/cost"
	"rekindle/cache"
)

const (
	// A prompt this close to what a slot holds is sent on without being tokenized.
	nearBytes = 1536
	// A follow-up may take over an unsaved slot for this long, so that back-to-back turns do not wait for copies.
	carryFor = 3 * time.Second
	// A shorter prefix is only the chat template's opening.
	trivialTokens = 32
)

// nearSlot finds, from hashes alone, the one among some slots that holds nearly all of the prompt.
func (r *run) nearSlot(t *turn, among []int) int {
	t.continues = nil
	if r.profile.Mixed && !t.steerable() || t.afresh || t.chosenSlot() != anySlot {
		return anySlot
	}
	best, most := anySlot, 0
	for _, i := range among {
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
	switch {
	case cache.PrefixBytes(t.cuts)-sharedBytes > min(nearBytes, sharedBytes) || 2*sharedBytes < cache.PrefixBytes(s.held.cuts):
		return anySlot
	case r.stateful() && (most < len(s.held.cuts) || !s.held.selfServing):
		return anySlot
	case most < len(t.cuts) && len(r.env.Store.History().Last(t.cuts)) > most:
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
	t.slot, t.from, t.selfServing = at, h, h.selfServing
	if len(r.slots) > 1 || r.profile.Mixed {
		t.pin(at)
	}
}

// choice is one way to run a request on what the engine holds.
type choice struct {
	slot   int
	pinned bool
	from   *holding // what the engine starts from; nil if it is to reuse nothing
	have   int
}

// choose leaves t to the engine, unless some slot holds clearly more than the engine would find by itself.
func (r *run) choose(t *turn, chosen int) choice {
	weigh := func(at int, pinned bool) choice {
		c := choice{slot: at, pinned: pinned, from: r.startsFrom(at, t, pinned)}
		if r.profile.Mixed {
			// Newer builds turn to their RAM cache even for a chosen slot, unless that is mostly kept.
			c.from = r.slots[at].held
			if !r.ram.off && !mostlyKept(c.from, t.tokens) {
				c.from = nil
			}
		}
		if !t.afresh {
			c.have = r.usable(c.from, t)
		}
		return c
	}
	if chosen != anySlot {
		return weigh(chosen, true)
	}
	best := weigh(r.enginesSlot(t), false)
	// Without a RAM cache the engine would destroy a long conversation for a short request that shares a few tokens with it.
	if r.profile.Mixed && best.have == 0 || r.ram.off && best.have < trivialTokens {
		best = weigh(r.spareSlot(), true)
	}
	for _, i := range r.idleSlots() {
		if c := weigh(i, true); c.have >= trivialTokens && c.have >= best.have+cost.MinGain {
			best = c
		}
	}
	return best
}

// place weighs the slots, the engine's RAM cache and the store, token by token, and launches t or the first step of its prefill.
func (r *run) place(ctx context.Context, t *turn) (detour, error) {
	if err := r.tokenize(ctx, t); err != nil {
		return nil, err
	}
	started, chosen := time.Now(), t.chosenSlot()
	c := r.choose(t, chosen)
	if r.mayHoldItsFile(t) {
		c.pinned = chosen != anySlot
	} else if t.tokens != nil && !t.afresh {
		src := r.bestSource(t.scope, t.prompt)
		if leader := r.leaderFor(t, max(c.have, src.tokens)); leader != nil && chosen == anySlot {
			t.waitedFor = append(t.waitedFor, leader)
			return r.awaitLeader(leader), nil
		}
		at := c.slot
		if chosen == anySlot && !mostlyKept(r.slots[at].held, t.tokens) {
			at = r.spareSlot()
		}
		restored, err := r.restoreIfBetter(ctx, t, at, c.have, src)
		if err != nil {
			return nil, err
		}
		if restored {
			t.reuse.Took += time.Since(started)
			c = choice{at, true, r.slots[at].held, len(r.slots[at].held.tokens)}
		} else {
			c = r.choose(t, chosen) // a restore that failed has emptied its slot
		}
		r.planSteps(ctx, t, c, src.rows)
	}
	if c.have > 0 && c.from.restored {
		t.reuse.Restored = c.have
	}
	return r.proceed(ctx, t, c)
}

// mayHoldItsFile reports whether t has a file that only the engine sees, and the engine has a prompt with all that is known of t, and media after that.
func (r *run) mayHoldItsFile(t *turn) bool {
	if !t.partial || r.profile.Mixed || !slices.Contains(t.rendering.Load().files, "") {
		return false
	}
	holdings := slices.Clone(r.ram.entries)
	for _, i := range r.idleSlots() {
		holdings = append(holdings, r.slots[i].held)
	}
	return slices.ContainsFunc(holdings, func(h *holding) bool {
		return h != nil && len(h.tokens) > len(t.tokens) && cache.SharedTokens(h.tokens, t.tokens) == len(t.tokens) && slices.Min(h.tokens[len(t.tokens):]) < 0
	})
}

// proceed launches t as chosen, or else the next step of its prefill.
func (r *run) proceed(ctx context.Context, t *turn, c choice) (detour, error) {
	if stop := r.nextStop(t, c); stop > 0 {
		return r.launchStep(ctx, t, c, stop)
	}
	if err := r.steer(ctx, t, c); err != nil {
		return nil, err
	}
	r.launch(t)
	return nil, nil
}

// steer tells the engine what it needs to know to run t as chosen.
func (r *run) steer(ctx context.Context, t *turn, c choice) error {
	t.slot, t.from = c.slot, c.from
	if c.from != r.slots[c.slot].held {
		t.promised = c.have
	}
	switch {
	case r.profile.Mixed:
		return r.isolate(ctx, t, c.slot, c.have > 0)
	case r.misleads(c.from, t):
		t.set("cache_prompt", false)
		t.store, t.from = t.store && t.steerable(), nil
		if c.pinned {
			t.pin(c.slot)
		}
	case c.pinned:
		t.pin(c.slot)
	}
	return nil
}
