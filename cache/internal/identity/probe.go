package identity

import (
	"math"
	"slices"
)

// Probe is what an engine computed for a fixed text. An engine whose files and settings say everything needs none.
type Probe []Sample

// Sample is a part of a probe, such as a sketch of one layer's keys.
type Sample struct {
	Within float64   `json:"within"` // the relative distance that rounding can make
	Values []float32 `json:"values"`
}

// Near reports whether two probes differ by no more than rounding.
func (p Probe) Near(other Probe) bool {
	return slices.EqualFunc(p, other, func(a, b Sample) bool { return a.Distance(b) <= min(a.Within, b.Within) })
}

// Distance is the length of the samples' difference, relative to the longer of them.
func (s Sample) Distance(other Sample) float64 {
	if len(s.Values) != len(other.Values) {
		return math.Inf(1)
	}
	var apart, own, others float64
	for i := range s.Values {
		a, b := float64(s.Values[i]), float64(other.Values[i])
		apart, own, others = apart+(a-b)*(a-b), own+a*a, others+b*b
	}
	if apart == 0 {
		return 0
	}
	return math.Sqrt(apart / max(own, others))
}
