package evict

import (
	"cmp"
	"encoding/json"
	"math"
	"slices"
	"time"
)

// lessons is what an index passes on to the one that replaces it after a restart.
type lessons struct {
	Sums   []float32     `json:"sums"`
	Visits []visitRecord `json:"visits"` // the latest first
}

// visitRecord is a visit, known by one of its leaves.
type visitRecord struct {
	Leaf     uint64     `json:"k"`
	Terminal bool       `json:"e,omitempty"`
	Own      int64      `json:"n"` // how many blocks from the leaf on are not shared
	At       int64      `json:"t"` // Unix milliseconds
	Turn     int64      `json:"u"`
	Pace     [2]float32 `json:"p"`
	Fate     uint8      `json:"f,omitempty"`
}

// At most about this much JSON holds the sums, and one visit.
const sumsBytes, visitBytes = 6 << 10, 100

// sums lists all that has been learnt of the traffic as a whole.
func (h *habits) sums() []*float64 {
	sums := []*float64{&h.paces.centre, &h.paces.gaps, &h.paces.slope.seen, &h.paces.slope.outOf}
	add := func(tallies []tally) {
		for i := range tallies {
			sums = append(sums, &tallies[i].seen, &tallies[i].outOf)
		}
	}
	add(h.forecast.curve[:])
	for i := range h.forecast.factors {
		add(h.forecast.factors[i][:])
	}
	for i := range h.reuse {
		add(h.reuse[i][:])
	}
	for i := range h.forecast.gaps {
		sums = append(sums, &h.forecast.gaps[i])
	}
	return sums
}

// Lessons returns what the policy has learnt, with as many of the latest conversations as fit in about maxBytes.
// It is JSON that holds times, counts and block keys, or nil if there is nothing to keep.
func (x *Index) Lessons(maxBytes int) []byte {
	h, most := x.habits, (maxBytes-sumsBytes)/visitBytes
	if h == nil || len(x.nodes) == 0 || most < 1 {
		return nil
	}
	var l lessons
	for _, sum := range h.sums() {
		l.Sums = append(l.Sums, float32(*sum))
	}
	since := int64(math.MinInt64) // which spares sorting all the leaves
	if len(h.waiting) > 4*most {
		since = h.waiting[len(h.waiting)-4*most].at
	}
	var leaves []*node
	for _, n := range x.leaves[byUse].nodes {
		if n.visit != nil && n.part != shared && n.visit.at >= since {
			leaves = append(leaves, n)
		}
	}
	slices.SortFunc(leaves, func(a, b *node) int { return cmp.Compare(b.visit.at, a.visit.at) })
	for _, leaf := range leaves[:min(most, len(leaves))] {
		v := leaf.visit
		r := visitRecord{
			Leaf: leaf.Key, Terminal: leaf.part == terminal, At: v.at / int64(time.Millisecond), Turn: v.turn,
			Pace: [2]float32{float32(v.pace.sum), float32(v.pace.gaps)}, Fate: v.traits[fateTrait],
		}
		for n := leaf; n != nil && n.visit == v && n.part != shared; n = n.parent {
			r.Own++
		}
		l.Visits = append(l.Visits, r)
	}
	text, _ := json.Marshal(l) // it fails only for an infinite sum, and nil is right for that
	return text
}

// Resume follows the calls of Restore, with the Lessons of an earlier index. They may be out of date. If they
// are nil or of another version, the policy learns afresh.
func (x *Index) Resume(text []byte, now time.Time) {
	h := x.habits
	if h == nil {
		return
	}
	var l lessons
	sums := h.sums()
	if json.Unmarshal(text, &l) == nil && len(l.Sums) == len(sums) {
		for i, sum := range sums {
			*sum = float64(l.Sums[i])
		}
		for _, r := range l.Visits {
			h.resume(r, x.nodes[r.Leaf], now.UnixNano())
		}
		slices.Reverse(h.waiting)
	}
	h.now, h.stale = max(h.now, now.UnixNano()), true
	h.forecast.fit()
}

// resume gives a visit those of its blocks that no later one has. The time in which nobody could return is no wait.
func (h *habits) resume(r visitRecord, leaf *node, now int64) {
	if leaf == nil || leaf.visit != nil {
		return
	}
	v := &visit{at: min(r.At*int64(time.Millisecond), now), counted: now, turn: r.Turn, pace: pace{float64(r.Pace[0]), float64(r.Pace[1])}}
	for n := leaf; n != nil && n.visit == nil; n, r.Own = n.parent, r.Own-1 {
		n.claim = claim{v, history}
		if r.Own <= 0 {
			n.part = shared
		} else if n == leaf && r.Terminal {
			n.part = terminal
		}
		v.held[n.part]++
	}
	v.stake = v.own()
	h.await(v)
	v.leave(r.Fate)
}
