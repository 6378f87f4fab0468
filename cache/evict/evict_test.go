package evict

import (
	"testing"
	"time"

	"pgregory.net/rapid"
)

func at(second int) time.Time { return time.Unix(int64(second), 0) }

func request(x *Index, second int, chain ...uint64) {
	var parent uint64
	for _, key := range chain {
		x.Add(parent, Block{key, 1}, at(second))
		parent = key
	}
	x.Use(parent, at(second))
}

func evictOne(x *Index) uint64 {
	victim, _ := x.Next()
	x.Remove(victim.Key)
	return victim.Key
}

func TestLRUTakesTheLongestUnusedChainFromItsEnd(t *testing.T) {
	x, _ := New(LRU)
	request(x, 1, 1, 2, 3)
	request(x, 2, 4, 5)
	request(x, 3, 1, 6)
	for _, want := range []uint64{3, 2, 5, 4, 6, 1} {
		if got := evictOne(x); got != want {
			t.Fatalf("evicted %d, want %d", got, want)
		}
	}
}

func TestAnUnknownPolicyIsRefusedWithTheKnownOnes(t *testing.T) {
	if _, err := New("fifo"); err == nil || err.Error() != `there is no eviction policy "fifo"; use alive or lru` {
		t.Fatal(err)
	}
}

func TestAliveOrdersARebuiltIndexByLastUse(t *testing.T) {
	x, _ := New(Alive)
	for _, key := range []uint64{3, 1, 2} {
		x.Restore(0, Block{key, 1}, at(int(key)*1000))
	}
	x.Resume(nil, at(4000))
	request(x, 5000, 4)
	for want := range uint64(4) {
		if got := evictOne(x); got != want+1 {
			t.Fatalf("evicted %d, want %d", got, want+1)
		}
	}
}

// One conversation comes back every 10 s, among one-off requests that flush an LRU cache every 6 s.
func TestAliveLearnsToKeepAConversationThatComesBack(t *testing.T) {
	hits := map[string]int{}
	for _, policy := range Policies() {
		x, _ := New(policy)
		for second := range 2000 {
			if key := uint64(10 + 2*second); second%10 != 0 {
				request(x, second, key, key+1)
			} else {
				if x.Has(2) {
					hits[policy]++
				}
				request(x, second, 1, 2)
			}
			for x.Size() > 12 {
				evictOne(x)
			}
		}
	}
	if hits[LRU] != 0 || hits[Alive] < 150 {
		t.Errorf("hits of 200: %v", hits)
	}
}

func TestAliveForgetsWhatWasEvictedLongAgo(t *testing.T) {
	x, _ := New(Alive)
	const chainLength = 256
	chain := make([]uint64, chainLength)
	for n := range 60 * fewGhosts / chainLength {
		for i := range chain {
			chain[i] = uint64(n*chainLength + i + 1)
		}
		for request(x, n, chain...); x.Size() > 0; {
			evictOne(x)
		}
	}
	if h := x.habits; len(h.ghosts)+len(h.oldGhosts) > 2*fewGhosts+2 || len(h.waiting) > 2*fewGhosts/chainLength+20 {
		t.Errorf("it holds %d ghosts and %d visits", len(h.ghosts)+len(h.oldGhosts), len(h.waiting))
	}
}

func TestEveryPolicyEvictsLeavesOnlyAndCountsSizes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		x, _ := New(rapid.SampledFrom(Policies()).Draw(t, "policy"))
		held := map[uint64]bool{} // a key's children are 4×key+1 to 4×key+3
		for range 40 {
			var chain []uint64
			var key uint64
			for _, turn := range rapid.SliceOfN(rapid.Uint64Range(1, 3), 1, 5).Draw(t, "path") {
				key = 4*key + turn
				chain, held[key] = append(chain, key), true
			}
			request(x, rapid.IntRange(0, 1e8).Draw(t, "second"), chain...) // a clock may jump back
			for x.Size() > 8 {
				key := evictOne(x)
				if !held[key] || held[4*key+1] || held[4*key+2] || held[4*key+3] {
					t.Fatalf("%d is no leaf of %v", key, held)
				}
				delete(held, key)
			}
			if x.Size() != int64(len(held)) {
				t.Fatalf("size %d with %d blocks", x.Size(), len(held))
			}
		}
	})
}
