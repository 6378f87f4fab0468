package llamacpp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/backend"
	"rekindle/cache"
)

// A prompt that no client has sent yet is computed in small steps. Each holds the gate while it runs, so a
// request that comes meanwhile waits for that step alone, and then finds its work in an idle slot.

var errNotIdle = errors.New("the engine is in use by another client or conversation")

// Prefill implements backend.Adapter.
func (a *adapter) Prefill(ctx context.Context, outgoing backend.Request, fingerprint string) (backend.Prefill, error) {
	runs := a.runs(ctx)
	at := slices.IndexFunc(runs, func(r *run) bool { return r.storing && r.identity.Fingerprint == fingerprint })
	if at < 0 {
		return backend.Prefill{}, nil
	}
	r := runs[at]
	release, err := a.router.use(ctx, r.server.model)
	if err != nil {
		return backend.Prefill{}, err
	}
	defer release()

	work := &aheadWork{req: newRequest(r, &outgoing)}
	if err := r.renderUpToStandIn(ctx, work.req); err != nil || len(work.req.tokens) == 0 {
		return backend.Prefill{}, err
	}
	for err == nil && work.To < len(work.req.tokens) {
		err = r.withSavedSlots(ctx, func() error { return r.stepAhead(ctx, work) })
	}
	return work.Prefill, err
}

type aheadWork struct {
	backend.Prefill
	req      *request
	replaces *holding // what the slot held before the first step
}

// renderUpToStandIn leaves req without tokens if steps cannot compute it. They take no images.
func (r *run) renderUpToStandIn(ctx context.Context, req *request) error {
	if err := r.render(ctx, req); err != nil {
		return err
	}
	texts := req.rendering.Load().texts
	if len(texts) != 1 || req.oversized() || req.afresh {
		return nil
	}
	chat := req.body
	last := fmt.Sprintf("messages.%d.content", gjson.GetBytes(chat, "messages.#").Int()-1)
	chat, _ = sjson.SetBytes(chat, last, "\u2063") // the engine refuses what is left of a failure
	other, err := r.renderChat(ctx, chat)
	if len(other.texts) == 1 {
		req.tokens = texts[0][:cache.SharedTokens(texts[0], other.texts[0])]
	}
	return err
}

// follows reports whether a slot holds the turn before req, or what has been computed ahead in its place.
func (req *request) follows(h *holding) bool {
	if h == nil || h.scope != req.scope {
		return false
	}
	cuts := cmp.Or(h.replaces, h).cuts
	return len(cuts) > 0 && cache.SharedHashes(cuts, req.cuts) == len(cuts)
}

// bringBackAhead is for a conversation that another request has moved out of its slot. It must be quick
// to load, and so must whatever it moves out in turn, since that one's next request may come first.
func (r *run) bringBackAhead(ctx context.Context, req *request, c choice) (choice, error) {
	moved := len(req.tokens)
	for _, at := range []int{c.slot, r.spareSlot()} {
		if h := r.slots[at].held; h != nil {
			stored := r.bestSource(h.scope, prompt{tokens: h.tokens, partial: true}).tokens
			if len(h.tokens)-stored > cache.DefaultBlockTokens {
				return c, errNotIdle
			}
			moved = max(moved, len(req.tokens)+stored)
		}
	}
	if !r.rates.LoadsWithinBatch(moved) {
		return c, errNotIdle
	}
	c, _, err := r.restoreFor(ctx, req, c, r.bestSource(req.scope, req.prompt))
	return c, err
}

// stepAhead computes one small batch. The caller holds the gate.
func (r *run) stepAhead(ctx context.Context, work *aheadWork) error {
	req, first := work.req, work.To == 0
	if len(r.idleSlots()) < len(r.slots) {
		return errNotIdle
	}
	c := r.choose(req, req.chosenSlot())
	var err error
	if first && !req.follows(r.slots[c.slot].held) {
		if c, err = r.bringBackAhead(ctx, req, c); err != nil {
			return err
		}
	}
	if first {
		work.From, work.To, work.replaces = c.have, c.have, c.from
		if c.from != nil && c.from.replaces != nil { // this goes on from work that was interrupted
			work.replaces = c.from.replaces
		}
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case c.have < work.To:
		return errNotIdle
	case first && len(req.tokens)-c.have < trivialTokens || r.misleads(c.from, req):
		work.From, work.To = len(req.tokens), len(req.tokens)
		return nil
	}
	stop := c.have + r.rates.SmallBatch()
	if len(req.tokens)-stop < nearTokens {
		stop = len(req.tokens)
	}
	run, err := r.launchStep(ctx, req, c, stop)
	if err != nil {
		return err
	}
	// Only the last step is saved: a request that comes earlier must not wait for a copy of the slot.
	step := req.step
	req.step, step.store, step.replaces = nil, req.store && stop == len(req.tokens), work.replaces
	if stop == len(req.tokens) {
		step.cuts = req.cuts
	}
	ctx, cancel := detached(ctx)
	defer cancel()
	if err := errors.Join(run(ctx), r.observe(ctx)); err != nil {
		return err
	}
	if step.failed() {
		return errors.New("the engine refused a step")
	}
	work.To = stop
	return nil
}
