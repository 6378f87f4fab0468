// Package snapshots is the one policy for state that cannot be cut back to a
// prefix, such as a recurrent layer's or a sliding window's: where a snapshot of
// it is taken, and how long that is kept. A prompt can be resumed only where one
// stands, so this decides the hit rate of such models on every engine.
//
// Positions count tokens: a snapshot at n is the state after the first n.
package snapshots

import (
	"math"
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
	// Large snapshots stand a multiple of it apart, so they still fall on the ends of the engines' batches.
	interval = 4096
	// leastBudget is what a prompt may always spend on optional snapshots. It pays for one of Gemma 3 27B's, or ten of Qwen3.5 9B's.
	leastBudget = 512 << 20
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

	StateBytes int64 // the size of one snapshot
	TokenBytes int64 // the size of one token's rows
	// Most, if it is not 0, is how many places the engine can afford beside the one at the prompt's end.
	// The most valuable are kept. If it is negative, the engine can afford none.
	Most int
}

// Place is where a snapshot is to be taken.
type Place struct {
	At int
	// Lasting marks a place that other conversations are likely to start from. It is never thinned.
	Lasting bool
}

// Places lists where to take snapshots while p is computed, in order. Each leaves a token to compute.
//
// A later prompt is expected to resume at the end of the system prompt, of an opening or of the
// prompt itself, or at the fork, so these get a snapshot whatever its size. The other places are
// only guesses, and get as many as the budget pays for.
func Places(p Prompt) []Place {
	c := chooser{prompt: p, end: p.Tokens - 1, room: math.MaxInt}
	if p.LastMessageEnd > 0 {
		c.end = min(c.end, p.LastMessageEnd)
	}
	if p.Most != 0 {
		c.room = max(p.Most, 0)
	}
	// In order of value.
	c.add(Place{p.SystemEnd, true})
	c.add(Place{min(p.Fork, c.end), p.Fork < c.end})
	c.add(Place{At: c.end})
	if p.Opening {
		c.add(Place{p.Tokens - OpeningTail, true})
	}
	c.room = min(c.room, p.optionalPlaces())
	if c.end-max(p.Resumed, p.SystemEnd, p.Fork) >= 2*questionTokens {
		c.add(Place{At: c.end - questionTokens})
	}
	c.addPeriodic()
	slices.SortFunc(c.places, func(a, b Place) int { return a.At - b.At })
	return c.places
}

// optionalPlaces is how many snapshots fit the prompt's budget, which is half of the rows that it adds, or leastBudget.
func (p Prompt) optionalPlaces() int {
	if p.StateBytes <= 0 {
		return math.MaxInt
	}
	// In floats, since a plugin may send any size.
	budget := max(leastBudget, float64(p.Tokens-p.Resumed)*float64(p.TokenBytes)/2)
	return int(min(budget/float64(p.StateBytes), float64(p.Tokens)))
}

// chooser collects one prompt's places.
type chooser struct {
	prompt Prompt
	end    int // the prompt's last useful place
	room   int // how many more places it may take, beside the one at end
	places []Place
}

// add takes a place if there is room, unless one that was added earlier stands just before it.
func (c *chooser) add(place Place) {
	crowded := slices.ContainsFunc(c.places, func(other Place) bool { return other.At <= place.At && place.At < other.At+MinGap })
	if crowded || place.At < c.prompt.Resumed+MinGap || place.At >= c.prompt.Tokens {
		return
	}
	if place.At != c.end {
		if c.room == 0 {
			return
		}
		c.room--
	}
	c.places = append(c.places, place)
}

// addPeriodic spreads the remaining room evenly over the prefill.
func (c *chooser) addPeriodic() {
	from, to := c.prompt.Resumed, c.end-interval/2
	wanted := (to - from - 1) / interval
	if wanted <= 0 {
		return
	}
	step := interval * (wanted/(min(c.room, wanted)+1) + 1)
	for at := from + step; at < to; at += step {
		c.add(Place{At: at})
	}
}
