package llamacpp

import (
	"slices"

	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/cache"
)

// Tokenizing a long prompt takes as long again as the engine's own tokenizing. A request that repeats a saved turn, or adds little
// to it, is spared that: its prefix hashes name the turn, whose tokens stand in for its own. Placement says where that is not enough.

// nearBytes is the most text that such a request may add.
const nearBytes = 1536

type guess struct {
	tokens   []int32
	repeats  bool // the request adds nothing
	inMemory bool // the turn is in a slot or the tier, so the store need not be asked
}

// guess returns nil if the request must be tokenized.
func (r *run) guess(req *request, state placement.State) *guess {
	if !r.storing || req.Form != placement.OnePrompt || req.Afresh || req.Infill || req.Slot != placement.NoSlot || state.NeedsProof() {
		return nil
	}
	var tokens []int32
	var shared, promptTokens int
	consider := func(h *placement.Holding) {
		if h != nil && h.Scope == req.Scope && h.ContinuedBy(req.Hashes) && len(h.Hashes) > shared {
			tokens, shared, promptTokens = h.Tokens, len(h.Hashes), h.Prompt
		}
	}
	for _, s := range state.Slots {
		switch h := s.Holding; {
		case h == nil || !h.ContinuedBy(req.Hashes):
		case s.Unsaved || s.Busy:
			return nil
		case !r.engine.Stateful || h.CheckpointsSuffice: // otherwise the request's snapshots must be planned
			consider(h)
		}
	}
	inMemory := true
	if !r.engine.Stateful {
		for _, c := range r.folder.Tier.Whole(req.Scope) {
			consider(c.Holding)
		}
		if p, depth := r.storedTurn(req.Scope.Tenant, req.Hashes); depth > shared {
			tokens, shared, promptTokens, inMemory = r.store.TokensOf(r.namespace(r.probed.SaveForms()[0], req.Scope), p.chain), depth, p.promptTokens, false
		}
	}
	sharedBytes := cache.PrefixBytes(req.Hashes[:shared])
	added := cache.PrefixBytes(req.Hashes) - sharedBytes
	// Of the reply, no more can have come back than the request has added.
	tokens = tokens[:min(len(tokens), promptTokens+added)]
	switch {
	case len(tokens) == 0 || added > min(nearBytes, sharedBytes):
		return nil
	case !inMemory && slices.Min(tokens) < 0:
		return nil // the store does not describe the images
	case shared < len(req.Hashes) && len(r.store.History().Last(req.Hashes)) > shared:
		return nil // more of it has been served before, and may be in the store
	}
	return &guess{tokens: tokens, repeats: shared == len(req.Hashes), inMemory: inMemory}
}
