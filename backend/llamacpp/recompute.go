package llamacpp

import (
	"context"
	"fmt"
	"regexp"
	"slices"

	"rekindle/backend"
	"rekindle/backend/internal/cost"
	"rekindle/backend/internal/snapshots"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/prompt"
	"rekindle/cache"
)

// A prompt whose KV no longer fits is computed as a next turn is, from one place to the next, with a copy at each.

const (
	// leastStretch is the fewest tokens between copies that only keep the work from being lost to a request.
	leastStretch = 2048
	// Each step leaves checkpoints in the engine's memory, until it has as many as it keeps. If those would take more than
	// maxCheckpointBytes, a step is a whole micro-batch, and after every few the slot is built anew without them.
	maxCheckpointBytes, stepsPerSlot = 2 << 30, 4
)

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
	for _, place := range r.lacking(job, r.placesFor(job)) {
		if r.hasLargeCheckpoints() && !job.Rested {
			return done, backend.ErrNotIdle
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
	stretch := func() int {
		if r.hasLargeCheckpoints() {
			return stepsPerSlot * r.engine.MicroBatch
		}
		return max(at/4, leastStretch)
	}
	for _, place := range wanted {
		for at+stretch()*3/2 <= place.At {
			at += stretch()
			places = append(places, snapshots.Place{At: at})
		}
		if at = place.At; at >= placement.TrivialTokens {
			places = append(places, place)
		}
	}
	return places
}

func (r *run) hasLargeCheckpoints() bool {
	return r.engine.Stateful && int64(r.settings.Checkpoints)*r.probed.Sizes.StateBytes(r.engine.Window) > maxCheckpointBytes
}

// lacking leaves out the places that are stored, and the passing ones before those, which may have been thinned since.
func (r *run) lacking(job backend.Recomputation, places []snapshots.Place) (lacking []snapshots.Place) {
	for _, place := range places {
		if r.hasStored(job, place) {
			lacking = slices.DeleteFunc(lacking, func(earlier snapshots.Place) bool { return !earlier.Lasting })
		} else {
			lacking = append(lacking, place)
		}
	}
	return lacking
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
	if err == nil {
		err = r.awaitSaves(ctx)
	}
	if err == nil && r.hasLargeCheckpoints() {
		err = r.eraseRecomputed(ctx)
	}
	return done, err
}

func (r *run) eraseRecomputed(ctx context.Context) error {
	if err := r.lock(ctx); err != nil {
		return err
	}
	defer r.unlock()
	for at, s := range r.state().Slots {
		if s.Holding != nil && s.Holding.Recomputed && !s.Busy && !s.Unsaved && !s.Copying {
			if err := r.erase(ctx, at); err != nil {
				return err
			}
		}
	}
	return nil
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
