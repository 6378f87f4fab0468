package simulate

import (
	"context"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"rekindle/bench/trace"
	"rekindle/cache/evict"
)

func simulate(t rapid.TB, capacity int64, requests ...trace.Request) Result {
	result, err := Run(context.Background(), func(yield func(trace.Request, error) bool) {
		for _, req := range requests {
			yield(req, nil)
		}
	}, evict.Policies(), []int64{capacity})
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func blocks(keys ...uint64) trace.Request {
	return trace.Request{Blocks: keys, BlockTokens: 10, InputTokens: 10 * len(keys)}
}

func TestACycleDefeatsLRUButNotTheOptimum(t *testing.T) {
	a, b, c := blocks(1), blocks(2), blocks(3)
	r := simulate(t, 20, a, b, c, a, b, c, a, b)
	if p := r.Points[0]; p.Rates[evict.LRU] != 0 || *p.Optimum != 4.0/8 || *r.Ceiling != 5.0/8 || *r.Distinct != 30 {
		t.Errorf("LRU %v, optimum %v, ceiling %v", p.Rates[evict.LRU], *p.Optimum, *r.Ceiling)
	}
}

func TestAShortLastBlockCountsOnlyItsTokens(t *testing.T) {
	short := trace.Request{Blocks: []uint64{1, 2}, BlockTokens: 10, InputTokens: 13}
	if p := simulate(t, Unlimited, short, short).Points[0]; p.Rates[evict.LRU] != 0.5 || *p.Optimum != 0.5 {
		t.Errorf("LRU %v, optimum %v", p.Rates[evict.LRU], *p.Optimum)
	}
}

func TestLRUEqualsAPlainListAndNoPolicyBeatsTheOptimum(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		room := rapid.IntRange(1, 12).Draw(t, "blocks")
		var requests []trace.Request
		var recent []uint64
		hits, total := 0, 0
		for _, path := range rapid.SliceOfN(rapid.SliceOfN(rapid.Uint64Range(1, 3), 1, 4), 1, 30).Draw(t, "paths") {
			for i := 1; i < len(path); i++ {
				path[i] += 4 * path[i-1]
			}
			before := len(recent)
			recent = slices.DeleteFunc(recent, func(key uint64) bool { return slices.Contains(path, key) })
			hits, total = hits+before-len(recent), total+len(path)
			recent = slices.Concat(path, recent)
			recent = recent[:min(len(recent), room)]
			requests = append(requests, blocks(path...))
		}
		r := simulate(t, int64(10*room), requests...)
		p := r.Points[0]
		if want := float64(hits) / float64(total); p.Rates[evict.LRU] != want {
			t.Fatalf("LRU %v, want %v", p.Rates[evict.LRU], want)
		}
		if *p.Optimum < max(p.Rates[evict.LRU], p.Rates[evict.Alive]) || *p.Optimum > *r.Ceiling {
			t.Fatalf("rates %v, optimum %v, ceiling %v", p.Rates, *p.Optimum, *r.Ceiling)
		}
	})
}
