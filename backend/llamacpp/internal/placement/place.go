package placement

import (
	"slices"

	"rekindle/backend/internal/cost"
	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

// SharedPrefill is the fewest tokens for which concurrent requests share a prefill: one leads, and the others restore its work.
const SharedPrefill = 256

// Place gives the next thing to do for req.
func (s State) Place(req Request, sources Sources) Plan {
	if req.Form != OnePrompt {
		return s.placeLoose(req)
	}
	if s.MultiScope {
		req.Slot = NoSlot // a tenant's choice could push another's conversation out, or wait for its end
	}
	if !s.hasRoomFor(req) {
		return Plan{Action: Wait}
	}
	req.Afresh = req.Afresh || req.Oversized || s.MultiScope && s.Strays

	at, have := s.bestSlot(req)
	p := Plan{Action: Launch, Slot: at, Have: have}
	if !req.Afresh {
		p = s.withRestore(p, req, sources)
		if telling := s.copiesThatTellMore(req, p.Have); len(telling) > 0 {
			return Plan{Action: Copy, Copy: telling}
		}
		if leader := s.leader(req, p.Have); leader != NoSlot {
			return Plan{Action: Follow, Slot: leader}
		}
		if hinted := s.leftBehind(req) > p.Have+snapshots.MinGap; s.engineMayKnowBetter(req, p.Have, hinted) {
			p = Plan{Action: Launch, Slot: NoSlot, Reuse: true, Hinted: hinted}
		}
	}
	if req.Guessed && !s.guessIsEnough(req, p) {
		return Plan{Action: Tokenize}
	}
	if p.Action == Launch && p.Slot != NoSlot {
		slot := s.Slots[p.Slot]
		p.Carry = slot.Unsaved && !slot.Due && !slot.Unsure && !slot.Copying && !req.Afresh && slot.Holding.ExtendedBy(req)
		// Carried turns share one copy, which either reaches the disk or does not.
		p.Carry = p.Carry && slot.OffDisk == req.OffDisk
		// Only a copy shows whether the reply is what the work ahead would compute.
		p.Carry = p.Carry && (!req.Ahead || slot.Holding.Length == len(slot.Holding.Tokens))
		// A recomputation may be dropped, and must not take a turn with it.
		p.Carry = p.Carry && !req.Recomputes
		s.allowReuse(&p, req)
	}
	return s.protect(p, req)
}

func (s State) hasRoomFor(req Request) bool {
	// Work ahead ends within a batch, and is likely to be what the request needs.
	if s.Unseen || s.Flood || slices.ContainsFunc(s.Slots, func(slot Slot) bool { return slot.Busy && slot.Ahead }) {
		return false
	}
	if req.Slot != NoSlot && s.Slots[req.Slot].Busy {
		return false
	}
	// The engine refuses at once a request for more choices than it has slots.
	needed := req.Tasks
	if needed < 1 || needed > len(s.Slots) {
		needed = 1
	}
	return len(s.Idle())-s.Promised >= needed
}

// NeedsProof reports whether harm could come of whatever the engine finds in its RAM cache.
func (s State) NeedsProof() bool { return s.RAMCache && (s.MultiScope || s.cutsBlindly()) }

// reusable is Usable, for a holding that the engine may be allowed to start from.
func (s State) reusable(h *Holding, req Request) int {
	if req.Afresh || s.misleads(h, req) || s.NeedsProof() && !s.provesOwn(h, req) {
		return 0
	}
	return s.Usable(h, req)
}

// reusableIn passes over a slot that the engine would first copy to its RAM cache, if
// rekindle holds a copy already. Building the prefix from that moves fewer bytes.
func (s State) reusableIn(at int, req Request) int {
	slot := s.Slots[at]
	if s.RAMCache && slot.Kept == InMemory && !mostlyKept(slot.Holding, req) && !req.Shifts && !req.Partial {
		return 0
	}
	return s.reusable(slot.Holding, req)
}

// bestSlot is the one that holds most of req. A few tokens are no reason to destroy a conversation while another slot is spare.
func (s State) bestSlot(req Request) (best, have int) {
	if req.Slot != NoSlot {
		return req.Slot, s.reusableIn(req.Slot, req)
	}
	best = s.Spare()
	have = s.reusableIn(best, req)
	for _, at := range s.Idle() {
		tokens, extended := s.reusableIn(at, req), s.Slots[at].Holding.ExtendedBy(req)
		if tokens > have && tokens >= TrivialTokens || tokens >= have && tokens > 0 && extended {
			best, have = at, tokens
		}
	}
	return best, have
}

// withRestore makes p a restore, if a source beats what its slot holds.
func (s State) withRestore(p Plan, req Request, sources Sources) Plan {
	worth := func(tokens, have int) bool {
		gain := tokens - have
		// A restored slot has lost the engine's checkpoints, and the store has their like only to within a block.
		small := gain < cost.MinGain || have > 0 && s.Stateful && gain <= snapshots.MinGap
		return !small && tokens >= TrivialTokens && sources.WorthLoading(tokens, gain)
	}
	better := p
	for _, h := range sources.Whole {
		tokens := s.reusable(h, req)
		if (mostlyKept(h, req) || req.Partial || req.Shifts) && tokens > better.Have && worth(tokens, p.Have) {
			better.Action, better.Whole, better.Have = Restore, h, tokens
		}
	}
	if sources.Prefix < s.Context && worth(sources.Prefix, better.Have) {
		better.Action, better.Whole, better.Prefix, better.Have = Restore, nil, sources.Prefix, sources.Prefix
	}
	// Another conversation with the same start keeps its slot.
	if better.Action == Restore && req.Slot == NoSlot && !s.Slots[p.Slot].Holding.ExtendedBy(req) {
		better.Slot = s.Spare()
	}
	return better
}

// copiesThatTellMore lists the unsaved slots that req cannot use as they are, and whose copy would give it more than it has.
func (s State) copiesThatTellMore(req Request, have int) []int {
	return s.idleWhere(func(_ int, slot Slot) bool {
		if !slot.Unsaved || slot.Holding == nil || slot.Holding.Scope != req.Scope {
			return false
		}
		tokens := s.Usable(slot.Holding, req)
		if slot.Unsure || req.Slot != NoSlot {
			tokens = cache.SharedTokens(slot.Holding.Tokens, req.Tokens)
		}
		// The first image or infill of its kind can be read only from a copy.
		unread := req.Partial && !req.Guessed && len(slot.Holding.Tokens) < slot.Holding.Prompt && s.NeedsProof()
		return unread || tokens >= max(have+cost.MinGain, TrivialTokens) || slot.Unsure && tokens >= max(have, TrivialTokens)
	})
}

// leader finds a running task that is computing much of what req needs and nothing else has.
func (s State) leader(req Request, have int) int {
	for at, slot := range s.Slots {
		h := slot.Holding
		if !slot.Busy || !slot.Unsaved || h == nil || h.Scope != req.Scope || req.Slot != NoSlot || slices.Contains(req.Followed, at) {
			continue
		}
		if cache.SharedTokens(h.Tokens, req.Tokens)-have >= SharedPrefill {
			return at
		}
	}
	return NoSlot
}

func (s State) leftBehind(req Request) (most int) {
	for _, h := range s.LeftBehind {
		most = max(most, s.Usable(h, req))
	}
	return most
}

// engineMayKnowBetter reports whether to send req as the bare engine would get it. A slot that is named hides the rest of its memory.
func (s State) engineMayKnowBetter(req Request, have int, hinted bool) bool {
	if s.MultiScope || s.cutsBlindly() || req.Slot != NoSlot || req.Recomputes {
		return false
	}
	unknown := s.RAMCacheUsed || len(s.idleWhere(func(_ int, slot Slot) bool { return slot.Holding == nil && slot.Unknown >= TrivialTokens })) > 0
	return hinted || unknown && have < TrivialTokens
}

// guessIsEnough reports whether a wrong guess would cost no more than a needless restore.
func (s State) guessIsEnough(req Request, p Plan) bool {
	return p.Slot != NoSlot && !s.NeedsProof() && !s.Slots[p.Slot].Unsaved && 2*p.Have >= len(req.Tokens) && (!s.Stateful || p.Action == Launch)
}

// allowReuse is the only place where a plan for a known slot gets Reuse.
func (s State) allowReuse(p *Plan, req Request) {
	h := s.Slots[p.Slot].Holding
	if s.MultiScope || s.cutsBlindly() {
		p.Reuse = p.Have > 0
	} else {
		p.Reuse = !req.Afresh
	}
	if p.Reuse && h != nil && h.Scope == req.Scope {
		p.From = h
	}
	p.Carry = p.Carry && p.Reuse
}
