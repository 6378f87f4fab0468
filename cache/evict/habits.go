package evict

import (
	"math"
	"math/bits"
	"slices"
	"time"
)

const (
	// A visit's class is its turn in a conversation (1, 2–3, 4–7, later), until it is continued.
	turnClasses = 4
	continued   = turnClasses
	classes     = turnClasses + 1

	// minGhosts is how many evicted blocks are remembered, at least, so that returns after an eviction are seen.
	minGhosts = 1 << 18
	// updateBudget is the number of waiting visits that may be gone over again for each request.
	updateBudget = 128
)

// visit is one request's use of a chain, and the wait for the next turn that follows it.
type visit struct {
	at, counted int64 // when it was made, and up to when its wait is in the forecast
	turn, class int
	held        int // blocks, cached or ghosts, that nothing has used since
}

// habits watches how conversations come back, and values blocks by that.
type habits struct {
	forecast forecast
	now      int64
	waiting  []*visit
	observed int // requests since the last update
	stale    bool

	blocks            int
	ghosts, oldGhosts map[uint64]*visit
}

func newHabits() *habits { return &habits{ghosts: map[uint64]*visit{}} }

func (h *habits) arrive(n *node) {
	h.now = max(h.now, n.used)
	h.blocks++
	for _, ghosts := range []map[uint64]*visit{h.ghosts, h.oldGhosts} {
		if v := ghosts[n.Key]; v != nil {
			n.visit = v
			delete(ghosts, n.Key)
		}
	}
}

func (h *habits) depart(n *node) {
	h.blocks--
	if n.visit != nil {
		h.ghosts[n.Key] = n.visit
	}
	if len(h.ghosts) > max(minGhosts, h.blocks)/2 {
		for _, v := range h.oldGhosts {
			v.held--
		}
		h.ghosts, h.oldGhosts = map[uint64]*visit{}, h.ghosts
	}
}

// observe hands a chain to a new visit. That visit continues an earlier one if it takes most of its blocks.
func (h *habits) observe(tip *node, now int64) {
	h.now = max(h.now, now)
	v := &visit{at: h.now, counted: h.now, turn: 1}
	var earlier *visit
	taken := 0
	for n := tip; n != nil; n = n.parent {
		if earlier == nil {
			earlier = n.visit
		}
		if n.visit != nil {
			n.visit.held--
			if n.visit == earlier {
				taken++
			}
		}
		n.visit = v
		v.held++
	}
	if earlier != nil && taken >= earlier.held {
		h.countWait(earlier)
		h.forecast.addReturn(earlier.class, seconds(h.now-earlier.at), float64(taken)/float64(taken+earlier.held))
		earlier.class, v.turn = continued, earlier.turn+1
	}
	v.class = min(bits.Len(uint(v.turn)), turnClasses) - 1
	h.waiting = append(h.waiting, v)

	if h.observed++; h.observed*updateBudget >= len(h.waiting) {
		h.waiting = slices.DeleteFunc(h.waiting, func(v *visit) bool {
			h.countWait(v)
			return v.held == 0
		})
		h.observed, h.stale = 0, true
	}
}

func (h *habits) countWait(v *visit) {
	h.forecast.addWait(v.class, seconds(v.counted-v.at), seconds(h.now-v.at))
	v.counted = h.now
}

// update reports whether the worth of blocks has changed.
func (h *habits) update() bool {
	if !h.stale {
		return false
	}
	h.forecast.fit()
	h.stale = false
	return true
}

func (h *habits) worth(n *node) float64 {
	if n.visit == nil { // it was there at the start
		return h.forecast.worth(0, seconds(h.now-n.used))
	}
	return h.forecast.worth(n.visit.class, seconds(h.now-n.visit.at))
}

func seconds(nanos int64) float64 { return math.Max(0, time.Duration(nanos).Seconds()) }
