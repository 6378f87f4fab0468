package llamacpp

import (
	"context"
	"errors"

	"rekindle/backend/internal/cost"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/cache"
)

// A prompt that the store has, sent again for a short reply, needs no copy. The stored chain is only marked as used.

func (t *turn) mayRepeat() bool {
	req, from := t.req, t.plan.From
	if from == nil || !req.store || t.stop > 0 || t.carried || req.run.engine.Stateful {
		return false
	}
	if p := req.tokens.Load(); p != nil {
		return !p.Partial && cache.SharedTokens(from.Tokens, p.Tokens) == len(p.Tokens)
	}
	return req.guess.Load().repeats
}

func (t *turn) repeatedChain() cache.Chain {
	r := t.req.run
	return cache.Chain{Namespace: r.namespace(r.probed.SaveForms()[0], t.req.Scope), Tokens: t.plan.From.Tokens}
}

func (t *turn) lookForRepeat() {
	chain := t.repeatedChain()
	t.inStore.Store(t.req.run.store.Match(chain).Local().Tokens == len(chain.Tokens))
}

func (t *turn) repeatedStored() bool {
	o := t.counts()
	// Few cached tokens mean that the engine made others of the same text, as a template with the date in it does.
	return t.inStore.Load() && !t.unaccounted && o.Complete && o.CompletionTokens <= cost.MinGain && o.CachedTokens >= o.PromptTokens-cost.MinGain &&
		o.PromptTokens > 0 && o.PromptTokens <= len(t.plan.From.Tokens)
}

// afterRepeat settles such a turn, and returns what its slot holds.
func (t *turn) afterRepeat(state client.SlotState) *placement.Holding {
	store, id, chain := t.req.run.store, t.req.outgoing.ID, t.repeatedChain()
	h := t.expected(state)
	h.Tokens = chain.Tokens[:t.outcome.PromptTokens]
	store.NotePrompt(id, cache.Chain{Namespace: chain.Namespace, Tokens: h.Tokens}, true)
	if !store.Enqueue(0, func(ctx context.Context) error {
		defer t.unsaved.settle()
		return store.Save(cache.ForRequest(ctx, id), chain, func(int) ([]byte, error) {
			return nil, errors.New("the chain left the store before it could be marked as used")
		})
	}) {
		t.unsaved.settle()
	}
	return h
}
