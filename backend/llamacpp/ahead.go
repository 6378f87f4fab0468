package llamacpp

import (
	"context"
	"slices"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/prompt"
)

// A prompt that no client has sent yet is computed in small steps. A request that
// comes meanwhile waits for the current step alone, and then finds its work in an idle slot.

func (a *adapter) Prefill(ctx context.Context, outgoing backend.Request, fingerprint string) (backend.Prefill, error) {
	runs := a.runs()
	at := slices.IndexFunc(runs, func(r *run) bool { return r.storing && r.identity.Fingerprint == fingerprint })
	if at < 0 {
		return backend.Prefill{}, nil
	}
	r := runs[at]
	release, err := a.router.use(ctx, r.server.Model)
	if err != nil {
		return backend.Prefill{}, err
	}
	defer release()
	req := newRequest(r, outgoing, func() {})
	req.Ahead, req.Tasks = true, 1
	tokens, err := r.readUpToStandIn(ctx, req)
	if err != nil || tokens == 0 {
		return backend.Prefill{}, err
	}
	work := r.newAdmission(req)
	defer work.close()
	return work.computeAhead(ctx, tokens)
}

// readUpToStandIn returns how many tokens there are to compute. Steps take no images.
func (r *run) readUpToStandIn(ctx context.Context, req *request) (int, error) {
	rendered, err := req.render(ctx)
	if err != nil || req.oversized() || req.Afresh || req.unnamed {
		return 0, err
	}
	end, err := r.reader.LastTextStart(ctx, req.readerScope(), req.outgoing.Body, rendered.Leading())
	req.tokens.Store(&prompt.Prompt{Tokens: rendered.Leading()[:end], Partial: true})
	return end, err
}

func (a *admission) computeAhead(ctx context.Context, tokens int) (done backend.Prefill, err error) {
	r := a.run
	for done.To < tokens {
		plan, err := a.awaitLaunch(ctx)
		if err != nil {
			return done, err
		}
		first := done.To == 0
		if first {
			done = backend.Prefill{From: plan.Have, To: plan.Have}
		}
		stop := plan.Have + r.rates.SmallBatch()
		if a.req.Recomputes && r.hasLargeCheckpoints() {
			stop = plan.Have + r.engine.MicroBatch
		}
		if tokens-stop < placement.NearTokens {
			stop = tokens
		}
		var t *turn
		switch {
		case ctx.Err() != nil:
			err = ctx.Err()
		case plan.Have < done.To:
			err = backend.ErrNotIdle
		case first && !a.req.Recomputes && tokens-plan.Have < placement.TrivialTokens:
			done = backend.Prefill{From: tokens, To: tokens}
		default:
			t, err = a.launch(ctx, plan, stop)
		}
		if r.unlock(); t == nil {
			return done, err
		}
		step, cancel := client.Detached(ctx)
		err = a.runStep(step, t)
		if cancel(); err != nil {
			return done, err
		}
		done.To = stop
	}
	return done, nil
}

// leavesEngineIdle reports whether work ahead may carry a plan out. It must be quick to load, and so must
// whatever it moves out in turn, since that conversation's next request may come first. The caller holds the gate.
func (a *admission) leavesEngineIdle(plan placement.Plan) bool {
	r := a.run
	state := r.state()
	if plan.Action == placement.Wait || plan.Action == placement.Copy && plan.Prefix == 0 && plan.Whole == nil {
		return !slices.ContainsFunc(state.Slots, func(s placement.Slot) bool { return s.Busy && !s.Ahead })
	}
	if plan.Slot == placement.NoSlot || len(state.Idle()) < len(state.Slots) {
		return false
	}
	moved := 0
	if plan.Action != placement.Launch {
		moved = plan.Have
	}
	s := state.Slots[plan.Slot]
	if h := s.Holding; h != nil && h != plan.From || h != nil && plan.Action != placement.Launch {
		switch {
		case a.req.Recomputes && (h.Recomputed || h.Length < placement.TrivialTokens): // nobody is about to continue it
		case s.Kept == placement.Nowhere && !s.Unsaved:
			return false
		default:
			moved += h.Length
		}
	}
	return a.req.rested || r.rates.LoadsWithinBatch(moved)
}
