package proxy

import (
	"context"

	"rekindle/backend"
	"rekindle/proxy/internal/recompute"
)

// This file joins the pool to the recomputation of KV that no longer fits.

// RecomputeStats say what has been recomputed since this start, how much of it requests have used, and what is still to do.
type RecomputeStats = recompute.Figures

func (p *Proxy) startRecomputing(on bool) {
	var backends recompute.Backends
	if on {
		backends = idleBackends{p}
	}
	p.recomputing = recompute.New(p.store, backends, p.log)
}

// idleBackends implements recompute.Backends.
type idleBackends struct{ *Proxy }

func (b idleBackends) Engines() (engines []recompute.Engine) {
	for _, r := range b.pool.All() {
		if adapter := r.Adapter(); adapter != nil && r.Status().Ready {
			for _, one := range adapter.Recomputers() {
				engines = append(engines, recompute.Engine{Backend: r.Name(), Awaited: r.Config().Guest != "", Recomputer: one})
			}
		}
	}
	return engines
}

func (b idleBackends) WhileIdle(ctx context.Context, name string, work func(context.Context) error) error {
	lease, idle, err := b.pool.AcquireIdle(ctx, name)
	if err != nil {
		return err
	}
	defer lease.Release()
	defer lease.Busy()()
	return work(idle)
}

func (b idleBackends) HasOtherWork(name string) bool { return b.nextTurns.IsWorking(name) }

func (x *exchange) noteRecomputedUse(active backend.ActiveRequest, served backend.Identity) {
	rec := &x.record
	x.proxy.recomputing.Served(rec.Backend, served.Fingerprint, rec.Tenant, x.request.Salt, rec.CachedTokens, active.PromptTokens)
}
