package llamacpp

import (
	"context"
	"slices"

	"rekindle/backend/internal/ahead"
	"rekindle/cache"
)

// prewarm fills the empty slots of a fresh engine with the latest chains, until a request comes.
func (r *run) prewarm(ctx context.Context) error {
	if !r.storing || !r.fresh {
		return nil
	}
	room := r.props.context * len(r.slots)
	if l := r.profile.Rows; l == nil || l.Streams == 1 {
		room = r.props.context // the slots may share one cache
	}
	return ahead.Prewarm(ctx, r.env.Store, ahead.Engine{
		Fingerprints: r.fingerprints, Prefixes: len(r.slots), Tokens: room - 1,
		Usable: func(ns cache.Namespace) bool {
			return slices.ContainsFunc(r.restoreForms, func(f form) bool { return f.variant == ns.Variant() })
		},
		Idle: func(context.Context) bool { return !r.asked.Load() },
		Load: func(ctx context.Context, c cache.Chain, first bool) (loaded int, err error) {
			err = r.withSavedSlots(ctx, func() (err error) {
				loaded, err = r.prewarmOne(ctx, c, first)
				return err
			})
			return loaded, err
		},
	})
}

// prewarmOne returns how many tokens it has loaded.
func (r *run) prewarmOne(ctx context.Context, c cache.Chain, first bool) (int, error) {
	if r.asked.Load() || len(r.idleSlots()) == 0 || len(c.Tokens) >= r.props.context {
		return 0, nil
	}
	owner, p := scope{Tenant: c.Namespace.Tenant, Salt: c.Namespace.WithVariant("").Salt}, prompt{tokens: c.Tokens, partial: true}
	at, src := r.spareSlot(), r.bestSource(owner, p)
	content := &holding{scope: owner, tokens: p.tokens[:src.tokens]}
	loaded := slices.ContainsFunc(r.slots, func(s slot) bool { return s.held != nil && s.held.scope == owner && begins(s.held, content) })
	if r.slots[at].held != nil || src.tokens == 0 || loaded {
		return 0, nil
	}
	r.noteOwner(owner)
	content.cuts = r.recallCuts(content)
	err := r.restore(ctx, at, src, &request{}, content)
	if err == nil && first && !r.stateful() && !r.asked.Load() {
		err = r.warmUp(ctx, at, content.tokens)
	}
	return src.tokens, r.missUnlessGone(ctx, "prewarm", err)
}

// warmUp pays what an engine's first request does beside the prompt: it renders the
// chat template once, and has the slot's last token computed again at this depth.
// Only the first slot gets it, because a task may move the others out.
func (r *run) warmUp(ctx context.Context, at int, tokens []int32) error {
	_, _ = r.renderChat(ctx, []byte(`{"messages":[{"role":"user","content":"."}]}`)) // a model may have no template
	if _, err := r.server.prefill(ctx, at, tokens, true); err != nil {
		return err
	}
	return r.ownTask(ctx, at)
}
