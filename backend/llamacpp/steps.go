package llamacpp

import (
	"context"
	"time"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/prompt"
	"rekindle/cache"
)

// A step that turns out to have been wasted is not tried again for this long.
const stepsPause = 10 * time.Minute

// nextStop is where the next step of the prefill ends, or 0 if the rest is for the request itself. The caller holds the gate.
func (a *admission) nextStop(ctx context.Context, plan placement.Plan) int {
	r, req := a.run, a.req
	known := req.forPlacement()
	if !req.store || req.Afresh || known.Guessed || known.Oversized || len(known.Tokens) == 0 {
		return 0
	}
	if a.steps == nil {
		steps := r.engine.Steps(known, plan, a.landmarks(ctx, known))
		// A client that watches the progress of its prefill must see all of it.
		if req.fields["return_progress"].Bool() || time.Since(time.Unix(0, r.stepWasted.Load())) < stepsPause {
			steps.Stops = nil
		}
		a.steps = &steps
	}
	return a.steps.Next(known, plan)
}

func (a *admission) landmarks(ctx context.Context, known placement.Request) placement.Landmarks {
	r, req := a.run, a.req
	none, sizes := func() int { return 0 }, r.profile.Sizes
	marks := placement.Landmarks{
		SystemEnd: none, LastUserStart: none, Seen: a.source.Seen, Shared: a.sharedWithWaiting(ctx), Opening: req.outgoing.Opening,
		StateBytes: sizes.StateBytes(r.engine.Window), TokenBytes: sizes.Token,
	}
	switch chat := req.outgoing.Body; {
	case !r.engine.Stateful:
	case req.kind == prompt.Infill:
		marks.SystemEnd = func() int { return r.reader.ExtraEnd(*req.rendering.Load()) }
	case req.kind == prompt.Chat:
		marks.SystemEnd = func() int { return r.reader.SystemEnd(ctx, req.readerScope(), chat, known.Tokens) }
		marks.LastUserStart = func() int { return r.reader.LastUserStart(ctx, req.readerScope(), chat, known.Tokens) }
		if !known.Partial {
			marks.Tail = r.reader.TemplateTail(ctx, req.readerScope(), chat)
		}
	}
	return marks
}

// sharedWithWaiting is how much of the prompt another request needs, which should not have to wait for this one's reply to end.
func (a *admission) sharedWithWaiting(ctx context.Context) int {
	r, req := a.run, a.req
	other := r.queue.closestTo(req)
	if other == nil || len(r.slots) == 1 && !r.engine.Stateful {
		return 0
	}
	// Tokenizing a much longer prompt would keep this one waiting for too long.
	if other.rendering.Load() == nil && cache.PrefixBytes(other.Hashes) > 2*cache.PrefixBytes(req.Hashes) {
		return 0
	}
	rendered, _ := other.render(ctx) // after a failure, nothing is shared
	return cache.SharedTokens(req.forPlacement().Tokens, rendered.Leading())
}

// runStep has the engine compute a step. Other requests go on meanwhile, as they would on the bare engine.
func (a *admission) runStep(ctx context.Context, t *turn) error {
	r, req := a.run, a.req
	r.queue.update(req, func(w *waiter) { w.doing, w.stepping = away, true })
	r.changes.notify()
	reply, err := r.server.Complete(ctx, req.task(req.forPlacement().Tokens[:t.stop], t.plan))
	outcome := backend.NoCounts
	if err == nil {
		outcome = backend.Outcome{Complete: true, PromptTokens: t.stop, CachedTokens: int(reply.Get("timings.cache_n").Int()), Prefill: client.Millis(reply.Get("timings.prompt_ms"))}
		a.prefilled, a.prefillTook = min(t.stop, a.prefilled+t.stop-outcome.CachedTokens), a.prefillTook+outcome.Prefill
		// A checkpoint stays in the slot, so its copy can wait until the reply has ended, unless others need it now.
		if !req.Ahead && (r.engine.Stateful && !r.engine.Checkpoints || a.sharedWithWaiting(ctx)-t.plan.Have >= placement.SharedPrefill) {
			t.unsaved.hurry()
		}
	}
	r.queue.set(req, ready) // before the slot is seen to be free
	t.Finish(outcome)
	if client.Refused(err) && !req.Ahead {
		a.steps.Stops = nil // the request itself will get the engine's answer
		return nil
	}
	return err
}
