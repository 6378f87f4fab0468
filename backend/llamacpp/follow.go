package llamacpp

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/cache"
)

// Concurrent requests share a prefill that is at least this long: one leads, and the others restore its work.
const sharedPrefillTokens = 256

// leaderFor finds a running request that is computing much of what req needs and nothing else has.
func (r *run) leaderFor(req *request, have int) *request {
	for _, s := range r.slots {
		other := s.request
		if !s.busy || other == nil || !other.store || other.scope != req.scope || slices.Contains(req.waitedFor, other) {
			continue
		}
		if cache.SharedTokens(other.tokens, req.tokens)-have >= sharedPrefillTokens {
			return other
		}
	}
	return nil
}

// awaitLeader waits for a slot that can be copied only when its reply has ended.
// It gives up once that has taken as long again as the prefill that it would save.
func (r *run) awaitLeader(leader *request) detour {
	const unmeasured = 30 * time.Second
	var expected time.Duration // where no first token will show when the prefill ended
	if !gjson.GetBytes(leader.body, "stream").Bool() {
		expected = max(r.rates.PrefillTime(len(leader.tokens)), unmeasured)
	}
	return func(ctx context.Context) error {
		for !isClosed(leader.finished) && r.life.Err() == nil {
			prefill := cmp.Or(time.Duration(leader.firstSeen.Load()), expected)
			if prefill > 0 && time.Since(leader.admitted) > 2*prefill {
				return nil
			}
			select {
			case <-ctx.Done():
				return ctx.Err()
			case <-leader.finished:
			case <-time.After(firstPoll):
			}
		}
		return nil
	}
}

// closestWaiting is the request, of those not admitted yet, that shares most with req.
func (r *run) closestWaiting(req *request) (closest *request) {
	most := 0
	for key := range r.waiting.Range {
		other := key.(*request)
		if shared := cache.SharedHashes(req.cuts, other.cuts); other != req && other.scope == req.scope && shared > most {
			closest, most = other, shared
		}
	}
	return closest
}

// sharedWithWaiting is the prefix to compute and save as a step of its own, so that another request need not wait for req's reply to end.
func (r *run) sharedWithWaiting(ctx context.Context, req *request) int {
	other := r.closestWaiting(req)
	if other == nil || len(r.slots) == 1 && !r.stateful() || muchLonger(other, req) || r.tokenize(ctx, other) != nil {
		return 0
	}
	return min(req.resumable(), cache.SharedTokens(req.tokens, other.tokens))
}

// muchLonger reports whether tokenizing a would keep b, and the gate, waiting for too long.
func muchLonger(a, b *request) bool {
	return a.rendering.Load() == nil && cache.PrefixBytes(a.cuts) > 2*cache.PrefixBytes(b.cuts)
}
