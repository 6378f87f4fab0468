// Package fleet runs a trace through the proxy's own router and a model of
// several engines, beside round-robin and one pooled cache.
//
// The model: an engine prefills one request at a time, in order, at a fixed
// rate, and decodes any number at once; its memory is an LRU cache of blocks; a
// store, if there is one, is shared and has a prompt once its reply has ended.
//
// Invariant: the router learns only what the proxy would: prefix records, times
// and cached counts. It is never told a capacity or a rate.
package fleet

import (
	"context"
	"iter"
	"time"

	"rekindle/bench/trace"
)

// MaxReplicas bounds a simulated fleet.
const MaxReplicas = 1024

// The ways of routing.
const (
	CacheAware = "rekindle"
	RoundRobin = "round-robin"
)

// Model describes the engines and the traffic.
type Model struct {
	Memory int64 `json:"memory_tokens"` // of each engine
	Store  int64 `json:"store_tokens"`  // 0 is no store
	// Rates are in tokens a second: prefill and restore for an engine, decode for a request.
	Prefill float64 `json:"prefill_rate"`
	Restore float64 `json:"restore_rate"`
	Decode  float64 `json:"decode_rate"`
	Speed   float64 `json:"speed"` // the trace's times are divided by it
}

// Row is the outcome for one fleet. Hit rates are shares of the prompt tokens, from 0 to 1.
type Row struct {
	Replicas int    `json:"replicas"`
	Routing  string `json:"routing"`

	MemoryHitRate float64 `json:"memory_hit_rate"`
	StoreHitRate  float64 `json:"store_hit_rate"`
	// PooledHitRate is that of one LRU cache as large as all the engines' memory.
	PooledHitRate float64 `json:"pooled_hit_rate"`

	// The busiest replica's load over the mean, in requests and in time spent on prompts.
	PeakRequests float64 `json:"peak_requests"`
	PeakWork     float64 `json:"peak_work"`
	Utilization  float64 `json:"utilization"` // the share of the engines' time spent on prompts

	TTFTMean float64 `json:"ttft_mean_ms"`
	TTFTP50  float64 `json:"ttft_p50_ms"`
	TTFTP95  float64 `json:"ttft_p95_ms"`
}

// Result is the outcome of a simulation.
type Result struct {
	Requests     int   `json:"requests"`
	PromptTokens int64 `json:"prompt_tokens"`
	Model        Model `json:"model"`
	Rows         []Row `json:"rows"`
}

// Run simulates a fleet of each size under both ways of routing, in one pass over the requests.
func Run(ctx context.Context, requests iter.Seq2[trace.Request, error], model Model, sizes []int) (Result, error) {
	var fleets []*fleet
	var pooled []*blocks
	for _, n := range sizes {
		fleets = append(fleets, newFleet(model, n, CacheAware), newFleet(model, n, RoundRobin))
		pooled = append(pooled, newBlocks(float64(n)*float64(model.Memory)))
	}
	result, pooledHits := Result{Model: model}, make([]int64, len(sizes))
	for req, err := range requests {
		if err == nil {
			err = ctx.Err()
		}
		if err == nil && !req.Timed {
			err = errUntimed
		}
		if err != nil {
			return Result{}, err
		}
		result.Requests++
		result.PromptTokens += int64(req.InputTokens)
		// Requests with one timestamp still come one after another.
		now := epoch.Add(seconds(req.At.Seconds()/model.Speed) + time.Duration(result.Requests))
		p := newPrompt(req)
		for _, f := range fleets {
			f.arrive(now, p)
		}
		for i, pool := range pooled {
			pooledHits[i] += int64(pool.cached(p))
			pool.keep(now, p)
		}
	}
	for i, f := range fleets {
		row := f.finish(result.PromptTokens)
		row.PooledHitRate = share(pooledHits[i/2], result.PromptTokens)
		result.Rows = append(result.Rows, row)
	}
	return result, nil
}

func share[N int | int64 | time.Duration](part, whole N) float64 {
	return float64(part) / float64(max(whole, 1))
}
