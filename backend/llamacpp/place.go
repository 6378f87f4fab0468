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
func (r *run) nearSlot(req *request, among []int) int {
	req.continues = nil
	if r.profile.Mixed && !req.steerable() || req.afresh || req.chosenSlot() != anySlot {
		return anySlot
	}
	best, most := anySlot, 0
	for _, i := range among {
		if h, last := r.slots[i].held, r.slots[i].request; h != nil && h.scope == req.scope && (last == nil || !last.failed()) {
			if shared := cache.SharedHashes(h.cuts, req.cuts); shared > most {
				best, most = i, shared
			}
		}
	}
	if best == anySlot {
		return anySlot
	}
	s, sharedBytes := r.slots[best], cache.PrefixBytes(req.cuts[:most])
	switch {
	case cache.PrefixBytes(req.cuts)-sharedBytes > min(nearBytes, sharedBytes) || 2*sharedBytes < cache.PrefixBytes(s.held.cuts):
		return anySlot
	case r.profile.Mixed && !r.ram.off && (most < len(s.held.cuts) || !s.isMostlyPrompt()):
		return anySlot // without its reply too little may be kept, and the engine would look among other tenants' prompts
	case r.stateful() && (most < len(s.held.cuts) || !s.held.selfServing):
		return anySlot
	case most < len(req.cuts) && len(r.env.Store.History().Last(req.cuts)) > most:
		return anySlot // more of it has been served before, and may be in the store
	}
	if old := s.request; old != nil && most == len(old.cuts) && old.store == req.store && time.Since(old.since) < carryFor {
		req.continues = old
	}
	return best
}

func (s slot) isMostlyPrompt() bool {
	if s.request != nil {
		return s.request.hasShortReply()
	}
	return s.held.shortReply
}

func (req *request) hasShortReply() bool {
	o := req.outcomeSoFar()
	return o.CompletionTokens >= 0 && 2*o.CompletionTokens <= o.PromptTokens
}

func (r *run) placeNear(req *request, at int) {
	h := r.slots[at].held
	if h.restored {
		req.reuse.Restored = len(h.tokens)
	}
	if req.continues == nil && slices.Equal(h.cuts, req.cuts) {
		req.repeats = h
	}
	req.slot, req.from, req.selfServing = at, h, h.selfServing
	if len(r.slots) > 1 || r.profile.Mixed {
		req.pin(at)
	}
}

// choice is one way to run a request on what the engine holds.
type choice struct {
	slot   int
	pinned bool
	from   *holding // what the engine starts from; nil if it is to reuse nothing
	have   int
}

// choose leaves req to the engine, unless some slot holds clearly more than the engine would find by itself.
func (r *run) choose(req *request, chosen int) choice {
	weigh := func(at int, pinned bool) choice {
		c := choice{slot: at, pinned: pinned, from: r.startsFrom(at, req, pinned)}
		if r.profile.Mixed {
			// Newer builds turn to their RAM cache even for a chosen slot, unless that is mostly kept.
			c.from = r.slots[at].held
			if !r.ram.off && !mostlyKept(c.from, req.tokens) {
				c.from = nil
			}
		}
		if !req.afresh {
			c.have = r.usable(c.from, req)
		}
		return c
	}
	if chosen != anySlot {
		return weigh(chosen, true)
	}
	best := weigh(r.enginesSlot(req), false)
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

// place weighs the slots, the engine's RAM cache and the store, token by token, and launches req or the first step of its prefill.
func (r *run) place(ctx context.Context, req *request) (detour, error) {
	if err := r.tokenize(ctx, req); err != nil {
		return nil, err
	}
	started, chosen := time.Now(), req.chosenSlot()
	c := r.choose(req, chosen)
	if r.mayHoldItsFile(req) {
		c.pinned = chosen != anySlot
	} else if req.tokens != nil && !req.afresh {
		src := r.bestSource(req.scope, req.prompt)
		if leader := r.leaderFor(req, max(c.have, src.tokens)); leader != nil && chosen == anySlot {
			req.waitedFor = append(req.waitedFor, leader)
			return r.awaitLeader(leader), nil
		}
		var restored bool
		var err error
		if c, restored, err = r.restoreFor(ctx, req, c, src); err != nil {
			return nil, err
		}
		if restored {
			req.reuse.Took += time.Since(started)
		}
		r.planSteps(ctx, req, c, src.rows)
	}
	if c.have > 0 && c.from.restored {
		req.reuse.Restored = c.have
	}
	return r.proceed(ctx, req, c)
}

// restoreFor fills a slot from src if that beats c, and returns what req then starts from.
func (r *run) restoreFor(ctx context.Context, req *request, c choice, src source) (_ choice, restored bool, err error) {
	at, chosen := c.slot, req.chosenSlot()
	if chosen == anySlot && !mostlyKept(r.slots[at].held, req.tokens) {
		at = r.spareSlot()
	}
	restored, err = r.restoreIfBetter(ctx, req, at, c.have, src)
	if restored {
		return choice{at, true, r.slots[at].held, len(r.slots[at].held.tokens)}, true, nil
	}
	return r.choose(req, chosen), false, err // a restore that failed has emptied its slot
}

// mayHoldItsFile reports whether req has a file that only the engine sees, and the engine has a prompt with all that is known of req, and media after that.
func (r *run) mayHoldItsFile(req *request) bool {
	if !req.partial || r.profile.Mixed || !slices.Contains(req.rendering.Load().files, "") {
		return false
	}
	holdings := slices.Clone(r.ram.entries)
	for _, i := range r.idleSlots() {
		holdings = append(holdings, r.slots[i].held)
	}
	return slices.ContainsFunc(holdings, func(h *holding) bool {
		return h != nil && len(h.tokens) > len(req.tokens) && cache.SharedTokens(h.tokens, req.tokens) == len(req.tokens) && slices.Min(h.tokens[len(req.tokens):]) < 0
	})
}

// proceed launches req as chosen, or else the next step of its prefill.
func (r *run) proceed(ctx context.Context, req *request, c choice) (detour, error) {
	if stop := r.nextStop(req, c); stop > 0 {
		return r.launchStep(ctx, req, c, stop)
	}
	if err := r.steer(ctx, req, c); err != nil {
		return nil, err
	}
	r.launch(req)
	return nil, nil
}

// steer tells the engine what it needs to know to run req as chosen.
func (r *run) steer(ctx context.Context, req *request, c choice) error {
	req.slot, req.from = c.slot, c.from
	if c.from != r.slots[c.slot].held {
		req.promised = c.have
	}
	switch {
	case r.profile.Mixed:
		return r.isolate(ctx, req, c.slot, c.have > 0)
	case r.misleads(c.from, req):
		req.set("cache_prompt", false)
		req.store, req.from = req.store && req.steerable(), nil
		if c.pinned {
			req.pin(c.slot)
		}
	case c.pinned:
		req.pin(c.slot)
	}
	return nil
}
