package snapshots

import (
	"context"
	"io"
	"slices"

	"rekindle/cache"
)

const (
	// keepLatest is how many of a conversation's snapshots escape thinning, since edits and retries are mostly recent.
	keepLatest = 6
	// latestBytes bounds those that escape it, but the last two always do: a retry and the next turn need them.
	latestBytes, leastLatest = 1 << 30, 2
	// bytesPerSparedToken is the most that an older snapshot may cost for each token that it can spare a fork.
	bytesPerSparedToken = 256 << 10
	// maxLasting bounds those along one conversation: a client that rewrites the end of its prompt forks at every turn.
	maxLasting = 4
)

// Lasting snapshots are stored under the chain's own namespace. The others are
// stored under a variant of it, which is how thinning tells the two apart.
func turns(c cache.Chain) cache.Chain {
	c.Namespace = c.Namespace.ForTurns()
	return c
}

// Owner returns the namespace to give to Find for one that the store lists, which may be this package's variant of it.
func Owner(listed cache.Namespace) cache.Namespace { return listed.WithoutTurns() }

// Find returns the snapshot furthest along c, for Store.LoadSnapshot.
func Find(store cache.KV, c cache.Chain) cache.Match {
	lasting, turn := store.MatchSnapshot(c), store.MatchSnapshot(turns(c))
	if turn.Tokens > lasting.Tokens {
		return turn
	}
	return lasting
}

// Save stores the state after the last token of c. Save a turn's snapshots before
// its rows: eviction then takes them first, and they are of no use without the rows.
func Save(ctx context.Context, store cache.KV, c cache.Chain, lasting bool, size int64, r io.Reader, options ...cache.SaveOption) error {
	have := store.Snapshots(c)
	if (!lasting || len(have) >= maxLasting) && !slices.Contains(have, len(c.Tokens)) {
		c = turns(c)
	}
	return store.SaveSnapshot(ctx, c, size, r, options...)
}

// Discard removes the snapshot at the end of c, unless it is a lasting one.
func Discard(ctx context.Context, store cache.KV, c cache.Chain) error {
	return store.RemoveSnapshots(ctx, turns(c), len(c.Tokens))
}

// Thin removes older snapshots of the conversation that has grown to c. It may wait for the store, so it belongs in Store.Enqueue.
func Thin(ctx context.Context, store cache.KV, c cache.Chain) error {
	return ThinAllBut(ctx, store, c, keepLatest)
}

// ThinAllBut is Thin for an engine that itself keeps more states in memory, for which the store should stand in.
// It too keeps fewer than latest if they are large.
func ThinAllBut(ctx context.Context, store cache.KV, c cache.Chain, latest int) error {
	c = turns(c)
	positions := store.Snapshots(c)
	if len(positions) <= leastLatest {
		return nil
	}
	size := store.MatchSnapshot(c).Bytes()
	return store.RemoveSnapshots(ctx, c, superfluous(positions, len(c.Tokens), latest, size)...)
}

// superfluous lets the gaps between snapshots of this size grow with their distance from the end. A prompt that leaves
// the conversation within a gap then computes at most half as much again as it has discarded, or 4 tokens
// for each MiB of a snapshot if that is more.
func superfluous(positions []int, end, latest int, size int64) (drop []int) {
	latest = min(latest, max(leastLatest, int(latestBytes/max(size, 1))))
	older := len(positions) - latest
	if older <= 0 {
		return nil
	}
	next := positions[older]
	for i := older - 1; i > 0; i-- {
		if next-positions[i-1] <= max((end-next)/2, int(size/bytesPerSparedToken)) {
			drop = append(drop, positions[i])
		} else {
			next = positions[i]
		}
	}
	return drop
}
