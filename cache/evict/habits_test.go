package evict

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"
)

func newAlive() *Index {
	x, _ := New(Alive)
	return x
}

// turn is a request by conversation c, which has n blocks by now.
type turn struct{ second, c, n int }

func (t turn) chain() (keys []uint64) {
	for i := range t.n {
		keys = append(keys, uint64((t.c+1)<<16+i))
	}
	return keys
}

// talks starts a conversation every 20 s. Each has ten turns, and grows by a block a turn.
func talks(gap func(c int) int) (turns []turn) {
	for c := range 100 {
		for n, second := 10, 20*c; n < 20; n, second = n+1, second+gap(c) {
			turns = append(turns, turn{second, c, n})
		}
	}
	slices.SortStableFunc(turns, func(a, b turn) int { return cmp.Compare(a.second, b.second) })
	return turns
}

func hitRate(policy string, room int64, turns []turn) float64 {
	x, _ := New(policy)
	hits, total := 0, 0
	for _, t := range turns {
		chain := t.chain()
		for _, key := range chain {
			if total++; x.Has(key) {
				hits++
			}
		}
		for request(x, t.second, chain...); x.Size() > room; {
			evictOne(x)
		}
	}
	return float64(hits) / float64(total)
}

func TestAliveKeepsPartOfALoopThatDoesNotFit(t *testing.T) {
	turns := talks(func(int) int { return 41 })
	if lru, alive := hitRate(LRU, 150, turns), hitRate(Alive, 150, turns); lru > 0.1 || alive < 0.35 {
		t.Errorf("lru %.2f, alive %.2f", lru, alive)
	}
}

func TestAliveIsLevelWithLRUWhenReturnsAreRandom(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	turns := talks(func(int) int { return 1 + int(40*random.ExpFloat64()) })
	for _, room := range []int64{100, 300, 900} {
		if lru, alive := hitRate(LRU, room, turns), hitRate(Alive, room, turns); alive < lru-0.01 {
			t.Errorf("%d blocks: lru %.3f, alive %.3f", room, lru, alive)
		}
	}
}

func TestAliveGivesUpASlowConversationBeforeAQuickOne(t *testing.T) {
	x := newAlive()
	for _, t := range talks(func(c int) int { return 10 + 50*(c%2) }) {
		request(x, t.second, t.chain()...)
	}
	for x.Size() > 0 {
		evictOne(x)
	}
	const quick, slow = 200, 201
	for n := range 5 {
		request(x, 3000+60*n+1, turn{c: slow, n: 10 + n}.chain()...)
		if n == 3 {
			for n := range 5 {
				request(x, 3200+10*n, turn{c: quick, n: 10 + n}.chain()...)
			}
		}
	}
	if c := evictOne(x)>>16 - 1; c != slow { // though it was served last
		t.Errorf("evicted from conversation %d", c)
	}
}

func TestAliveLearnsThatALastBlockIsNeverReused(t *testing.T) {
	const firstPartial = 1 << 40
	x := newAlive()
	for i, t := range talks(func(int) int { return 41 })[:500] {
		request(x, t.second, append(t.chain(), uint64(firstPartial+i))...)
	}
	for range 300 {
		if key := evictOne(x); key < firstPartial && x.nodes[key&^0xffff].visit.turn < 10 {
			t.Fatalf("evicted %x, of a live conversation", key)
		}
	}
}

func TestRequestsThatShareOnlyASystemPromptAreNoConversation(t *testing.T) {
	x := newAlive()
	request(x, 1, 1, 2, 3, 4, 5, 6, 7)
	for second := 2; second < 20; second++ {
		request(x, second, 1, 2, uint64(100+second))
	}
	if turn := x.nodes[119].visit.turn; turn != 1 {
		t.Errorf("turn %d", turn)
	}
}

func TestAliveDoesNotEvictTheSaveThatItMakesRoomFor(t *testing.T) {
	x := newAlive()
	for _, turn := range talks(func(int) int { return 41 }) {
		var parent uint64
		for _, key := range turn.chain() {
			x.Add(parent, Block{key, 1}, at(turn.second))
			parent = key
		}
		for x.Size() > 100 {
			if evictOne(x) == parent {
				t.Fatalf("evicted the save of %+v", turn)
			}
		}
		x.Use(parent, at(turn.second))
	}
}
