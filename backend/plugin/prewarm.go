package plugin

import (
	"context"
	"slices"
	"time"

	"rekindle/backend"
	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

const (
	maxPrewarmChains = 4
	// Past the likeliest chain, prewarming stops at this many bytes, or half of the engine's memory.
	maxPrewarmBytes = 2 << 30
	// An engine that is busy for this long has better uses for its memory.
	prewarmPatience = 2 * time.Second
)

func (a *adapter) Prewarm(ctx context.Context) error {
	p, _ := a.current()
	if p == nil || len(p.Fingerprints) == 0 || !a.env.Persist {
		return nil
	}
	a.server.mu.Lock()
	a.prewarmed = nil
	a.server.mu.Unlock()
	var tokens int
	var bytes int64
	for _, chain := range a.likeliest(p.Fingerprints[0]) {
		if p.Snapshots {
			resumable := snapshots.Find(a.env.Store, chain).Tokens
			if resumable == 0 {
				continue
			}
			// A draft model needs the block after it.
			chain.Tokens = chain.Tokens[:min(len(chain.Tokens), resumable+chain.BlockTokens)]
		}
		first := tokens == 0
		tokens, bytes = tokens+len(chain.Tokens), bytes+a.env.Store.Match(chain).Bytes()
		if !first && (bytes > maxPrewarmBytes || p.Capacity > 0 && tokens > p.Capacity/2) || !a.awaitIdle(ctx) {
			break
		}
		if first {
			a.rehearse(ctx)
		}
		// Listed first, because a request may overtake the errand's reply.
		entry := &prewarmedChain{Chain: chain}
		a.server.mu.Lock()
		a.prewarmed = append(a.prewarmed, entry)
		a.server.mu.Unlock()
		reuse, err := a.errand(ctx, errandPrewarm, chain)
		if reuse.Restored == 0 { // the engine had it, or could not take it
			a.server.mu.Lock()
			entry.claimed = len(chain.Tokens)
			a.server.mu.Unlock()
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

// rehearse pays what only an engine's first chat costs, such as compiling the template. A model may have none, so it may fail.
func (a *adapter) rehearse(ctx context.Context) {
	model, err := a.dialect.Model(ctx)
	if err != nil {
		return
	}
	t := a.newTurn(cache.Namespace{Tenant: checkTenant})
	t.ticket.Errand, t.ticket.NoStore = errandRehearse, true
	_, _, _ = a.exchange(ctx, t, "/v1/chat/completions", map[string]any{
		"model": model, "messages": []map[string]string{{"role": "user", "content": "."}}, "max_tokens": 1, "stream": true,
	})
}

// likeliest takes each namespace's latest chain before any namespace's second.
func (a *adapter) likeliest(fingerprint string) (chains []cache.Chain) {
	var recent [][]cache.Chain
	for _, space := range a.env.Store.Namespaces(fingerprint) {
		// An errand names the base model, so it cannot load an adapter's KV.
		if space.Tenant != checkTenant && snapshots.Owner(space).Variant() == "" && len(recent) < 2*maxPrewarmChains {
			recent = append(recent, a.env.Store.Recent(space, maxPrewarmChains))
		}
	}
	for rank := range maxPrewarmChains {
		for _, ofSpace := range recent {
			if rank >= len(ofSpace) || len(chains) == maxPrewarmChains {
				continue
			}
			chain := asText(ofSpace[rank])
			chain.Namespace = snapshots.Owner(chain.Namespace)
			// One conversation is listed twice: for its rows, and for its snapshots.
			listed := slices.ContainsFunc(chains, func(other cache.Chain) bool {
				return other.Namespace == chain.Namespace && cache.SharedTokens(other.Tokens, chain.Tokens)*10 >= len(chain.Tokens)*9
			})
			if !listed && len(chain.Tokens) >= minGainTokens {
				chains = append(chains, chain)
			}
		}
	}
	return chains
}

// asText ends a chain before its first image, which negative tokens stand for and no errand can carry.
func asText(chain cache.Chain) cache.Chain {
	if image := slices.IndexFunc(chain.Tokens, func(token int32) bool { return token < 0 }); image >= 0 {
		chain.Tokens = chain.Tokens[:image]
	}
	return chain
}

func (a *adapter) awaitIdle(ctx context.Context) bool {
	for deadline := time.Now().Add(prewarmPatience); time.Now().Before(deadline); {
		a.server.mu.Lock()
		idle := a.active == 0
		a.server.mu.Unlock()
		if idle || backend.Sleep(ctx, pollEvery) != nil {
			return idle
		}
	}
	return false
}

// prewarmed lists the chains that are in the engine's memory thanks to the store.
type prewarmed []*prewarmedChain

type prewarmedChain struct {
	cache.Chain
	claimed int // tokens that have had their first hit
}

// claim returns how many of a prompt's have tokens in memory get their first hit since prewarming.
func (p *prewarmed) claim(prompt cache.Chain, have int) (restored int) {
	for _, entry := range *p {
		a, b := entry.Namespace, prompt.Namespace
		shared := cache.SharedTokens(entry.Tokens, prompt.Tokens)
		if a.Fingerprint != b.Fingerprint || a.Tenant != b.Tenant || a.Salt != b.Salt || shared < minGainTokens {
			continue
		}
		restored = max(restored, min(shared, have)-entry.claimed)
		entry.claimed = max(entry.claimed, shared)
	}
	// What is left of a chain may be only its old reply's tail, which is no reason to call a later hit the disk's.
	*p = slices.DeleteFunc(*p, func(entry *prewarmedChain) bool { return entry.claimed >= len(entry.Tokens)*9/10 })
	return restored
}
