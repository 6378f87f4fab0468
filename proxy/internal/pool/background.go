package pool

import "context"

// LeaseIfRunning is for work that no client waits for. It returns nil unless the backend is up and not wanted for a swap.
//
// It starts no engine, does not put off idle_timeout, and is not counted against max_requests. The context
// ends when the engine is to make way for another, to stop or to leave the pool, which then waits for Release.
func (p *Pool) LeaseIfRunning(ctx context.Context, name string) (*Lease, context.Context) {
	p.mu.RLock() // so that a backend is never taken after it has retired
	defer p.mu.RUnlock()
	r := named(p.replicas, name)
	if r == nil || !r.Status().Up {
		return nil, ctx
	}
	if r.OnDemand() {
		ctx, leave := r.member.Visit(ctx)
		if leave == nil {
			return nil, ctx
		}
		return &Lease{Replica: r, leave: leave, uncounted: true}, ctx
	}
	ctx, cancel := context.WithCancel(ctx)
	detach := context.AfterFunc(r.inPool, cancel)
	r.background.Add(1)
	return &Lease{Replica: r, uncounted: true, leave: func() {
		detach()
		cancel()
		r.background.Done()
	}}, ctx
}
