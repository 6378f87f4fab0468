package llamacpp

import (
	"cmp"

	"rekindle/cache"
)

// notePrompt tells the store which prompt is about to be saved in a namespace, and returns the id of the request that the save belongs to.
func (req *request) notePrompt(ns cache.Namespace) (id string) {
	owner := cmp.Or(req.stepOf, req)
	prompt := owner.tokens
	if n := req.outcomeSoFar().PromptTokens; prompt == nil && req.repeats != nil && n > 0 {
		prompt = req.repeats.tokens[:min(n, len(req.repeats.tokens))]
	}
	req.run.env.Store.NotePrompt(owner.id, cache.Chain{Namespace: ns, Tokens: prompt}, !owner.partial)
	return owner.id
}
