package evict

import (
	"math"
	"math/bits"
)

// visit is one request's use of a chain, and the wait for the next turn that follows it.
type visit struct {
	request     string
	at, counted int64 // when it last saved, and up to when its wait is in the forecast
	wanted      bool
	turn        int64
	pace        pace
	stretch     float64 // its idle time counts this many times slower
	traits      traits
	held        [parts]int64 // how many blocks, cached or ghosts, nothing has used since
	// stake counts its own blocks in the shortest chain that it saved. A next turn may drop the rest, such as a reply's reasoning.
	stake int64
}

// part is what a block is to the visit that last used it.
type part uint8

const (
	shared  part = iota // a prefix that other conversations use too
	history             // from the turn before
	added
	last     // often incomplete, and then replaced by the next turn
	terminal // see Save.Terminal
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

// own counts the blocks that tell whether the conversation has come back.
func (v *visit) own() int64 { return v.held[history] + v.held[added] + v.held[last] }

func (v *visit) idle(from, to int64) float64 { return elapsed(from, to) / v.stretch }

func (v *visit) describe() traits {
	return traits{
		turnTrait: min(log2(v.turn), turnClasses),
		paceTrait: 1 + uint8(max(0, min(12, math.Round(6+4*v.pace.slowness())))),
		sizeTrait: 1 + min(log2(v.own()), traitValues-2),
		fateTrait: intact,
	}
}

// leave records what a later request has done to v. Once it is continued, its other traits no longer describe what is left.
func (v *visit) leave(fate uint8) {
	if fate >= continued {
		v.traits = traits{fateTrait: continued}
	} else {
		v.traits[fateTrait] = max(v.traits[fateTrait], fate)
	}
}

// predecessor finds the visit whose blocks reach furthest along a chain, if the chain has any that
// are that visit's own. It continues that visit if it has most of them.
func predecessor(tip *node) (earlier *visit, continues bool) {
	var taken int64
	found := false
	for n := tip; n != nil; n = n.parent {
		if earlier == nil {
			earlier = n.visit
		}
		if n.visit == earlier && n.part != shared {
			found = true
			if n.part != terminal {
				taken++
			}
		}
	}
	if !found {
		return nil, false
	}
	return earlier, 2*taken >= min(earlier.stake, earlier.own())
}

// take claims a chain for v, which continues the visit before, if that is not nil. The tip is the part end, unless that is added.
func (v *visit) take(tip *node, end part, before *visit) {
	var stake int64
	for n := tip; n != nil; n = n.parent {
		p := shared
		switch {
		case n == tip && end != added:
			p = end
		case n.visit == nil:
			p = added
		case n.visit == v:
			p = n.part
		case n.visit == before && n.part != shared:
			p = history
		}
		if n.visit != nil {
			n.visit.held[n.part]--
		}
		n.claim, n.busy = claim{v, p}, false
		v.held[p]++
		if p != shared && p != terminal {
			stake++
		}
	}
	v.stake = min(v.stake, stake)
}

func log2(n int64) uint8 { return uint8(bits.Len64(uint64(n))) }
