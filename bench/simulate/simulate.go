// Package simulate runs a trace through the store's own eviction code, with no
// engine, and gives the share of prompt tokens that a cache of each size serves.
//
// Invariants: a request hits its longest cached run of leading blocks, and a
// block takes a whole block's room. A policy sees only the past. Memory grows
// with the capacities, and with the trace only up to the optimum's limits.
package simulate

import (
	"context"
	"iter"
	"math"
	"time"

	"rekindle/bench/trace"
	"rekindle/cache/evict"
)

// Unlimited is the capacity of a cache that never evicts.
const Unlimited = math.MaxInt64

// minSpacing keeps requests with one timestamp, or none, far enough apart for a policy to tell their ages apart.
const minSpacing = 20 * time.Millisecond

// Result is the outcome of a simulation. Rates run from 0 to 1.
type Result struct {
	Requests     int   `json:"requests"`
	PromptTokens int64 `json:"prompt_tokens"`
	// Ceiling is the hit rate of an unlimited cache, and Distinct the tokens that it ends up with.
	// Like Optimum, they are nil for a trace that is too long to hold.
	Ceiling  *float64 `json:"unlimited_hit_rate"`
	Distinct *int64   `json:"distinct_tokens"`
	Points   []Point  `json:"rows"`
}

// Point holds the hit rates at one capacity.
type Point struct {
	Capacity int64              `json:"capacity_tokens"`
	Rates    map[string]float64 `json:"token_hit_rates"`  // by policy
	Optimum  *float64           `json:"optimum_hit_rate"` // of a cache that knows the future (Belady)
}

// Run simulates every policy at every capacity, in one pass over the requests.
func Run(ctx context.Context, requests iter.Seq2[trace.Request, error], policies []string, capacities []int64) (Result, error) {
	var caches []*simulated
	for _, capacity := range capacities {
		for _, policy := range policies {
			index, err := evict.New(policy)
			if err != nil {
				return Result{}, err
			}
			caches = append(caches, &simulated{index: index, capacity: capacity})
		}
	}
	var result Result
	var clock time.Duration
	whole := newHistory()
	for req, err := range requests {
		if err == nil {
			err = ctx.Err()
		}
		if err != nil {
			return Result{}, err
		}
		result.Requests++
		result.PromptTokens += int64(req.InputTokens)
		clock = max(req.At, clock+minSpacing)
		now := time.Unix(0, int64(clock))
		for _, c := range caches {
			c.serve(req, now)
		}
		if whole != nil && !whole.add(req) {
			whole = nil
		}
	}
	rate := func(hits int64) float64 { return float64(hits) / float64(max(result.PromptTokens, 1)) }
	for i, capacity := range capacities {
		point := Point{Capacity: capacity, Rates: map[string]float64{}}
		for j, policy := range policies {
			point.Rates[policy] = rate(caches[i*len(policies)+j].hits)
		}
		if whole != nil {
			point.Optimum = new(rate(whole.optimumHits(capacity)))
		}
		result.Points = append(result.Points, point)
	}
	if whole != nil {
		result.Ceiling, result.Distinct = new(rate(whole.unlimitedHits)), new(whole.distinctTokens)
	}
	return result, nil
}

// simulated drives an index as the store does for a request with one save.
type simulated struct {
	index    *evict.Index
	capacity int64
	hits     int64
}

func (c *simulated) serve(req trace.Request, now time.Time) {
	if len(req.Blocks) == 0 {
		return
	}
	cached := 0
	var parent uint64
	for cached < len(req.Blocks) && c.index.Has(req.Blocks[cached]) {
		parent = req.Blocks[cached]
		cached++
	}
	c.hits += int64(min(req.InputTokens, cached*req.BlockTokens))
	for _, key := range req.Blocks[cached:] {
		c.index.Add(parent, evict.Block{Key: key, Size: int64(req.BlockTokens)}, now)
		parent = key
	}
	c.index.Use(parent, now)
	for c.index.Size() > c.capacity {
		victim, _ := c.index.Next() // a forest that is not empty has a leaf
		c.index.Remove(victim.Key)
	}
}
