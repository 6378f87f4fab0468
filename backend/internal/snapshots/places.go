// Package snapshots is the one policy for state that cannot be cut back to a
// prefix, such as a recurrent layer's or a sliding window's: where a snapshot of
// it is taken, and how long that is kept. A prompt can be resumed only where one
// stands, so this decides the hit rate of such models on every engine.
//
// Positions count tokens: a snapshot at n is the state after the first n.
package snapshots

import (
	"slices"

	"rekindle/cache"
)

const (
	// MinGap is the fewest tokens that a snapshot must spare, beyond the one before it.
	MinGap = cache.DefaultBlockTokens
	// OpeningTail is the end of an opening that its conversations need not share: the template's closing, and the last few words.
	OpeningTail = 64
	// questionTokens is the room left for a question that follows a document in one message.
	questionTokens = 512
	// interval bounds what a cancelled prefill, or an edit within a long message, computes again.
	interval = 4096
)

// Prompt is what an adapter knows of a prompt that is about to be computed. What it does not know stays 0.
type Prompt struct {
	Tokens  int // its length
	Resumed int // where the engine starts from
	// SystemEnd is the end of the system prompt and tools.
	SystemEnd int
	// LastMessageEnd is the end of what the next turn will repeat. Templates often change what follows it.
	LastMessageEnd int
	// Fork is how much it shares with the closest earlier prompt, such as the length of its stored rows.
	Fork int
	// Opening marks a prompt that many conversations are going to start with.
	Opening bool
}

// Place is where a snapshot is to be taken.
type Place struct {
	At int
	// Lasting marks a place that other conversations are likely to start from. It is never thinned.
	Lasting bool
}

// Places lists where to take snapshots while p is computed, in order. Each leaves a token to compute.
func Places(p Prompt) []Place {
	end := p.Tokens - 1
	if p.LastMessageEnd > 0 {
		end = min(end, p.LastMessageEnd)
	}
	// In order of value: a later one gives way to an earlier one that stands just before it.
	wanted := []Place{{p.SystemEnd, true}, {min(p.Fork, end), p.Fork < end}, {end, false}}
	if p.Opening {
		wanted = append(wanted, Place{p.Tokens - OpeningTail, true})
	}
	if end-max(p.Resumed, p.SystemEnd, p.Fork) >= 2*questionTokens {
		wanted = append(wanted, Place{At: end - questionTokens})
	}
	for at := p.Resumed + interval; at < end-interval/2; at += interval {
		wanted = append(wanted, Place{At: at})
	}
	var places []Place
	for _, w := range wanted {
		crowded := slices.ContainsFunc(places, func(other Place) bool { return other.At <= w.At && w.At < other.At+MinGap })
		if !crowded && w.At >= p.Resumed+MinGap && w.At < p.Tokens {
			places = append(places, w)
		}
	}
	slices.SortFunc(places, func(a, b Place) int { return a.At - b.At })
	return places
}
