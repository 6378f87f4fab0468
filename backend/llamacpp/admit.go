package llamacpp

import (
	"context"
	"slices"
	"time"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/handover"
	"rekindle/backend/llamacpp/internal/placement"
)

// admission is one request's way from its arrival to its launch. It belongs to that request's goroutine.
type admission struct {
	run *run
	req *request

	// What could be restored for it.
	source   handover.Source
	lookedUp int // the tier's version then; -1 to look again
	built    *handover.Ready
	restores int // that were tried

	lookUpTook, buildTook time.Duration

	followed []*turn // whose prefill it has waited for long enough
	steps    *placement.Steps
	launches int

	reuse       backend.Reuse
	prefilled   int // tokens computed in steps, and so outside the request's own time
	prefillTook time.Duration
}

// admit readies a slot for req, and returns what to send.
func (r *run) admit(ctx context.Context, req *request) (backend.Admission, error) {
	if req.worthSplitting() {
		return backend.Admission{}, backend.SplitList{AtOnce: max(len(r.slots)/req.choices(), 1)}
	}
	if req.outgoing.FromStore && r.storing {
		if err := r.forgetPrompt(ctx, req); err != nil {
			return backend.Admission{}, err
		}
	}
	a := r.newAdmission(req)
	defer a.close()
	if needsPlan, reuse, err := a.arrive(ctx); err != nil {
		return backend.Admission{}, err
	} else if !needsPlan {
		return r.model.sendStray(req.outgoing, reuse, r.identity, req.release)
	}
	for {
		plan, err := a.awaitLaunch(ctx)
		if err != nil {
			return backend.Admission{}, err
		}
		t, err := a.launch(ctx, plan, a.nextStop(ctx, plan))
		r.unlock()
		switch {
		case err != nil:
			return backend.Admission{}, err
		case t.stop == 0:
			return backend.Admission{ActiveRequest: t, Body: steer(req.outgoing.Body, plan), Prefilled: a.prefilled, PrefillTook: a.prefillTook, Restoring: a.reuse.Took}, nil
		}
		if err := a.runStep(ctx, t); err != nil {
			return backend.Admission{}, err
		}
	}
}

func (r *run) newAdmission(req *request) *admission {
	r.queue.join(req)
	return &admission{run: r, req: req, lookedUp: -1, reuse: backend.Reuse{Snapshots: r.engine.Stateful}}
}

func (a *admission) close() {
	a.built.Close()
	a.run.queue.leave(a.req)
	a.run.changes.notify()
}

// arrive reports whether the request needs a plan. If not, it says whether the engine may reuse what it has.
// If so, it gets the tokens ready, which takes time in proportion to the prompt and holds up no other request.
func (a *admission) arrive(ctx context.Context) (needsPlan, reuse bool, err error) {
	r, req := a.run, a.req
	if !req.outgoing.Opaque {
		r.asked.Store(true)
	}
	if err := r.lock(ctx); err != nil {
		return false, false, err
	}
	r.noteScope(req.Scope, req.outgoing.NoStore)
	state := r.state()
	r.unlock()

	// With nothing to save and nobody to keep apart, the engine is best left alone.
	if keepsNoKV := r.whyNotSaving.NoText; keepsNoKV || !r.props.HasSlots || !state.MultiScope && (!r.storing || !r.asked.Load()) {
		return false, keepsNoKV || !state.MultiScope, r.verify(ctx)
	}
	if g := r.guess(req, state); g != nil {
		req.guess.Store(g)
		return true, false, nil
	}
	return true, false, req.read(ctx)
}

// awaitLaunch does what placement asks for, until that is the launch. It then returns with the gate held.
func (a *admission) awaitLaunch(ctx context.Context) (placement.Plan, error) {
	r, since := a.run, time.Now()
	for {
		r.queue.set(a.req, ready)
		changed := r.changes.next()
		if !r.queue.isNext(a.req) {
			if err := r.await(ctx, changed, 0); err != nil {
				return placement.Plan{}, err
			}
			continue
		}
		if err := a.lookUp(ctx); err != nil {
			return placement.Plan{}, err
		}
		if err := r.lock(ctx); err != nil {
			return placement.Plan{}, err
		}
		plan, outside, err := a.decide(ctx)
		if err == nil && plan.Action == placement.Launch {
			return plan, nil
		}
		r.unlock()
		if err == nil && outside != nil {
			r.changes.notify()
			err = outside(ctx)
		} else if err == nil {
			err = r.await(ctx, changed, pollAfter(time.Since(since)))
		}
		if err != nil {
			return placement.Plan{}, err
		}
		if isClosed(changed) {
			since = time.Now()
		}
	}
}

// decide carries out as much as can be done inside the gate. Unless the plan is to launch, the caller
// must leave the gate, and then call outside or, if that is nil, wait for a change.
func (a *admission) decide(ctx context.Context) (plan placement.Plan, outside func(context.Context) error, err error) {
	r, req := a.run, a.req
	if !req.Ahead {
		r.dropRecomputedCopies() // the engine answers nothing while it copies
	}
	a.cancelCopyInTheWay()
	if err := r.observe(ctx); err != nil {
		return plan, nil, err
	}
	if r.adapters != "" { // their scales can change at any time, and leave the slots as they were
		if err := r.verify(ctx); err != nil {
			return plan, nil, err
		}
	}
	if !r.queue.isNext(req) || a.lookedUp != r.folder.Tier.Version() {
		return plan, nothing, nil
	}
	if unread := r.unreadTurn(); unread != nil && req.isRead() {
		return plan, unread.req.read, nil
	}
	for {
		switch plan = a.place(r.state()); plan.Action {
		case placement.Refuse:
			return plan, nil, errCannotIsolate
		case placement.Tokenize:
			return plan, a.while(away, a.tokenize), nil
		case placement.Follow:
			return plan, a.while(away, a.follow(r.latestTurn(plan.Slot))), nil
		}
		if req.Ahead && !a.leavesEngineIdle(plan) {
			return plan, nil, backend.ErrNotIdle
		}
		for _, at := range plan.Copy {
			r.requestCopy(at, req.Ahead)
		}
		// A restore is read while the engine copies, and while other requests are admitted.
		if plan.Prefix > 0 && a.built == nil {
			return plan, a.while(building, a.build), nil
		}
		if plan.Action != placement.Restore {
			return plan, nil, nil
		}
		if err := a.restore(ctx, plan); err != nil || a.lookedUp < 0 {
			return placement.Plan{}, nothing, err
		}
	}
}

func nothing(context.Context) error { return nil }

// while lets other requests pass until the request is ready again. The caller holds the gate.
func (a *admission) while(doing activity, do func(context.Context) error) func(context.Context) error {
	a.run.queue.set(a.req, doing)
	return do
}

func (a *admission) place(state placement.State) placement.Plan {
	r, req := a.run, a.req.forPlacement()
	for at := range r.slots {
		if slices.Contains(a.followed, r.latestTurn(at)) {
			req.Followed = append(req.Followed, at)
		}
	}
	sources := placement.Sources{Prefix: a.source.Tokens, WorthLoading: r.rates.WorthLoading}
	if a.restores < maxRestores {
		for _, c := range r.folder.Tier.Whole(req.Scope) {
			sources.Whole = append(sources.Whole, c.Holding)
		}
	}
	return state.Place(req, sources)
}

func (a *admission) tokenize(ctx context.Context) error {
	a.lookedUp = -1
	a.built.Close()
	a.built = nil
	return a.req.read(ctx)
}

// latestTurn is the one that a slot has, or is about to get.
func (r *run) latestTurn(at int) *turn {
	if t := r.slots[at].coming; t != nil {
		return t
	}
	return r.slots[at].turn
}

// unreadTurn is an ended turn that was sent on a guess. Only its tokens show whether another request extends it.
func (r *run) unreadTurn() *turn {
	for _, s := range r.slots {
		if t := s.turn; t != nil && isClosed(t.ended) && !t.req.isRead() && s.copying == nil {
			return t
		}
	}
	return nil
}

// follow waits for a task that is computing much of what the request needs. A slot can be copied only when
// its reply has ended, so it gives up once that has taken as long again as the prefill that it would save.
func (a *admission) follow(leader *turn) func(context.Context) error {
	r := a.run
	return func(ctx context.Context) error {
		for since := time.Now(); ; {
			changed := r.changes.next()
			left := leader.patienceLeft()
			if left <= 0 {
				a.followed = append(a.followed, leader)
				return nil
			}
			if err := r.await(ctx, changed, min(left, pollAfter(time.Since(since)))); err != nil {
				return err
			}
			if running, err := r.stillRuns(ctx, leader); !running {
				return err
			}
		}
	}
}

// stillRuns asks the engine only now and then, however many requests follow t.
func (r *run) stillRuns(ctx context.Context, t *turn) (bool, error) {
	if err := r.lock(ctx); err != nil {
		return false, err
	}
	defer r.unlock()
	if time.Since(r.observed) >= slowestPoll {
		if err := r.observe(ctx); err != nil {
			return false, err
		}
	}
	state := r.state()
	for at := range r.slots {
		if r.latestTurn(at) == t {
			return state.Slots[at].Busy, nil
		}
	}
	return false, nil
}
