// Package ahead decides what an idle engine gets before any request asks for it.
// An adapter says how much room its engine has and how to load a prefix; the choice is made here.
//
// Invariant: it gives way to requests.
package ahead

import (
	"context"
	"slices"

	"rekindle/backend/internal/cost"
	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

// Past the likeliest prefix, prewarming reads no more than this, since an engine is not ready until it ends.
const maxPrewarmBytes = 2 << 30

// Engine is what Prewarm needs to know of a fresh engine.
type Engine struct {
	Fingerprints []string                   // under which the store may have its KV
	Usable       func(cache.Namespace) bool // whether it can load a namespace's KV without a client's request
	Prefixes     int                        // how many it can hold
	Tokens       int                        // how many it has room for; 0 if that is not known

	// Idle reports whether no request needs the engine. Prewarming ends once one does.
	Idle func(context.Context) bool
	// Load puts what it can of a prefix into the engine's memory, and returns how many tokens that was.
	Load func(ctx context.Context, prefix cache.Chain, first bool) (int, error)
}

// Prewarm loads the prefixes that are likeliest to be asked for, as far as they fit.
func Prewarm(ctx context.Context, store cache.KV, e Engine) error {
	var prefixes, tokens int
	var bytes int64
	for _, chain := range likeliest(store, e) {
		if prefixes == e.Prefixes {
			break
		}
		size := store.Match(chain).Bytes()
		if prefixes > 0 && (bytes+size > maxPrewarmBytes || e.Tokens > 0 && tokens+len(chain.Tokens) > e.Tokens) {
			continue
		}
		if !e.Idle(ctx) {
			break
		}
		loaded, err := e.Load(ctx, chain, prefixes == 0)
		if err != nil {
			return err
		}
		if loaded > 0 {
			prefixes, tokens, bytes = prefixes+1, tokens+loaded, bytes+size
		}
	}
	return ctx.Err()
}

// pinned gives the pins' chains as far as their conversations share them: a state further on could not be cut back to there.
func pinned(store cache.KV, e Engine) (chains []cache.Chain) {
	for _, pin := range store.Pins() {
		for _, chain := range pin.Chains {
			if slices.Contains(e.Fingerprints, chain.Namespace.Fingerprint) && e.Usable(chain.Namespace) {
				chains = append(chains, upToOpening(store, cache.AsText(chain)))
			}
		}
	}
	return chains
}

// likeliest takes the pins, and then each namespace's latest chain before any namespace's second, so that every tenant gets one.
func likeliest(store cache.KV, e Engine) []cache.Chain {
	chains := pinned(store, e)
	var recent [][]cache.Chain
	for _, fingerprint := range e.Fingerprints {
		for _, listed := range store.Namespaces(fingerprint) {
			// A tenant may have rows and two kinds of snapshot, and some prefixes will not fit.
			if len(recent) < 4*e.Prefixes && e.Usable(snapshots.Owner(listed)) {
				recent = append(recent, store.Recent(listed, e.Prefixes))
			}
		}
	}
	for rank := range e.Prefixes {
		for _, ofNamespace := range recent {
			if rank >= len(ofNamespace) {
				continue
			}
			chain := cache.AsText(ofNamespace[rank])
			chain.Namespace = snapshots.Owner(chain.Namespace)
			// A conversation is listed once for its rows, and again for each of its snapshots.
			covered := slices.ContainsFunc(chains, func(other cache.Chain) bool {
				return other.Namespace == chain.Namespace && len(chain.Tokens)-cache.SharedTokens(other.Tokens, chain.Tokens) < cost.MinGain
			})
			if !covered && len(chain.Tokens) >= cost.MinGain {
				chains = append(chains, chain)
			}
		}
	}
	return chains
}

// upToOpening ends a pinned chain at its last lasting snapshot, if its model has any.
func upToOpening(store cache.KV, chain cache.Chain) cache.Chain {
	if lasting := store.MatchSnapshot(chain).Tokens; lasting > 0 {
		chain.Tokens = chain.Tokens[:lasting]
	}
	return chain
}
