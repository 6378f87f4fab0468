package llamacpp

import (
	"cmp"
	"context"
	"fmt"
	"regexp"

	"rekindle/backend"
	"rekindle/backend/internal/cost"
	"rekindle/backend/internal/snapshots"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/prompt"
	"rekindle/cache"
)

// A prompt whose KV no longer fits is computed as a next turn is, from one place to the next, with a copy at each.

// leastStretch is the fewest tokens between copies that only keep the work from being lost to a request.
const leastStretch = 2048

// formVariant matches a variant that a form alone has made. A request's adapters add to it, and images have their own.
var formVariant = regexp.MustCompile(`^(split|split-[0-9a-f]+|unindexed)?(\+draft-[0-9a-f]+)?$`)

func (a *adapter) Recomputers() (all []backend.Recomputer) {
	for _, r := range a.runs() {
		if r.storing {
			all = append(all, backend.Recomputer{
				Fingerprint: r.identity.Fingerprint, Compute: r.recompute,
				Usable: func(ns cache.Namespace) bool { return formVariant.MatchString(ns.Variant()) },
			})
		}
	}
	return all
}

func (r *run) recompute(ctx context.Context, job backend.Recomputation) (done backend.Prefill, err error) {
	if len(job.Tokens) >= r.props.Context {
		return done, backend.Refusal{Message: fmt.Sprintf("it does not fit the engine's context of %d tokens", r.props.Context)}
	}
	release, err := r.model.router.use(ctx, r.server.Model)
	if err != nil {
		return done, err
	}
	defer release()
	for _, place := range r.placesFor(job) {
		if r.hasStored(job, place) {
			continue
		}
		step, err := r.recomputeUpTo(ctx, job, place)
		if step.To > step.From {
			if done.To == 0 {
				done.From = step.From
			}
			done.To = step.To
		}
		if err != nil {
			return done, err
		}
	}
	return done, nil
}

// placesFor adds copies within long stretches. They grow further apart, since each moves the whole slot.
func (r *run) placesFor(job backend.Recomputation) (places []snapshots.Place) {
	wanted, at := snapshots.Again(job.Outdated), 0
	if !r.engine.Stateful {
		wanted = wanted[len(wanted)-1:]
	}
	for _, place := range wanted {
		for stretch := max(at/4, leastStretch); at+2*stretch <= place.At; stretch = max(at/4, leastStretch) {
			at += stretch
			places = append(places, snapshots.Place{At: at})
		}
		if at = place.At; at >= placement.TrivialTokens {
			places = append(places, place)
		}
	}
	return places
}

func (r *run) hasStored(job backend.Recomputation, place snapshots.Place) bool {
	scope := placement.Scope{Tenant: job.Tenant, Salt: job.Salt}
	for _, form := range r.probed.SaveForms() {
		chain := cache.Chain{Namespace: r.namespace(form, scope), Tokens: job.Tokens[:place.At]}
		hasState := !form.Stateful && !form.Whole || snapshots.Find(r.store, chain).Local().Tokens == place.At
		if hasState && (form.TokenBytes() == 0 || r.store.Match(chain).Local().Tokens == place.At) {
			return true
		}
	}
	return false
}

func (r *run) recomputeUpTo(ctx context.Context, job backend.Recomputation, place snapshots.Place) (backend.Prefill, error) {
	req := newRequest(r, backend.Request{ID: job.ID, Tenant: job.Tenant, Salt: job.Salt}, func() {})
	if req.Afresh || req.unnamed {
		return backend.Prefill{}, backend.Refusal{Message: "the engine's settings keep it from reusing a prompt"}
	}
	req.Ahead, req.Recomputes, req.Tasks, req.rested = true, true, 1, job.Rested
	req.rendering.Store(&prompt.Rendering{})
	req.tokens.Store(&prompt.Prompt{Tokens: job.Tokens[:place.At]})
	if job.Tenant != "" || job.Salt != "" {
		r.model.scoped.Store(true)
	}
	if err := r.lock(ctx); err != nil {
		return backend.Prefill{}, err
	}
	r.noteScope(req.Scope, false)
	r.unlock()

	work := r.newAdmission(req)
	if place.Lasting {
		work.steps = &placement.Steps{Lasting: []int{place.At}}
	}
	done, err := work.computeAhead(ctx, place.At)
	work.close()
	return done, cmp.Or(err, r.awaitSaves(ctx))
}

// dropRecomputedCopies keeps a client from waiting for the copy of a recomputation, unless that is as quick as a batch.
// The caller holds the gate.
func (r *run) dropRecomputedCopies() {
	for at := range r.slots {
		s := &r.slots[at]
		if t := s.turn; t != nil && t.req.Recomputes && t.unsaved != nil && s.coming == nil && r.cost(s, t).CopyTime > cost.SmallBatchTime {
			if t.givenUp = true; s.copying != nil {
				s.copying.saving.Cancel()
			}
			r.review(at)
		}
	}
}
