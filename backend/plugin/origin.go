package plugin

import "rekindle/cache"

// noteMatch tells the store what a prompt begins with, for every rank. An engine asks only for as much as it could load.
func (req *request) noteMatch(chain cache.Chain, call message) {
	if req.ticket.NoStore {
		return
	}
	req.remember(chain)
	for _, fingerprint := range append([]string{call.Fingerprint}, call.Ranks...) {
		chain.Namespace.Fingerprint = fingerprint
		req.adapter.server.store.NotePrompt(req.id, chain, false)
	}
}

func (req *request) remember(chain cache.Chain) {
	s := req.adapter.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(chain.Tokens) > len(req.longest.Tokens) {
		req.longest = chain
	}
}

// noteWholePrompt runs once the engine has said how long the prompt was. Its last token is never asked for. The caller holds mu.
func (req *request) noteWholePrompt() {
	chain := req.longest
	if req.promptTokens > 0 && len(chain.Tokens) >= req.promptTokens-1 {
		chain.Tokens = chain.Tokens[:min(len(chain.Tokens), req.promptTokens)]
		req.adapter.server.store.NotePrompt(req.id, chain, true)
	}
}
