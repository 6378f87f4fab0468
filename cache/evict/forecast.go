package evict

import "math"

// Idle times fall into bins: under a second, then two to each doubling, up to 97 days.
const bins = 48

var binStart = func() (start [bins + 1]float64) {
	for b := 1; b <= bins; b++ {
		start[b] = math.Exp2(float64(b-1) / 2)
	}
	return start
}()

func binOf(idle float64) int {
	if idle < 1 {
		return 0
	}
	return min(bins-1, 1+int(2*math.Log2(idle)))
}

// forecast is a proportional-hazards model: the rate at which conversations
// return is a curve over their idle time, times a factor for their class.
type forecast struct {
	returns, waited [classes][bins]float64

	// density is the most returns to expect for each second of keeping a block (its Gittins index).
	density [classes][bins]float64
	usual   float64 // the median idle time before a return
}

func (f *forecast) addReturn(class int, idle, share float64) { f.returns[class][binOf(idle)] += share }

func (f *forecast) addWait(class int, from, to float64) {
	for b := binOf(from); b < bins && binStart[b] < to; b++ {
		f.waited[class][b] += min(to, binStart[b+1]) - max(from, binStart[b])
	}
}

// worth leans towards recency, so that it takes clear evidence to depart from LRU.
func (f *forecast) worth(class int, idle float64) float64 {
	return f.density[class][binOf(idle)] / math.Sqrt(idle+max(f.usual, 1))
}

func (f *forecast) fit() {
	curve, factor := f.hazards()
	median := f.medianBin()
	f.usual = binStart[median]
	for class := range classes {
		var chance, stay [bins]float64
		for b := range bins {
			rate := factor[class] * curve[b]
			chance[b] = -math.Expm1(-rate * (binStart[b+1] - binStart[b]))
			stay[b] = chance[b] / rate
		}
		for from := range bins {
			away, gain, cost, best := 1.0, 0.0, 0.0, 0.0
			for b := from; b < bins; b++ {
				gain, cost, away = gain+away*chance[b], cost+away*stay[b], away*(1-chance[b])
				best = max(best, gain/cost)
			}
			if from > median { // a bump in the thin tail is noise
				best = min(best, f.density[class][from-1])
			}
			f.density[class][from] = best
		}
	}
}

// hazards fits the curve and the factors in turn. With no data, the curve
// falls with idle time and the factors are equal, which is LRU.
func (f *forecast) hazards() (curve [bins]float64, factor [classes]float64) {
	const (
		rounds      = 3
		curvePrior  = 0.5 // in returns
		factorPrior = 16
	)
	for class := range factor {
		factor[class] = 1
	}
	for range rounds {
		for b := range bins {
			returns, waited := curvePrior, curvePrior*4*binStart[b+1]
			for class := range classes {
				returns, waited = returns+f.returns[class][b], waited+factor[class]*f.waited[class][b]
			}
			curve[b] = returns / waited
		}
		for class := range classes {
			returns, expected := float64(factorPrior), float64(factorPrior)
			for b := range bins {
				returns, expected = returns+f.returns[class][b], expected+curve[b]*f.waited[class][b]
			}
			factor[class] = returns / expected
		}
	}
	return curve, factor
}

func (f *forecast) medianBin() int {
	var upTo [bins]float64
	total := 0.0
	for b := range bins {
		for class := range classes {
			total += f.returns[class][b]
		}
		upTo[b] = total
	}
	median := 0
	for upTo[median] < total/2 {
		median++
	}
	return median
}
