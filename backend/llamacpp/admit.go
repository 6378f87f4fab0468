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

// admit readies a slot for t. When it returns, t is the next task that the engine gets.
func (r *run) admit(ctx context.Context, t *turn) error {
	r.asked.Store(true)
	r.waiting.Store(t, true)
	defer func() {
		r.waiting.Delete(t)
		close(t.decided)
		signal(r.slotFreed)
	}()
	for next, err := r.glance(ctx, t); ; next, err = r.tryAdmit(ctx, t) {
		if next == nil || err != nil {
			return err
		}
		if err := next(ctx); err != nil {
			return err
		}
	}
}

// glance has t tokenized before it queues, unless that is likely to be needless.
func (r *run) glance(ctx context.Context, t *turn) (detour, error) {
	if err := r.enter(ctx); err != nil {
		return nil, err
	}
	defer r.leave()
	r.noteScope(t)
	needsTokens := (r.storing || r.profile.Mixed) && r.props.hasSlots && r.nearSlot(t, r.allSlots()) == anySlot
	return func(ctx context.Context) error {
		if needsTokens {
			return r.render(ctx, t)
		}
		return nil
	}, nil
}

func (r *run) tryAdmit(ctx context.Context, t *turn) (next detour, err error) {
	if !r.props.hasSlots {
		return nil, r.admitBlind(ctx, t)
	}
	if err := r.enterWhenFree(ctx, t); err != nil {
		return nil, err
	}
	defer r.leave()
	if r.adapters != "" { // their scales can change at any time, and leave the slots as they were
		if err := r.verify(ctx); err != nil {
			return nil, err
		}
	}
	if t.oversized() {
		return nil, r.setAside(ctx, t)
	}
	if t.step != nil {
		return r.resume(ctx, t)
	}
	near := r.nearSlot(t, r.idleSlots())
	if err := r.copyOutFinished(ctx, t.continues); err != nil {
		return nil, err
	}
	switch {
	case near != anySlot && r.slots[near].held != nil:
		r.placeNear(t, near)
	case !r.storing && !r.profile.Mixed:
	case t.rendering.Load() == nil:
		return func(ctx context.Context) error { return r.render(ctx, t) }, nil
	default:
		return r.place(ctx, t)
	}
	r.launch(t)
	return nil, nil
}

// launch makes t the task to look out for.
func (r *run) launch(t *turn) {
	t.req.Restoring, t.req.Prefilled, t.req.PrefillTook = t.reuse.Took, t.prefilled, t.prefillTook
	t.admitted, t.since, t.req = time.Now(), time.Now(), nil
	r.launching = t
}

// setAside sends a prompt on that the engine will spend long on tokenizing, and then refuse. Nothing waits for its task.
func (r *run) setAside(ctx context.Context, t *turn) error {
	t.store = false
	if err := r.copyOutFinished(ctx, nil); err != nil {
		return err
	}
	if r.profile.Mixed {
		// Its task may load another tenant's prompt into a slot, so which one must be known, and no request may get it meanwhile.
		at := r.spareSlot()
		if err := r.isolate(ctx, t, at, false); err != nil {
			return err
		}
		if !t.pinned || len(r.slots) == 1 {
			r.launch(t)
			return nil
		}
		r.slots[at].held, r.slots[at].reserved = nil, t.finished
	}
	t.admitted, t.req = time.Now(), nil
	return nil
}

// admitBlind serves an engine that hides its slots.
func (r *run) admitBlind(ctx context.Context, t *turn) error {
	if err := r.enter(ctx); err != nil {
		return err
	}
	defer r.leave()
	if err := r.isolateBlind(ctx, t); err != nil {
		return err
	}
	t.admitted, t.req.Prefilled, t.req.PrefillTook = time.Now(), t.prefilled, t.prefillTook
	return r.verify(ctx)
}

// enterWhenFree takes the gate once there is a slot for t. Requests queue here, in order,
// and not in the engine, where the next task would destroy a slot the moment it finished.
func (r *run) enterWhenFree(ctx context.Context, t *turn) error {
	// After a step it has a slot reserved. If it insists on one slot, it must not keep others from the rest.
	if t.step == nil && t.asksFor < 0 {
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
		if err == nil && r.hasSlotFor(t) {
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

func (r *run) hasSlotFor(t *turn) bool {
	for i := range r.slots {
		if s := &r.slots[i]; s.reserved == t.decided {
			s.reserved, s.betweenSteps = nil, false
		}
	}
	// A request between two steps of its prefill is about to come back, and any other task would move its work out.
	inTheWay := func(s slot) bool { return s.isReserved() && s.betweenSteps && (!s.busy || r.stepsRunAlone()) }
	if t.step == nil && slices.ContainsFunc(r.slots, inTheWay) {
		return false
	}
	idle, chosen := r.idleSlots(), t.chosenSlot()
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
	if !cache.Counted(err) && !errors.Is(err, errTooLong) {
		r.env.Store.Failed(step, err)
	}
	return nil
}
