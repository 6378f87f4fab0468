package llamacpp

import (
	"context"
	"slices"

	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

const (
	// nearTokens is how far before a wanted place a state may stand and still count as that place's.
	nearTokens = 16
	// unthinned snapshots reach as far back as the engine's 32 checkpoints, of which at least one in four is too close to another to be stored.
	unthinned = 24
)

// saveHints say what a request knows about the states in its slot.
type saveHints struct {
	requestID string
	lasting   []int   // the places that other conversations are likely to start from
	obsolete  []int32 // an earlier reply of this conversation, with its prompt, that the client did not send back
}

// commit puts the hand-over's chain into a store.
func (h *handover) commit(ctx context.Context, store *cache.Store, hints saveHints) error {
	ctx = cache.ForRequest(ctx, hints.requestID)
	if h.form.whole {
		return store.SaveSnapshot(ctx, h.chain, h.size, span{0, h.size}.in(h.r))
	}
	if h.form.stateful {
		if err := h.commitStates(ctx, store, hints); err != nil {
			return err
		}
	}
	if h.form.tokenBytes() == 0 {
		return nil
	}
	return store.Save(ctx, h.chain, h.blockAt)
}

// commitStates stores every state that has no stored one shortly before it. So whatever
// the engine could resume from, the store can too, to within a block.
func (h *handover) commitStates(ctx context.Context, store *cache.Store, hints saveHints) error {
	if err := snapshots.Discard(ctx, store, cache.Chain{Namespace: h.chain.Namespace, Tokens: hints.obsolete}); err != nil {
		return err
	}
	for _, s := range h.states {
		places := len(hints.lasting)
		hints.lasting = slices.DeleteFunc(slices.Clone(hints.lasting), func(at int) bool { return at-nearTokens < s.tokens && s.tokens <= at })
		lasting, c := len(hints.lasting) < places, h.upTo(s.tokens)
		gap := min(max(s.tokens/snapshots.MinGap, nearTokens), snapshots.MinGap)
		if s.tokens < trivialTokens || !lasting && s.tokens-snapshots.Find(store, c).Local().Tokens < gap {
			continue
		}
		size, payload := s.payload(h.r)
		if err := snapshots.Save(ctx, store, c, lasting, size, payload); err != nil {
			return err
		}
	}
	return snapshots.ThinAllBut(ctx, store, h.chain, unthinned)
}
