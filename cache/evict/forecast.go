package evict

import (
	"math"
	"time"
)

// Idle times are counted in units, and fall into bins: under one unit, then three to each doubling, up to five months.
const (
	unit            = time.Second / 64
	binsPerDoubling = 3
	bins            = 30 * binsPerDoubling
)

var binStart = func() (start [bins + 1]float64) {
	for b := 1; b <= bins; b++ {
		start[b] = math.Exp2(float64(b-1) / binsPerDoubling)
	}
	return start
}()

func elapsed(from, to int64) float64 { return max(0, float64(to-from)/float64(unit)) }

func binOf(idle float64) int {
	if idle < 1 {
		return 0
	}
	return min(bins-1, 1+int(binsPerDoubling*math.Log2(idle)))
}

// tally estimates a ratio from two running sums.
type tally struct{ seen, outOf float64 }

// ratio is 1 until the sums outweigh the prior.
func (t tally) ratio(prior float64) float64 { return (t.seen + prior) / (t.outOf + prior) }

// add counts an event, and fades the sums so that they stand for about the last span events.
func (t *tally) add(seen, outOf, span float64) {
	keep := 1 - 1/span
	t.seen, t.outOf = t.seen*keep+seen, t.outOf*keep+outOf
}

// The traits of a visit. All but the last are logarithms, so that no unit or scale is assumed.
const (
	turnTrait = iota
	paceTrait
	sizeTrait
	fateTrait
	traitCount

	traitValues = 34
)

type traits [traitCount]uint8

// forecast is a proportional-hazards model: the rate at which conversations
// return is a curve over their idle time, times a factor for each trait.
type forecast struct {
	curve   [bins]tally                    // returns, out of the time waited
	factors [traitCount][traitValues]tally // returns, out of those to expect without the trait
	gaps    [bins]float64                  // recent returns

	rate [bins]float64
	// density is the most returns to expect for each unit of keeping a block (its Gittins index).
	density [bins]float64
	returns float64 // the sum of gaps
	usual   float64 // the median idle time before a return
}

// Priors and memories are in returns. Each bin of the curve has a short memory, to follow changes in the traffic.
const (
	curvePrior  = 0.5
	factorPrior = 32
	minReturns  = 16 // with fewer, the forecast is not used
	curveMemory = 32
	memory      = 256
)

func (f *forecast) factor(t traits) float64 {
	product := 1.0
	for trait, value := range t {
		product *= f.factors[trait][value].ratio(factorPrior)
	}
	return product
}

func (f *forecast) addReturn(t traits, idle float64) {
	f.curve[binOf(idle)].add(1, 0, curveMemory)
	for b := range f.gaps {
		f.gaps[b] *= 1 - 1.0/memory
	}
	f.gaps[binOf(idle)]++
	for trait, value := range t {
		f.factors[trait][value].add(1, 0, memory)
	}
}

// addWait counts idle time in which there was no return or, with a sign of -1, takes it back.
func (f *forecast) addWait(t traits, from, to, sign float64) {
	factor, expected := f.factor(t), 0.0
	for b := binOf(from); b < bins && binStart[b] < to; b++ {
		wait := sign * factor * (min(to, binStart[b+1]) - max(from, binStart[b]))
		f.curve[b].outOf = max(0, f.curve[b].outOf+wait)
		expected += wait * f.rate[b]
	}
	for trait, value := range t {
		own := &f.factors[trait][value]
		own.outOf = max(0, own.outOf+expected/own.ratio(factorPrior))
	}
}

// worth is the density at an idle time. It leans towards recency, so that it takes evidence to depart from LRU.
func (f *forecast) worth(idle float64) float64 {
	b := binOf(idle)
	density := f.density[b]
	if b+1 < bins {
		density += (f.density[b+1] - density) * (idle - binStart[b]) / (binStart[b+1] - binStart[b])
	}
	return density / math.Sqrt(math.Sqrt(idle+f.usual))
}

func (f *forecast) fit() {
	median, returns := f.medianBin()
	f.usual, f.returns = max(1, binStart[median]), returns
	var chance, stay [bins]float64
	for b := range bins {
		f.rate[b] = f.smoothRate(b)
		chance[b] = -math.Expm1(-f.rate[b] * (binStart[b+1] - binStart[b]))
		stay[b] = chance[b] / f.rate[b]
	}
	for from := range bins {
		away, gain, cost, best := 1.0, 0.0, 0.0, 0.0
		for b := from; b < bins; b++ {
			gain, cost, away = gain+away*chance[b], cost+away*stay[b], away*(1-chance[b])
			if gain > best*cost {
				best = gain / cost
			}
		}
		if from > median+binsPerDoubling { // a bump in the thin tail is noise
			best = min(best, f.density[from-1])
		}
		f.density[from] = best
	}
}

// smoothRate pools a bin with its neighbours. With no data it is level up to the usual gap and then falls, which is LRU.
func (f *forecast) smoothRate(b int) float64 {
	returns := curvePrior * min(1, binStart[b+1]/f.usual)
	waited := 8 * curvePrior // in lengths of the bin's idle time
	for near := max(0, b-1); near <= min(bins-1, b+1); near++ {
		weight := 0.25
		if near == b {
			weight = 1
		}
		returns += weight * f.curve[near].seen
		waited += weight * f.curve[near].outOf / binStart[near+1]
	}
	return returns / waited / binStart[b+1]
}

func (f *forecast) medianBin() (median int, total float64) {
	var upTo [bins]float64
	for b, returns := range f.gaps {
		total += returns
		upTo[b] = total
	}
	for upTo[median] < total/2 {
		median++
	}
	return median, total
}
