package fleet

import (
	"errors"
	"iter"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"rekindle/bench/simulate"
	"rekindle/bench/trace"
)

func each(requests []trace.Request) iter.Seq2[trace.Request, error] {
	return func(yield func(trace.Request, error) bool) {
		for _, req := range requests {
			if !yield(req, nil) {
				return
			}
		}
	}
}

func request(at time.Duration, blocks ...uint64) trace.Request {
	return trace.Request{At: at, Timed: true, Blocks: blocks, BlockTokens: 500, InputTokens: 500 * len(blocks), OutputTokens: 40}
}

// conversations share a system prompt, grow with each turn, and now and then give way to a new one.
func conversations(n int) (requests []trace.Request) {
	random, alive := rand.New(rand.NewPCG(1, 2)), make([][]uint64, 100)
	for i := range n {
		c := random.IntN(len(alive))
		if alive[c] == nil || random.IntN(6) == 0 {
			alive[c] = []uint64{1}
		}
		for range 1 + random.IntN(4) {
			alive[c] = append(alive[c], random.Uint64())
		}
		requests = append(requests, request(time.Duration(i)*200*time.Millisecond, alive[c]...))
	}
	return requests
}

func run(t *testing.T, requests []trace.Request, m Model, size int) (routed, rotated Row) {
	t.Helper()
	result, err := Run(t.Context(), each(requests), m, []int{size})
	if err != nil {
		t.Fatal(err)
	}
	return result.Rows[0], result.Rows[1]
}

func TestFourReplicasHitLikeOnePooledCacheAndShareTheLoad(t *testing.T) {
	requests := conversations(3000)
	pooled, err := simulate.Run(t.Context(), each(requests), []string{"lru"}, []int64{4 * 200_000})
	if err != nil {
		t.Fatal(err)
	}
	for _, store := range []int64{0, 1e8} {
		routed, rotated := run(t, requests, Model{Memory: 200_000, Store: store, Prefill: 10_000, Restore: 100_000, Decode: 40, Speed: 1}, 4)
		if want := pooled.Points[0].Rates["lru"]; routed.PooledHitRate != want {
			t.Errorf("the pooled hit rate is %v, and the cache simulator's %v", routed.PooledHitRate, want)
		}
		if routed.MemoryHitRate < 0.9*routed.PooledHitRate || max(routed.PeakRequests, routed.PeakWork) > 1.5 {
			t.Errorf("routed: %+v", routed)
		}
		if rotated.MemoryHitRate > 0.7*routed.MemoryHitRate || rotated.TTFTMean <= routed.TTFTMean || (rotated.StoreHitRate > 0) != (store > 0) {
			t.Errorf("round-robin: %+v, beside %+v", rotated, routed)
		}
	}
}

func TestTimesFollowFromTheQueueAndTheRates(t *testing.T) {
	// The second waits a second for the first, and evicts it. The third restores the first's blocks.
	requests := []trace.Request{request(0, 1, 2), request(0, 3, 4), request(20*time.Second, 1, 2, 5)}
	got, _ := run(t, requests, Model{Memory: 1000, Store: 1e6, Prefill: 1000, Restore: 10_000, Decode: 40, Speed: 2}, 1)
	for name, pair := range map[string][2]float64{
		"mean TTFT": {got.TTFTMean, (1000 + 2000 + 600) / 3}, "store hits": {got.StoreHitRate, 2.0 / 7},
		"memory hits": {got.MemoryHitRate, 0}, "utilization": {got.Utilization, 2.6 / 10.6}, "peak": {got.PeakWork, 1},
	} {
		if math.Abs(pair[0]-pair[1]) > 0.01*pair[1] {
			t.Errorf("%s: got %v, want %v", name, pair[0], pair[1])
		}
	}
}

func TestATraceWithoutTimesIsRefused(t *testing.T) {
	if _, err := Run(t.Context(), each([]trace.Request{{InputTokens: 1}}), Model{Speed: 1}, []int{2}); !errors.Is(err, errUntimed) {
		t.Errorf("got %v", err)
	}
}
