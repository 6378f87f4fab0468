package evict

import (
	"math/bits"
	"time"
)

// visit is one request's use of a chain, and the wait for the next turn that follows it.
type visit struct {
	at, counted int64 // when it was made, and up to when its wait is in the forecast
	turn        int64
	grown       int64 // the size of the blocks that it was the first to use
	pace        pace
	stretch     float64 // its idle time counts this many times slower
	traits      traits
	held        [parts]int64 // the size of the blocks, cached or ghosts, that nothing has used since
}

// part is what a block is to the visit that last used it.
type part uint8

const (
	shared  part = iota // a prefix that other conversations use too
	history             // from the turn before
	added
	last // often incomplete, and then replaced by the next turn
	parts
)

// The values of fateTrait.
const (
	intact    = iota
	branched  // a later request took less than half of its blocks
	continued // one took the most, and left the rest behind
)

// turnClasses are turn 1, 2–3, 4–7, 8–15 and later.
const turnClasses = 5

// claim ties a block to the visit that last used it.
type claim struct {
	visit *visit // nil if none is known
	part  part
}

// own is the size of the blocks that tell whether the conversation has come back.
func (v *visit) own() int64 { return v.held[history] + v.held[added] + v.held[last] }

func (v *visit) idle(from, to int64) float64 { return seconds(to-from) / v.stretch }

func (v *visit) describe() traits {
	return traits{
		turnTrait:   min(log2(v.turn), turnClasses),
		growthTrait: 1 + log2(v.grown)/2,
		sizeTrait:   1 + log2(v.own())/2,
		fateTrait:   intact,
	}
}

// completedBy reports whether next belongs to the same request: a save that soon follows a load of its start.
func (v *visit) completedBy(next *visit) bool {
	return next.at <= v.at || v.grown == 0 && next.grown > 0 && next.at-v.at < requestSpan
}

// predecessor finds the visit whose blocks reach furthest along a chain, if the chain has any that
// are that visit's own. It continues that visit if it has most of them.
func predecessor(tip *node) (earlier *visit, continues bool) {
	var taken, furthest int64
	for n := tip; n != nil; n = n.parent {
		if earlier == nil {
			earlier, furthest = n.visit, n.Size
		}
		if n.visit == earlier && n.part != shared {
			taken += n.Size
		}
	}
	if taken == 0 {
		return nil, false
	}
	// A last block that is left behind weighs no more than another: it may be a snapshot, which no later turn takes.
	return earlier, 2*taken >= earlier.own()-max(0, earlier.held[last]-furthest)
}

// take claims a chain for v, which continues the visit before, if that is not nil.
func (v *visit) take(tip *node, before *visit) {
	for n := tip; n != nil; n = n.parent {
		p := shared
		if n.visit == nil {
			p = added
			v.grown += n.Size
		} else {
			n.visit.held[n.part] -= n.Size
			if n.visit == before && n.part != shared {
				p = history
			}
		}
		if n == tip {
			p = last
		}
		n.claim, n.unused = claim{v, p}, false
		v.held[p] += n.Size
	}
}

func log2(n int64) uint8 { return uint8(bits.Len64(uint64(n))) }

func seconds(nanos int64) float64 { return max(0, time.Duration(nanos).Seconds()) }
