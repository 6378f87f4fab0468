package llamacpp

import (
	"context"
	"encoding/binary"
	"slices"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache"
)

// prewarm fills the empty slots of a fresh engine with the latest chains, until a request comes.
func (r *run) prewarm(ctx context.Context) error {
	if !r.storing || !r.fresh {
		return nil
	}
	room := r.props.context * len(r.slots)
	if l := r.profile.Layout; l == nil || l.Streams == 1 {
		room = r.props.context // the slots may share one cache
	}
	free := len(r.slots)
	for _, ns := range r.env.Store.Namespaces(r.identity.Fingerprint) {
		for _, c := range r.env.Store.Recent(ns, free) {
			if len(c.Tokens) >= min(room, r.props.context) {
				continue
			}
			err := r.withSavedSlots(ctx, func() error { return r.prewarmOne(ctx, c, free == len(r.slots)) })
			if err != nil || r.asked.Load() {
				return err
			}
			room, free = room-len(c.Tokens), free-1
		}
	}
	return nil
}

func (r *run) prewarmOne(ctx context.Context, c cache.Chain, first bool) error {
	if r.asked.Load() || len(r.idleSlots()) == 0 {
		return nil
	}
	at, src := r.spareSlot(), storedSource(r.env.Store, r.profile.Layout, c)
	if r.slots[at].held != nil || src.tokens == 0 {
		return nil
	}
	owner, tokens := scope{Tenant: c.Namespace.Tenant, Salt: c.Namespace.Salt}, c.Tokens[:src.tokens]
	r.noteOwner(owner)
	err := r.restore(ctx, at, src, &holding{scope: owner, tokens: tokens, cuts: r.recallCuts(tokens)})
	if err == nil && first && !r.snapshots() && !r.asked.Load() {
		err = r.warmUp(ctx, at, tokens)
	}
	return r.missUnlessGone(ctx, "prewarm", err)
}

// warmUp pays what an engine's first request does beside the prompt: it renders the
// chat template once, and has the slot's last token computed again at this depth.
// Only the first slot gets it, because a task may move the others out.
func (r *run) warmUp(ctx context.Context, at int, tokens []int32) error {
	_, _ = r.server.tokenizeChat(ctx, []byte(`{"messages":[{"role":"user","content":"."}]}`)) // a model may have no template
	if _, err := r.server.prefill(ctx, at, tokens, true); err != nil {
		return err
	}
	return r.ownTask(ctx, at)
}

// A note pairs the latest saved chains with their prompts' last cuts, so that a
// prewarmed slot is recognised without tokenizing, as any other memory hit is.
const (
	pairBytes = 16
	maxPairs  = 32
)

func chainSum(tokens []int32) uint64 {
	packed, _ := binary.Append(nil, le, tokens) // a fixed-size type
	return xxhash.Sum64(packed)
}

func (r *run) pairsKey() string { return r.noteKey("cuts") }

func (r *run) rememberCuts(h *holding) {
	if len(h.cuts) == 0 {
		return
	}
	history := r.env.Store.History()
	pairs := le.AppendUint64(le.AppendUint64(nil, chainSum(h.tokens)), h.cuts[len(h.cuts)-1].Key)
	pairs = append(pairs, history.Note(r.pairsKey())...)
	history.SetNote(r.pairsKey(), pairs[:min(len(pairs), maxPairs*pairBytes)])
	history.AfterCommit(r.env.Store.Pend())
}

func (r *run) recallCuts(tokens []int32) []cache.Cut {
	history, sum := r.env.Store.History(), chainSum(tokens)
	for pair := range slices.Chunk(history.Note(r.pairsKey()), pairBytes) {
		if len(pair) < pairBytes || le.Uint64(pair) != sum {
			continue
		}
		for _, s := range history.Latest(4 * maxPairs) {
			if s.Cuts[len(s.Cuts)-1].Key == le.Uint64(pair[8:]) {
				return s.Cuts
			}
		}
	}
	return nil
}
