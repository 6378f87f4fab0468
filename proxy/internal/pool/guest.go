package pool

import (
	"context"
	"slices"
	"time"

	"rekindle/backend"
)

// Guests are the engines of `rekindle run`. They stand after the config's backends, and get only requests that name them.

func (r *Replica) isGuest() bool { return r.Config().Guest != "" }

// Admit starts watching a guest. It returns nil if the name is taken.
func (p *Pool) Admit(c backend.Config) *Replica {
	p.mu.Lock()
	defer p.mu.Unlock()
	if named(p.replicas, c.Name()) != nil {
		return nil
	}
	r := p.watch(c)
	p.replicas = append(slices.Clip(p.replicas), r)
	return r
}

// Dismiss returns once a guest's KV is in the store, or ctx has ended. It does not wait for other engines' saves.
func (p *Pool) Dismiss(ctx context.Context, r *Replica) {
	p.mu.Lock()
	p.replicas = slices.DeleteFunc(slices.Clone(p.replicas), func(other *Replica) bool { return other == r })
	r.leavePool()
	p.mu.Unlock()
	r.visits.Wait()
	for r.InFlight() > 0 && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
	if adapter := r.Adapter(); adapter != nil {
		_ = adapter.AwaitSaves(ctx) // it fails only when ctx ends
	}
	r.Close()
	p.router.Drop(r.Name())
}
