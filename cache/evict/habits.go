package evict

import (
	"math"
	"slices"
	"time"
)

const (
	// minGhosts is how many evicted blocks are remembered, at least, so that returns after an eviction are seen.
	minGhosts = 1 << 18
	// updateBudget is the number of visits, and of leaves, that may be gone over again for each request.
	updateBudget = 128
	// requestSpan is how far apart the calls for one request are taken to be, at most.
	requestSpan = int64(time.Minute)
	reusePrior  = 4 // in returns
)

// ghost is what is kept of an evicted block.
type ghost struct {
	claim
	size int64
}

// habits watches how conversations come back, and values blocks by that.
type habits struct {
	forecast forecast
	paces    paces
	reuse    [turnClasses + 1][parts]tally // the share of each part that a return takes

	now     int64
	waiting []*visit
	// ticks counts the times that now has moved. The others are its value at the last fit and the last appraisal.
	ticks, fitted, appraised int

	blocks            int
	ghosts, oldGhosts map[uint64]ghost
}

func newHabits() *habits {
	h := &habits{ghosts: map[uint64]ghost{}}
	h.forecast.fit()
	return h
}

func (h *habits) arrive(n *node) {
	h.advance(n.used)
	h.blocks++
	n.unused = true
	for _, ghosts := range []map[uint64]ghost{h.ghosts, h.oldGhosts} {
		if g, ok := ghosts[n.Key]; ok {
			n.claim = g.claim
			g.visit.held[g.part] += n.Size - g.size
			delete(ghosts, n.Key)
		}
	}
}

func (h *habits) depart(n *node) {
	h.blocks--
	if n.visit != nil {
		h.ghosts[n.Key] = ghost{n.claim, n.Size}
	}
	if len(h.ghosts) > max(minGhosts, h.blocks)/2 {
		for _, g := range h.oldGhosts {
			g.visit.held[g.part] -= g.size
		}
		h.ghosts, h.oldGhosts = map[uint64]ghost{}, h.ghosts
	}
}

// observe hands a chain to a new visit. That visit continues an earlier one if it takes most of its own blocks.
func (h *habits) observe(tip *node, now int64) {
	h.advance(now)
	// Neither a use from the past, as when the index is rebuilt, nor a load of part of a chain is a turn.
	if now < h.now-requestSpan || !tip.unused && tip.part != last {
		tip.unused = false
		return
	}
	v := &visit{at: now, counted: now, turn: 1}
	switch earlier, continues := predecessor(tip); {
	case earlier == nil:
		v.take(tip, nil)
	case !continues:
		v.take(tip, nil)
		h.countWait(earlier)
		earlier.traits[fateTrait] = max(earlier.traits[fateTrait], branched)
	default:
		h.resume(earlier, v, tip)
	}
	v.stretch, v.traits = math.Exp(h.paces.shift(v.pace)), v.describe()
	h.waiting = append(h.waiting, v)
}

// resume makes v the successor of earlier, and learns from the return.
func (h *habits) resume(earlier, v *visit, tip *node) {
	before := earlier.held
	v.take(tip, earlier)
	if earlier.completedBy(v) {
		v.turn, v.pace, v.grown = earlier.turn, earlier.pace, earlier.grown+v.grown
	} else {
		v.turn, v.pace = earlier.turn+1, h.paces.after(earlier.pace, seconds(v.at-earlier.at))
		h.countWait(earlier)
		h.forecast.addReturn(earlier.traits, earlier.idle(earlier.at, v.at))
		for p, size := range before {
			if size > 0 {
				h.reuse[earlier.traits[turnTrait]][p].add(1-float64(earlier.held[p])/float64(size), 1, memory)
			}
		}
	}
	earlier.traits = traits{fateTrait: continued}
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
	h.waiting = slices.DeleteFunc(h.waiting, func(v *visit) bool { return v.own() == 0 })
	for _, v := range h.waiting {
		h.countWait(v)
	}
	h.forecast.fit()
	h.fitted = h.ticks
}

func (h *habits) countWait(v *visit) {
	h.forecast.addWait(v.traits, v.idle(v.at, v.counted), v.idle(v.at, h.now))
	v.counted = h.now
}

// appraisalDue reports whether to value all the leaves afresh, and takes it that the caller will.
func (h *habits) appraisalDue(leaves int) bool {
	if h.appraised > 0 && (h.ticks-h.appraised)*updateBudget < leaves {
		return false
	}
	h.appraised = h.ticks
	return true
}

func (h *habits) worth(n *node) float64 {
	if n.unused && n.used >= h.now { // the store makes room for a save before it reports the use
		return math.Inf(1)
	}
	v := n.visit
	if v == nil {
		return h.forecast.worth(seconds(h.now - n.used))
	}
	worth := h.forecast.factor(v.traits) * h.forecast.worth(v.idle(n.used, h.now)) / v.stretch
	if n.part == shared { // others may come for it
		return max(worth, h.forecast.worth(seconds(h.now-n.used)))
	}
	return worth * h.reuse[v.traits[turnTrait]][n.part].ratio(reusePrior)
}
