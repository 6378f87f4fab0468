package plugin

import (
	"context"
	"slices"
	"time"

	"rekindle/backend"
	"rekindle/backend/internal/ahead"
	"rekindle/backend/internal/cost"
	"rekindle/cache"
)

const (
	maxPrewarmChains = 4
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
	return ahead.Prewarm(ctx, a.env.Store, ahead.Engine{
		Fingerprints: a.storedUnder(p.Fingerprints[0]), Prefixes: maxPrewarmChains, Tokens: p.Capacity / 2,
		Usable: ofBaseModel,
		Idle:   a.awaitIdle,
		Load: func(ctx context.Context, chain cache.Chain, first bool) (int, error) {
			chain.Namespace.Fingerprint = p.Fingerprints[0] // as requests name it
			return a.prewarmOne(ctx, chain, p.Snapshots, first)
		},
	})
}

func (a *adapter) prewarmOne(ctx context.Context, chain cache.Chain, needsSnapshot, first bool) (int, error) {
	if needsSnapshot {
		resumable := a.findSnapshot(chain).Tokens
		if resumable == 0 {
			return 0, nil
		}
		// A draft model needs the block after it.
		chain.Tokens = chain.Tokens[:min(len(chain.Tokens), resumable+chain.BlockTokens)]
	}
	if first {
		a.rehearse(ctx)
	}
	// Listed first, because a client's request may overtake the reply to this one.
	entry := &prewarmedChain{Chain: chain}
	a.server.mu.Lock()
	a.prewarmed = append(a.prewarmed, entry)
	a.server.mu.Unlock()
	reuse, err := a.sendInternal(ctx, internalPrewarm, chain)
	if reuse.Restored == 0 { // the engine had it, or could not take it
		a.server.mu.Lock()
		entry.claimed = len(chain.Tokens)
		a.server.mu.Unlock()
	}
	return len(chain.Tokens), err
}

// rehearse pays what only an engine's first chat costs, such as compiling the template. A model may have none, so it may fail.
func (a *adapter) rehearse(ctx context.Context) {
	model, err := a.dialect.Model(ctx)
	if err != nil {
		return
	}
	req := a.newRequest(cache.Namespace{Tenant: checkTenant})
	req.ticket.Errand, req.ticket.NoStore = internalRehearse, true
	_, _, _ = a.exchange(ctx, req, "/v1/chat/completions", map[string]any{
		"model": model, "messages": []map[string]string{{"role": "user", "content": "."}}, "max_tokens": 1, "stream": true,
	})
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
		if a.Fingerprint != b.Fingerprint || a.Tenant != b.Tenant || a.Salt != b.Salt || shared < cost.MinGain {
			continue
		}
		restored = max(restored, min(shared, have)-entry.claimed)
		entry.claimed = max(entry.claimed, shared)
	}
	// What is left of a chain may be only its old reply's tail, which is no reason to call a later hit the disk's.
	*p = slices.DeleteFunc(*p, func(entry *prewarmedChain) bool { return entry.claimed >= len(entry.Tokens)*9/10 })
	return restored
}
