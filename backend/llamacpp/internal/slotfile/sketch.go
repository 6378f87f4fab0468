package slotfile

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"strconv"

	"rekindle/cache"
)

// A sketch adds each of many values, with a sign, to one of a few sums. Two sketches are about as far apart as their values were.
// Sketches are stored and shared, so how they are made never changes.

const (
	sketchSums   = 64
	sketchGroups = 4 // of a table's sections, so that large keys do not hide small values
	// The most that other kernels were seen to move the first layer's keys is 0.001, and any layer's 0.06.
	// A GPU's are not measured, so these leave room. Other weights, a rotation or another order give about 1.
	firstWithin, deepWithin = 0.05, 0.25
	likenessWithin          = 0.7
)

type sketch struct {
	sums  [sketchSums]float64
	added uint64
}

func (s *sketch) add(values []float32) {
	for _, v := range values {
		s.added++
		mixed := s.added * 0x9e3779b97f4a7c15
		mixed = (mixed ^ mixed>>32) * 0xd6e8feb86659fd93
		s.sums[mixed>>58] += float64(v) * (1 - float64(mixed>>56&2))
	}
}

// rounded keeps four digits of each number.
func rounded(within float64, numbers []float64) (cache.ProbeSample, error) {
	s := cache.ProbeSample{Within: within}
	for _, n := range numbers {
		short, err := strconv.ParseFloat(strconv.FormatFloat(n, 'g', 4, 64), 32)
		if err != nil || math.IsNaN(short) || math.IsInf(short, 0) {
			return s, errors.New("the probe's KV is not all numbers")
		}
		s.Values = append(s.Values, float32(short))
	}
	return s, nil
}

// sketchParts gives a sample for each of a few runs of the parts.
func sketchParts(parts int, within float64, values func(part int) ([]float32, error)) (probe cache.Probe, err error) {
	groups := make([]sketch, min(parts, sketchGroups))
	for part := range parts {
		v, err := values(part)
		if err != nil {
			return nil, err
		}
		groups[part*len(groups)/parts].add(v)
	}
	for _, g := range groups {
		s, err := rounded(within, g.sums[:])
		if err != nil {
			return nil, err
		}
		probe = append(probe, s)
	}
	return probe, nil
}

// Sketch sums up every value of the target's memory, so that it can be compared within rounding.
func (f *File) Sketch() (probe cache.Probe, err error) {
	m := f.target
	if m == nil {
		return nil, errUnknownLayout
	}
	add := func(parts int, within float64, values func(int) ([]float32, error)) {
		samples, failed := sketchParts(parts, within, values)
		probe, err = append(probe, samples...), cmp.Or(err, failed)
	}
	if m.rows != nil && m.state.size == 0 { // only then are the first rows surely the first layer's
		add(1, firstWithin, m.rows.values)
	}
	for _, t := range m.tables() {
		add(len(t.Sections), deepWithin, t.values)
	}
	add(len(m.tensors), deepWithin, func(i int) ([]float32, error) {
		c := (&cursor{r: f.r}).over(m.tensors[i].span)
		if raw := c.bytes(c.left()); c.err == nil {
			return typeOf(m.tensors[i].kind).appendValues(nil, raw)
		}
		return nil, c.err
	})
	return probe, err
}

// Likeness is the angles between neighbouring tokens' values in an early layer. They are much the same in every
// quantization of a model, whatever its rope and however its KV is kept. It is nil if they cannot be read.
func (f *File) Likeness() cache.Probe {
	if f.target == nil || len(f.target.tables()) == 0 {
		return nil
	}
	t := cmp.Or(f.target.window, f.target.rows) // sliding layers come first
	first := len(t.Sections) / 2
	if t.NoV {
		first = 0
	}
	values, err := t.values(first)
	if err != nil || t.count() != len(f.Tokens) {
		return nil
	}
	rows := slices.Collect(slices.Chunk(values, len(values)/t.count()))
	var cosines []float64
	for i := range rows {
		for j := max(i-3, 0); j < i; j++ {
			if f.Tokens[i] != f.Tokens[j] { // a token is like itself in any model
				cosines = append(cosines, dot(rows[i], rows[j])/math.Sqrt(dot(rows[i], rows[i])*dot(rows[j], rows[j])))
			}
		}
	}
	s, err := rounded(likenessWithin, cosines)
	if err != nil {
		return nil
	}
	return cache.Probe{s}
}

func dot(a, b []float32) (sum float64) {
	for i := range a {
		sum += float64(a[i]) * float64(b[i])
	}
	return sum
}
