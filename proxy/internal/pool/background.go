package pool

import (
	"context"
	"errors"
)

// Why AcquireIdle gives no lease.
var (
	ErrBusy       = errors.New("the backend has requests")
	ErrNotRunning = errors.New("the backend is down, stopped, about to stop, or gone")
)

// AcquireIdle is for work that no client waits for. It gives a lease on a backend that is up and has no request.
//
// It starts no engine, does not put off idle_timeout, and is not counted in InFlight. The context ends when a request
// comes for the backend, and when the engine is to make way for another, to stop or to leave the pool. Those wait for Release.
func (p *Pool) AcquireIdle(ctx context.Context, name string) (*Lease, context.Context, error) {
	p.mu.Lock() // so that no request comes between the look and the lease
	defer p.mu.Unlock()
	r := named(p.replicas, name)
	if r == nil {
		return nil, nil, ErrNotRunning
	}
	lease, ctx := r.visit(ctx)
	if lease == nil {
		return nil, nil, ErrNotRunning
	}
	if r.InFlight() > 0 {
		lease.Release()
		return nil, nil, ErrBusy
	}
	if r.idle == nil {
		r.idle, r.endIdle = context.WithCancel(context.Background())
	}
	return lease, lease.until(ctx, r.idle), nil
}

// visit gives a lease that keeps a running engine from stopping, but whose context ends when it should. The caller holds the pool's lock.
func (r *Replica) visit(ctx context.Context) (*Lease, context.Context) {
	if !r.Status().Up {
		return nil, nil
	}
	lease := &Lease{Replica: r, uncounted: true}
	if r.OnDemand() {
		ctx, lease.leave = r.member.Visit(ctx)
	} else {
		r.visits.Add(1)
		lease.leave = r.visits.Done
	}
	if lease.leave == nil {
		return nil, nil
	}
	return lease, lease.until(ctx, r.inPool)
}

// until returns a context that ends with either of these, or with the lease.
func (l *Lease) until(ctx, other context.Context) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	detach, leave := context.AfterFunc(other, cancel), l.leave
	l.leave = func() {
		detach()
		cancel()
		leave()
	}
	return ctx
}
