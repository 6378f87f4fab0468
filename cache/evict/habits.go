package evict

import (
	"math"
	"slices"
	"time"
)

const (
	// Evicted blocks are remembered as ghosts, so that returns after an eviction are seen. They come in two
	// generations, each twice as many as the cached blocks: a return much later than that says nothing
	// about what is worth keeping. Past manyGhosts, memory matters more, and a generation is half the blocks.
	fewGhosts, manyGhosts = 1 << 9, 1 << 17
	// updateBudget is the number of visits, and of leaves, that may be gone over again for each request.
	updateBudget = 128
	// requestSpan is how long a block that was added or loaded is kept for the save that should follow.
	requestSpan = int64(time.Minute)
	reusePrior  = 4 // in returns
)

// habits watches how conversations come back, and values blocks by that.
type habits struct {
	forecast forecast
	paces    paces
	reuse    [turnClasses + 1][parts]tally // the share of each part that a return takes

	now     int64
	waiting []*visit
	// ticks counts the times that now has moved. The others are its value at the last fit and the last appraisal.
	ticks, fitted, appraised int
	stale                    bool // no appraisal has been made with this forecast

	ghosts, oldGhosts map[uint64]claim // of blocks that are not cached
}

func newHabits() *habits {
	h := &habits{stale: true, ghosts: map[uint64]claim{}}
	h.forecast.fit()
	return h
}

// arrive gives a new block the claim that its ghost had.
func (h *habits) arrive(n *node) {
	h.advance(n.used)
	for _, ghosts := range []map[uint64]claim{h.ghosts, h.oldGhosts} {
		if c, ok := ghosts[n.Key]; ok {
			n.claim = c
			delete(ghosts, n.Key)
		}
	}
	n.busy = n.visit == nil
}

func (h *habits) depart(n *node) {
	if n.visit != nil {
		h.ghosts[n.Key] = n.claim
	}
}

// forget drops the older generation of ghosts once the newer is full.
func (h *habits) forget(blocks int) {
	if len(h.ghosts) <= max(fewGhosts, min(2*blocks, manyGhosts), blocks/2) {
		return
	}
	for _, c := range h.oldGhosts {
		c.visit.held[c.part]--
	}
	h.ghosts, h.oldGhosts = map[uint64]claim{}, h.ghosts
}

// foresee observes a chain that goes on from stored, which may be nil, with keys that are not cached. They are ghosts until they are.
func (h *habits) foresee(stored *node, s Save) {
	tip := stored
	for _, key := range s.Keys {
		tip = &node{Block: Block{Key: key}, parent: tip}
		h.arrive(tip)
	}
	end := added
	if s.Terminal {
		end = terminal
	}
	h.observe(tip, end, s.Request, s.At.UnixNano())
	tip.visit.wanted = s.Wanted
	for ; tip != stored; tip = tip.parent {
		h.depart(tip)
	}
}

// observe hands a chain to its request's visit. A new visit continues an earlier one if it takes most of its own blocks.
func (h *habits) observe(tip *node, end part, request string, now int64) {
	h.advance(now)
	earlier, continues := predecessor(tip)
	if earlier != nil && request != "" && earlier.request == request {
		// The wait for the next turn starts only now.
		h.forecast.addWait(earlier.traits, 0, earlier.idle(earlier.at, earlier.counted), -1)
		earlier.at, earlier.counted = h.now, h.now
		earlier.take(tip, end, nil)
		return
	}
	v := &visit{request: request, at: h.now, counted: h.now, turn: 1, stake: math.MaxInt64}
	switch {
	case earlier == nil:
		v.take(tip, end, nil)
	case !continues:
		v.take(tip, end, nil)
		h.countWait(earlier)
		earlier.leave(branched)
	default:
		before := earlier.held
		v.take(tip, end, earlier)
		v.turn, v.pace = earlier.turn+1, h.paces.after(earlier.pace, elapsed(earlier.at, v.at))
		h.countReturn(earlier, before)
	}
	h.await(v)
}

// await starts the wait for the next turn, once v has its blocks.
func (h *habits) await(v *visit) {
	v.stretch, v.traits = math.Exp(h.paces.shift(v.pace)), v.describe()
	h.waiting = append(h.waiting, v)
}

// countReturn learns from a visit that has just been continued, and that held so much before.
func (h *habits) countReturn(v *visit, before [parts]int64) {
	h.countWait(v)
	h.forecast.addReturn(v.traits, v.idle(v.at, h.now))
	for p := history; p <= last; p++ {
		if before[p] > 0 {
			h.reuse[v.traits[turnTrait]][p].add(1-float64(v.held[p])/float64(before[p]), 1, memory)
		}
	}
	v.leave(continued)
}

// advance moves the clock, and refits the forecast as often as the budget allows.
func (h *habits) advance(now int64) {
	if now <= h.now {
		return
	}
	h.now = now
	if h.ticks++; (h.ticks-h.fitted)*updateBudget < len(h.waiting) {
		return
	}
	h.waiting = slices.DeleteFunc(h.waiting, func(v *visit) bool { return v.own()+v.held[terminal] == 0 })
	for _, v := range h.waiting {
		h.countWait(v)
	}
	h.forecast.fit()
	h.fitted = h.ticks
}

func (h *habits) countWait(v *visit) {
	h.forecast.addWait(v.traits, v.idle(v.at, v.counted), v.idle(v.at, h.now), 1)
	v.counted = h.now
}

// appraisalDue reports whether to value all the leaves afresh, and takes it that the caller will.
func (h *habits) appraisalDue(leaves int) bool {
	if !h.stale && (h.ticks-h.appraised)*updateBudget < leaves {
		return false
	}
	h.appraised, h.stale = h.ticks, false
	return true
}

func (h *habits) worth(n *node) float64 {
	if h.forecast.returns < minReturns {
		return 0 // which leaves the order of use
	}
	v := n.visit
	if (n.busy || v != nil && v.wanted) && h.now-n.used < requestSpan { // evicting it would only make the save write it again, or fail
		return math.Inf(1)
	}
	if v == nil {
		return h.forecast.worth(elapsed(n.used, h.now))
	}
	worth := h.forecast.factor(v.traits) * h.forecast.worth(v.idle(n.used, h.now)) / v.stretch
	if n.part == shared { // others may come for it
		return max(worth, h.forecast.worth(elapsed(n.used, h.now)))
	}
	return worth * h.reuse[v.traits[turnTrait]][n.part].ratio(reusePrior)
}
