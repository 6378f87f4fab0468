package evict

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// store drives an index as the KV store does: it announces a chain, and then makes room block by block.
type store struct {
	*Index
	room int64
}

func (s *store) save(save Save, lastSize int64) {
	s.Saving(save)
	var parent uint64
	for i, key := range save.Keys {
		size := int64(1)
		if i == len(save.Keys)-1 {
			size = lastSize
		}
		s.Add(parent, Block{key, size}, save.At)
		for s.Size() > s.room {
			evictOne(s.Index)
		}
		if !s.Has(key) {
			return
		}
		parent = key
	}
}

func (s *store) restart(now time.Time, maxBytes int) {
	fresh := newAlive()
	var restore func(n *node) uint64
	restore = func(n *node) uint64 {
		if n == nil {
			return 0
		}
		fresh.Restore(restore(n.parent), n.Block, time.Unix(0, n.used))
		return n.Key
	}
	for _, n := range s.nodes {
		restore(n)
	}
	fresh.Resume(s.Lessons(maxBytes), now)
	s.Index = fresh
}

func (s *store) hitRate(turns []turn, serve func(i int, t turn)) float64 {
	hits, total := 0, 0
	for i, t := range turns {
		for _, key := range t.chain() {
			if total++; s.Has(key) {
				hits++
			}
		}
		serve(i, t)
	}
	return float64(hits) / float64(total)
}

func unevenTalks() []turn {
	random := rand.New(rand.NewPCG(5, 6))
	return talks(func(c int) int { return 20 + 30*(c%3) + random.IntN(10) })
}

func TestAStoreHitsAsTheSimulatorDoes(t *testing.T) {
	const room = 150
	turns := unevenTalks()
	want, lru := hitRate(Alive, room, turns), hitRate(LRU, room, turns)
	if want < lru+0.15 {
		t.Fatalf("alive %.3f, lru %.3f: the traffic does not tell them apart", want, lru)
	}
	for name, serve := range map[string]func(s *store, i int, t turn){
		"one save": func(s *store, _ int, t turn) { s.save(Save{Keys: t.chain(), At: at(t.second)}, 1) },
		"several saves": func(s *store, i int, t turn) {
			s.save(Save{Keys: t.chain()[:t.n-1], At: at(t.second), Request: fmt.Sprint(i)}, 1)
			s.save(Save{Keys: t.chain(), At: at(t.second).Add(time.Second / 2), Request: fmt.Sprint(i)}, 1)
		},
		"restarts": func(s *store, i int, t turn) {
			if i%200 == 0 {
				s.restart(at(t.second), 1<<16)
			}
			s.save(Save{Keys: t.chain(), At: at(t.second)}, 1)
		},
	} {
		s := &store{newAlive(), room}
		got := s.hitRate(turns, func(i int, t turn) { serve(s, i, t) })
		t.Logf("%s: %.3f, the simulator %.3f, lru %.3f", name, got, want, lru)
		if math.Abs(got-want) > 0.03 {
			t.Errorf("%s: %.3f, the simulator %.3f", name, got, want)
		}
	}
}

func TestALoadALongReplyAndThePrefillOfTheNextTurnAreOneTurn(t *testing.T) {
	s := &store{newAlive(), math.MaxInt64}
	prompt := []uint64{1, 2}
	for n := range uint64(3) {
		request, second := fmt.Sprint(n), 1000*int(n+1)
		s.Loaded(prompt[len(prompt)-1], at(second))
		s.save(Save{Keys: prompt, At: at(second + 1), Request: request}, 1)
		reasoning := turn{c: int(n), n: 50}.chain() // which the next prompt drops
		s.save(Save{Keys: slices.Concat(prompt, reasoning), At: at(second + 600), Request: request}, 1)
		prompt = append(prompt, 10+n)
		s.save(Save{Keys: prompt, At: at(second + 602), Request: request}, 1)
		if v := s.nodes[10+n].visit; v.turn != int64(n+1) || v.at != at(second+602).UnixNano() {
			t.Errorf("turn %d counts as %d, and waits since %v", n+1, v.turn, time.Duration(v.at))
		}
	}
}

// The engine serves these turns from its memory, so no snapshot is ever loaded.
func TestTheLatestSnapshotsOutliveThoseOfEarlierTurns(t *testing.T) {
	const size = 1000
	snapshotAt := func(t turn, back int) uint64 { return 1<<40 + uint64(t.c<<16+t.n<<1+back) }
	s := &store{newAlive(), 60 * size}
	kept, turns := 0, 0
	for i, t := range talks(func(int) int { return 41 }) {
		if before := (turn{c: t.c, n: t.n - 1}); i > 500 && t.n > 10 {
			if turns++; s.Has(snapshotAt(before, 0)) && s.Has(snapshotAt(before, 1)) {
				kept++
			}
		}
		for _, back := range []int{1, 0} {
			keys := append(t.chain()[:t.n-back], snapshotAt(t, back))
			s.save(Save{Keys: keys, At: at(t.second), Request: fmt.Sprint(i), Terminal: true}, size)
		}
	}
	if v := s.nodes[snapshotAt(turn{c: 99, n: 19}, 0)].visit; v.turn != 10 {
		t.Errorf("the tenth turn counts as %d", v.turn)
	}
	if kept < turns*95/100 {
		t.Errorf("%d of %d turns found both snapshots of the turn before", kept, turns)
	}
}

func TestAWantedChainIsStoredWhereAnotherIsTurnedAway(t *testing.T) {
	s := &store{newAlive(), 150}
	turns := talks(func(int) int { return 41 })[:500]
	s.hitRate(turns, func(_ int, t turn) { s.save(Save{Keys: t.chain(), At: at(t.second)}, 1) })
	for c, wanted := range []bool{false, true} {
		keys := turn{c: 200 + c, n: 140}.chain()
		s.save(Save{Keys: keys, At: at(turns[499].second + 1), Wanted: wanted}, 1)
		if s.Has(keys[139]) != wanted {
			t.Errorf("wanted %v, stored %v", wanted, !wanted)
		}
	}
}

func TestLessonsFitTheirRoomAndUnreadableOnesAreIgnored(t *testing.T) {
	s := &store{newAlive(), math.MaxInt64}
	for i := range 2000 {
		s.save(Save{Keys: []uint64{math.MaxUint64 - uint64(i/4)}, At: at(2e9 + i*i)}, 1)
	}
	text := s.Lessons(16 << 10)
	if len(text) < 8<<10 || len(text) > 16<<10 {
		t.Errorf("%d bytes", len(text))
	}
	for _, text := range []string{string(text[:len(text)/2]), `{"sums":[1,2]}`, ""} {
		x := newAlive()
		x.Restore(0, Block{2, 1}, at(2))
		x.Restore(0, Block{1, 1}, at(1))
		x.Resume([]byte(text), at(9))
		if evictOne(x) != 1 {
			t.Errorf("%.20q: the order is not that of use", text)
		}
	}
}

func TestAnIndexRanksByItsLongestUnusedBlockWhateverItsVictim(t *testing.T) {
	x := newAlive()
	for _, t := range talks(func(int) int { return 41 })[:500] {
		request(x, t.second, t.chain()...)
	}
	differed := false
	for x.Size() > 0 {
		victim, _ := x.Next()
		if len(x.IdleSince(time.Unix(0, victim.Rank))) > 0 || len(x.IdleSince(time.Unix(0, victim.Rank+1))) == 0 {
			t.Fatalf("%d is not the oldest use", victim.Rank)
		}
		differed = differed || x.nodes[victim.Key].used != victim.Rank
		x.Remove(victim.Key)
	}
	if !differed {
		t.Error("every victim was the oldest")
	}
}

// BenchmarkAMillionBlocks times a turn of 16 to 64 blocks in a full index.
func BenchmarkAMillionBlocks(b *testing.B) {
	for _, policy := range Policies() {
		b.Run(policy, func(b *testing.B) {
			index, _ := New(policy)
			s, i := &store{index, 1 << 20}, 0
			serve := func() {
				i++
				s.save(Save{Keys: turn{c: i/4 + 1000*(3-i%4), n: 16 * (1 + i%4)}.chain(), At: at(i)}, 1)
			}
			for i < 1<<17 {
				serve()
			}
			for b.Loop() {
				serve()
			}
		})
	}
}
