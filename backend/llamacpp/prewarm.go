package llamacpp

import (
	"context"
	"slices"

	"rekindle/backend"
	"rekindle/backend/internal/ahead"
	"rekindle/backend/llamacpp/internal/handover"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/prompt"
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/cache"
)

// prewarm fills the empty slots of a fresh engine with the latest chains, until a request comes.
func (r *run) prewarm(ctx context.Context) error {
	if !r.storing || !r.fresh {
		return nil
	}
	room := r.props.Context * len(r.slots)
	if r.engine.SharedPool {
		room = r.props.Context
	}
	var loaded []*placement.Holding
	return ahead.Prewarm(ctx, r.store, ahead.Engine{
		Fingerprints: r.probed.Fingerprints(), Prefixes: len(r.slots), Tokens: room - 1,
		Usable: func(ns cache.Namespace) bool {
			return slices.ContainsFunc(r.probed.RestoreForms(), func(f slotfile.Form) bool { return f.Variant == ns.Variant() })
		},
		Idle: func(context.Context) bool { return !r.asked.Load() },
		Load: func(ctx context.Context, c cache.Chain, first bool) (int, error) {
			scope := placement.Scope{Tenant: c.Namespace.Tenant, Salt: c.Namespace.WithVariant("").Salt}
			src := r.bestSource(scope, prompt.Prompt{Tokens: c.Tokens, Partial: true})
			h := r.engine.Built(scope, c.Tokens[:src.Tokens])
			has := func(other *placement.Holding) bool {
				return other.Scope == scope && cache.SharedTokens(other.Tokens, h.Tokens) == h.Length
			}
			if src.Tokens == 0 || len(c.Tokens) >= r.props.Context || slices.ContainsFunc(loaded, has) {
				return 0, nil
			}
			h.Restored, loaded = true, append(loaded, h)
			r.recallHashes(h)
			return src.Tokens, r.missUnlessGone(ctx, "prewarm", r.prewarmOne(ctx, src, h, first))
		},
	})
}

func (r *run) prewarmOne(ctx context.Context, src handover.Source, h *placement.Holding, first bool) error {
	file, err := r.build(ctx, src, false)
	if err != nil {
		return err
	}
	// Where the first request would move the other slots to the RAM cache, the tier takes those conversations.
	if r.engine.ClearsIdle && !first {
		c, err := file.Keep()
		if err == nil {
			c.Holding = h
			r.folder.Tier.Add(c, false)
		}
		return err
	}
	defer file.Close()
	if err := r.lock(ctx); err != nil {
		return err
	}
	defer r.unlock()
	if err := r.observe(ctx); err != nil {
		return err
	}
	state := r.state()
	if r.asked.Load() || len(state.Idle()) == 0 || state.Slots[state.Spare()].Holding != nil {
		return nil
	}
	at := state.Spare()
	r.noteScope(h.Scope, false)
	if err := r.load(ctx, at, file, h, newRequest(r, backend.Request{}, nil)); err != nil {
		return err
	}
	if first && !r.engine.Stateful && !r.asked.Load() {
		if err := r.warmUp(ctx, at, h); err != nil {
			return err
		}
	}
	r.slots[at].stored = true
	return nil
}

// warmUp pays what an engine's first request does beside the prompt: it renders the
// chat template once, and has the slot's last token computed again at this depth.
func (r *run) warmUp(ctx context.Context, at int, h *placement.Holding) error {
	_, _ = r.server.ApplyTemplate(ctx, []byte(`{"messages":[{"role":"user","content":"."}]}`)) // a model may have no template
	r.slots[at].hold(nil)
	err := r.runAside(ctx, at, func(ctx context.Context) error {
		_, err := r.server.Predict(ctx, at, h.Tokens, true)
		return err
	})
	if err == nil {
		r.slots[at].hold(h)
	}
	return err
}
