package evict

import "math"

// pace is how much longer a conversation's recent gaps were than everyone's, in logarithms.
type pace struct{ sum, gaps float64 }

const (
	paceMemory = 32 // in gaps
	pacePrior  = 1
)

func (p pace) slowness() float64 { return p.sum / (p.gaps + pacePrior) }

// paces learns how far a conversation's earlier gaps foretell its next one.
type paces struct {
	centre, gaps float64 // the mean logarithm of a gap, and of how many
	slope        tally   // least squares, of the next gap on slowness
}

// shift is the logarithm of how much longer than usual the next gap should be.
func (ps *paces) shift(p pace) float64 { return max(0, min(1, ps.slope.ratio(1))) * p.slowness() }

// after learns from a gap, and returns the conversation's pace with it.
func (ps *paces) after(p pace, gap float64) pace {
	logGap := math.Log1p(gap)
	if ps.gaps == 0 {
		ps.centre = logGap
	}
	// A surprise counts only so far, or one long pause would make a quick conversation slow.
	shift := ps.shift(p)
	off := shift + max(-1, min(1, logGap-ps.centre-shift))
	ps.gaps = min(ps.gaps+1, memory)
	ps.centre += off / ps.gaps
	ps.slope.add(off*p.slowness(), p.slowness()*p.slowness(), memory)
	const keep = 1 - 1.0/paceMemory
	return pace{p.sum*keep + off, p.gaps*keep + 1}
}
