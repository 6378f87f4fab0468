package plugin

import (
	"fmt"
	"sync"
	"time"

	"rekindle/backend/internal/cost"
	"rekindle/cache"
)

// session is one connection of a plugin. It carries one call at a time.
type session struct {
	*stream
	server *server
	boot   string
	ready  sync.Once // a plugin repeats its announcement
}

var end = message{Op: "end"}

// answer serves one call. An error ends the connection; a miss is no error.
func (c *session) answer() error {
	call, size, err := readHeader(c)
	if err != nil {
		return err
	}
	tokens, err := readTokens(c, size)
	if err != nil {
		return err
	}
	hasModel := call.Plugin != nil && len(call.Plugin.Fingerprints) > 0 // after hear, that needs the lock
	req, chain := c.hear(&call, tokens)
	switch call.Op {
	case "announce":
		if hasModel {
			c.ready.Do(c.expectLoads)
		}
		return c.send(end, nil)
	case "report", "first_token", "done":
		return c.send(end, nil)
	case "match":
		return c.send(message{Op: "end", Tokens: c.match(req, chain, call)}, nil)
	case "progress":
		return c.send(message{Op: "end", Wanted: req.isWanted()}, nil)
	case "places":
		return c.send(message{Op: "end", Places: c.places(req, chain, call)}, nil)
	case "load":
		if call.Bulk {
			return c.loadInBulk(req, chain, call)
		}
		return c.load(req, chain, call.First)
	case "load_snapshot":
		return c.loadSnapshot(req, chain, call)
	case "save", "save_snapshot":
		return c.save(req, chain, call)
	}
	return fmt.Errorf("unknown op %.20q", call.Op)
}

// hear records what a call says, and puts the store's fingerprints in it. It returns the call's request, if the store is to serve it, and its chain.
func (c *session) hear(call *message, tokens []int32) (*request, cache.Chain) {
	s := c.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if call.Op == "announce" && call.Plugin != nil {
		call.Plugin.Boot, call.Plugin.Backend = c.boot, canonical(call.Plugin.Backend)
		s.plugins[c] = call.Plugin
	}
	req := s.requests[call.ID]
	if req == nil {
		return nil, cache.Chain{}
	}
	req.boot, req.adapter.boot, req.heard = c.boot, c.boot, time.Now()
	p := req.adapter.plugin()
	call.Fingerprint, call.Ranks = req.adapter.renaming.of(c.boot, call.Fingerprint), req.adapter.renaming.all(c.boot, call.Ranks)
	req.record(*call)
	req.notePrompt(*call, tokens)
	if call.Op == "progress" {
		return req, cache.Chain{}
	}
	if req.recomputes.isForAnotherModel(*call) {
		req.mustStop.Store(true)
		return nil, cache.Chain{}
	}
	if !req.adapter.env.Persist || call.Fingerprint == "" || call.BlockTokens == 0 {
		return nil, cache.Chain{}
	}
	space := req.space
	if call.Variant != "" {
		space = space.WithVariant(call.Variant)
	}
	space.Fingerprint = call.Fingerprint
	if p != nil {
		space.Label = p.Model
	}
	return req, cache.Chain{Namespace: space, BlockTokens: call.BlockTokens, Tokens: tokens}
}

// match returns how many of the chain's tokens every rank can restore, or 0 if that gains nothing.
func (c *session) match(req *request, chain cache.Chain, call message) int {
	if req == nil {
		return 0
	}
	s := c.server
	if call.Begin {
		req.noteMatch(chain, call)
	}
	if call.Begin && req.ticket.Errand == "" && req.ticket.Ahead == 0 {
		s.repeats.note(chain)
		s.mu.Lock()
		req.reuse.Restored += req.adapter.prewarmed.claim(chain, call.Have)
		s.mu.Unlock()
	}
	tokens := req.adapter.restorable(chain, call)
	// A few tokens, such as a template's opening, cost less to compute than their block does to read.
	if tokens-call.Have < min(call.BlockTokens, cost.MinGain) {
		return 0
	}
	if req.alone && !req.rested && !req.adapter.rates.LoadsWithinBatch(tokens-call.Have) {
		req.mustStop.Store(true)
		return 0
	}
	if gain := tokens - call.Have; !req.forced && !req.adapter.rates.WorthLoading(gain, gain) {
		return 0
	}
	return tokens
}

// restorable is the length of the chain's longest prefix of which every rank has all that the model needs.
func (a *adapter) restorable(chain cache.Chain, call message) int {
	cutTo := func(find func(cache.Chain) cache.Match) {
		for _, fingerprint := range append(call.Ranks, call.Fingerprint) {
			if len(chain.Tokens) > call.Have {
				chain.Namespace.Fingerprint = fingerprint
				chain.Tokens = chain.Tokens[:find(chain).Tokens]
			}
		}
	}
	if call.Blocks {
		cutTo(a.findRows)
	}
	chain.Tokens = chain.Tokens[:max(len(chain.Tokens)-call.Lookahead, 0)]
	// Where one rank falls back to, the ranks before it may have no snapshot.
	for before := -1; call.Snapshot && before != len(chain.Tokens); {
		before = len(chain.Tokens)
		cutTo(a.findSnapshot)
		if len(call.Ranks) == 0 {
			break
		}
	}
	return len(chain.Tokens)
}
