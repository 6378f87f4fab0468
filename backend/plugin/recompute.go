package plugin

import (
	"cmp"
	"context"
	"slices"

	"rekindle/backend"
	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

// recomputation is what a request that has no client needs beside its tokens.
type recomputation struct {
	fingerprints []string // of the model that it is for
	places       []snapshots.Place
}

// Recomputers implements backend.Adapter.
func (a *adapter) Recomputers() []backend.Recomputer {
	p, _ := a.current()
	if p == nil || !p.Recomputes || p.Ahead == "" || !a.env.Persist || len(p.Fingerprints) == 0 {
		return nil
	}
	return []backend.Recomputer{{
		Fingerprint: p.identity().Fingerprint, Usable: ofBaseModel,
		Compute: func(ctx context.Context, job backend.Recomputation) (backend.Prefill, error) {
			return a.recompute(ctx, p, job)
		},
	}}
}

// ofBaseModel reports whether an internal request, which names the base model, has a use for a namespace's prompts.
func ofBaseModel(ns cache.Namespace) bool { return ns.Tenant != checkTenant && ns.Variant() == "" }

func (a *adapter) recompute(ctx context.Context, p *announcement, job backend.Recomputation) (backend.Prefill, error) {
	req := a.newRequest(cache.Namespace{Tenant: job.Tenant, Salt: job.Salt})
	req.id, req.ticket.Errand, req.rested = job.ID, internalRecompute, job.Rested
	req.recomputes = &recomputation{p.Fingerprints, snapshots.Again(job.Outdated)}
	done, err := a.computeAhead(ctx, p, req, func(ctx context.Context, ticket Ticket) error { return a.dialect.Errand(ctx, ticket, job.Tokens) })
	if err == nil && req.mustStop.Load() {
		err = backend.ErrNotIdle
	}
	done.To = min(done.To, len(job.Tokens))
	return done, cmp.Or(err, a.AwaitSaves(ctx))
}

// isForAnotherModel reports whether the engine has loaded another since the work was planned.
func (r *recomputation) isForAnotherModel(call message) bool {
	return r != nil && call.Fingerprint != "" && (call.Variant != "" || !slices.Contains(r.fingerprints, call.Fingerprint))
}
