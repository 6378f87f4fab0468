package llamacpp

import (
	"context"
	"errors"
	"slices"
	"time"

	"rekindle/cache"
)

const firstPoll = 10 * time.Millisecond

// detour is what a request must do outside the gate before it tries again. Whatever
// takes time in proportion to a prompt is one, so that it holds up no other request.
type detour func(context.Context) error

// admit readies a slot for req. When it returns, req is the next task that the engine gets.
func (r *run) admit(ctx context.Context, req *request) error {
	r.asked.Store(true)
	r.waiting.Store(req, true)
	defer func() {
		r.waiting.Delete(req)
		close(req.decided)
		signal(r.slotFreed)
	}()
	for next, err := r.glance(ctx, req); ; next, err = r.tryAdmit(ctx, req) {
		if next == nil || err != nil {
			return err
		}
		if err := next(ctx); err != nil {
			return err
		}
	}
}

// glance has req tokenized before it queues, unless that is likely to be needless.
func (r *run) glance(ctx context.Context, req *request) (detour, error) {
	if err := r.enter(ctx); err != nil {
		return nil, err
	}
	defer r.leave()
	r.noteScope(req)
	needsTokens := (r.storing || r.profile.Mixed) && r.props.hasSlots && r.nearSlot(req, r.allSlots()) == anySlot
	if needsTokens && len(r.idleSlots()) > 0 {
		_, shared := r.lastTurn(req)
		needsTokens = shared == 0
	}
	return func(ctx context.Context) error {
		if needsTokens {
			return r.render(ctx, req)
		}
		return nil
	}, nil
}

func (r *run) tryAdmit(ctx context.Context, req *request) (next detour, err error) {
	if !r.props.hasSlots {
		return nil, r.admitBlind(ctx, req)
	}
	if err := r.enterWhenFree(ctx, req); err != nil {
		return nil, err
	}
	defer r.leave()
	if r.adapters != "" { // their scales can change at any time, and leave the slots as they were
		if err := r.verify(ctx); err != nil {
			return nil, err
		}
	}
	if req.oversized() {
		return nil, r.setAside(ctx, req)
	}
	if req.step != nil {
		return r.resume(ctx, req)
	}
	near := r.nearSlot(req, r.idleSlots())
	if err := r.copyOutFinished(ctx, req.continues); err != nil {
		return nil, err
	}
	switch {
	case near != anySlot && r.slots[near].held != nil:
		r.placeNear(req, near)
	case !r.storing && !r.profile.Mixed:
	case req.rendering.Load() == nil:
		placed, err := r.restoreLastTurn(ctx, req)
		if !placed {
			return func(ctx context.Context) error { return r.render(ctx, req) }, err
		}
	default:
		return r.place(ctx, req)
	}
	r.launch(req)
	return nil, nil
}

// launch makes req the task to look out for.
func (r *run) launch(req *request) {
	req.restoring = req.reuse.Took
	req.admitted, req.since, req.outgoing = time.Now(), time.Now(), nil
	r.launching = req
}

// setAside sends a prompt on that the engine will spend long on tokenizing, and then refuse. Nothing waits for its task.
func (r *run) setAside(ctx context.Context, req *request) error {
	req.store = false
	if err := r.copyOutFinished(ctx, nil); err != nil {
		return err
	}
	if r.profile.Mixed {
		// Its task may load another tenant's prompt into a slot, so which one must be known, and no request may get it meanwhile.
		at := r.spareSlot()
		if err := r.isolate(ctx, req, at, false); err != nil {
			return err
		}
		if !req.pinned || len(r.slots) == 1 {
			r.launch(req)
			return nil
		}
		r.slots[at].held, r.slots[at].reserved = nil, req.finished
	}
	req.admitted, req.outgoing = time.Now(), nil
	return nil
}

// admitBlind serves an engine that hides its slots.
func (r *run) admitBlind(ctx context.Context, req *request) error {
	if err := r.enter(ctx); err != nil {
		return err
	}
	defer r.leave()
	if err := r.isolateBlind(ctx, req); err != nil {
		return err
	}
	req.admitted = time.Now()
	return r.verify(ctx)
}

// enterWhenFree takes the gate once there is a slot for req. Requests queue here, in order,
// and not in the engine, where the next task would destroy a slot the moment it finished.
func (r *run) enterWhenFree(ctx context.Context, req *request) error {
	// After a step it has a slot reserved. If it insists on one slot, it must not keep others from the rest.
	if req.step == nil && req.asksFor < 0 {
		if err := r.line.Lock(ctx); err != nil {
			return err
		}
		defer r.line.Unlock()
	}
	for pause := firstPoll; ; {
		if err := r.enter(ctx); err != nil {
			return err
		}
		err := r.observe(ctx)
		if err == nil && r.hasSlotFor(req) {
			return nil
		}
		r.leave()
		if err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-r.slotFreed:
			pause = firstPoll
		case <-time.After(pause):
			pause = longer(pause)
		}
	}
}

func (r *run) hasSlotFor(req *request) bool {
	for i := range r.slots {
		if s := &r.slots[i]; s.reserved == req.decided {
			s.reserved, s.betweenSteps = nil, false
		}
	}
	// A request between two steps of its prefill is about to come back, and any other task would move its work out.
	inTheWay := func(s slot) bool { return s.isReserved() && s.betweenSteps && (!s.busy || r.stepsRunAlone()) }
	if req.step == nil && slices.ContainsFunc(r.slots, inTheWay) {
		return false
	}
	idle, chosen := r.idleSlots(), req.chosenSlot()
	return len(idle) > 0 && (chosen == anySlot || slices.Contains(idle, chosen))
}

// missUnlessGone counts a failure as the cache's, unless the request or the engine has gone.
func (r *run) missUnlessGone(ctx context.Context, step string, err error) error {
	switch {
	case err == nil || errors.Is(err, errRunEnded):
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	}
	if gone := r.verify(ctx); gone != nil {
		return gone
	}
	if !cache.AlreadyCounted(err) && !errors.Is(err, errTooLong) {
		r.env.Store.Failed(step, err)
	}
	return nil
}
