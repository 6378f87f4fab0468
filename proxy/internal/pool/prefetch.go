package pool

import (
	"context"
	"time"

	"rekindle/cache"
)

// maxPrefetches is about as many requests as a fresh engine begins at once.
const maxPrefetches = 4

// noteWanted has a waiting request's KV read during the engine's start.
func (r *Replica) noteWanted(q Query) {
	if r.member.Open() || len(q.Route.Hashes) == 0 {
		return
	}
	select {
	case r.wanted <- q.Route.Hashes:
	default:
	}
}

// prefetch reads the waiting requests' KV into the page cache until ctx ends, which is when the engine can load it.
func (p *Pool) prefetch(ctx context.Context, r *Replica) {
	onDisk := func(record *cache.PrefixRecord) bool { return !record.Volatile }
	for {
		select {
		case cuts := <-r.wanted:
			if shared, record := p.opts.Store.History().Deepest(r.Name(), cuts, onDisk); shared > 0 && p.opts.Persist {
				began := time.Now()
				bytes := p.opts.Store.Prefetch(ctx, record, shared)
				p.opts.Log.Info("read a waiting request's KV while its engine starts", "backend", r.Name(), "bytes", bytes, "took", time.Since(began))
			}
		case <-ctx.Done():
			for len(r.wanted) > 0 { // those requests are going in, and the next start is for others
				<-r.wanted
			}
			return
		}
	}
}
