package llamacpp

import (
	"context"
	"slices"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/cache"
)

// Concurrent requests share a prefill that is at least this long: one leads, and the others restore its work.
const sharedPrefillTokens = 256

// leaderFor finds a running request that is computing much of what t needs and nothing else has.
func (r *run) leaderFor(t *turn, have int, waitedFor []*turn) *turn {
	for _, s := range r.slots {
		other := s.turn
		if !s.busy || other == nil || !other.store || other.scope != t.scope || slices.Contains(waitedFor, other) {
			continue
		}
		shared := cache.SharedTokens(other.tokens, t.tokens)
		if shared-have >= sharedPrefillTokens && shared-r.bestSource(t).tokens >= sharedPrefillTokens {
			return other
		}
	}
	return nil
}

// awaitLeader waits for a slot that can be copied only when its reply has ended.
// It gives up once that has taken as long again as the prefill that it would save.
func (r *run) awaitLeader(ctx context.Context, leader *turn) error {
	const unmeasured = 30 * time.Second
	for !isClosed(leader.finished) && r.life.Err() == nil {
		prefill := time.Duration(leader.firstSeen.Load())
		if prefill == 0 && !gjson.GetBytes(leader.body, "stream").Bool() {
			prefill = max(r.prefillPace.of(len(leader.tokens)), unmeasured)
		}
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

// prefillShared computes and saves, as a step of its own, the prefix that t shares
// with a waiting request, so that the other need not wait for t's reply to end.
func (r *run) prefillShared(ctx context.Context, t *turn, at, have int) (int, error) {
	if !t.store || r.snapshots() || len(r.slots) == 1 {
		return have, nil
	}
	var closest *turn
	most := 0
	for key := range r.waiting.Range {
		other := key.(*turn)
		if shared := cache.SharedCuts(t.cuts, other.cuts); other != t && other.scope == t.scope && shared > most {
			closest, most = other, shared
		}
	}
	if closest == nil || r.tokenize(ctx, closest) != nil {
		return have, nil
	}
	shared := min(len(t.tokens)-1, cache.SharedTokens(t.tokens, closest.tokens))
	if shared-have < sharedPrefillTokens {
		return have, nil
	}
	have, err := r.prefillFor(ctx, t, at, shared, have > 0)
	if err == nil {
		_, err = r.saveSlot(ctx, at, t)
	}
	return have, r.missUnlessGone(ctx, "share a prefill", err)
}
