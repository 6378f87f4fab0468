package slotfile

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"rekindle/backend/llamacpp/internal/slotfile/sample"
)

func TestEachTypeOfKVIsDecoded(t *testing.T) {
	const two, minusOne = "\x00\x40", "\x00\xbc"
	packed, fifth := "\x31"+string(make([]byte, 15)), "\x00\x00\x01\x00" // values 0 and 16 are 1 and 3, and the latter has a fifth bit
	for id, c := range map[uint32]struct {
		block string
		want  []float32 // values 0 and 16
	}{
		0: {"\x00\x00\xc0\x3f", []float32{1.5}}, 1: {"\x01\x80", []float32{-0x1p-24}}, 30: {"\xc0\x3f", []float32{1.5}},
		2: {two + packed, []float32{-14, -10}}, 3: {two + minusOne + packed, []float32{1, 5}},
		6: {two + fifth + packed, []float32{-30, 6}}, 7: {two + minusOne + fifth + packed, []float32{1, 37}},
		8: {two + "\xff" + packed[1:] + packed, []float32{-2, 98}},
	} {
		values, err := typeOf(id).appendValues(nil, []byte(c.block))
		for i, want := range c.want {
			if err != nil || values[16*i] != want {
				t.Errorf("%s: got %v, %v", typeOf(id).name, values, err)
			}
		}
	}
	if _, err := typeOf(20).appendValues(nil, make([]byte, 18)); err == nil {
		t.Error("a type that is not read gave values")
	}
}

func TestSketchesAreAboutAsFarApartAsTheirValues(t *testing.T) {
	random, values := rand.New(rand.NewPCG(1, 2)), make([]float32, 5000)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	distance := func(change func([]float32)) float64 {
		changed := slices.Clone(values)
		change(changed)
		both, err := sketchParts(2, 0, func(i int) ([]float32, error) { return [][]float32{values, changed}[i], nil })
		if err != nil {
			return math.Inf(1)
		}
		return both[0].Distance(both[1])
	}
	noisy := distance(func(v []float32) {
		for i := range v {
			v[i] += float32(random.NormFloat64()) / 20
		}
	})
	if reordered := distance(slices.Reverse); noisy < 0.035 || noisy > 0.07 || reordered < 1 {
		t.Errorf("noise of 0.05 gives %.3f, and another order %.3f", noisy, reordered)
	}
	if !math.IsInf(distance(func(v []float32) { v[7] = half([]byte{0, 0x7c}) }), 1) {
		t.Error("infinity was sketched")
	}
}

// The values are those that stores were written with. A change to any of them orphans stored KV.
func TestTraitsAndSketchesAreTheSameInEveryBuildStreamAndOrder(t *testing.T) {
	for _, s := range []sample.Slot{{Positions: []int{0, 1, 2}}, {Positions: []int{2, 0, 1}, Newer: true, InSecond: true}} {
		f := parsed(t, s.Bytes())
		probe, err := f.Sketch()
		if err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprint(f.Traits(f.Structure(0, false)), len(probe), slices.Max(probe[4].Values), slices.Index(probe[4].Values, slices.Max(probe[4].Values))); got != "map[KV layout:#70d29e076cf4d6c00d8d872139282ef0 KV type:f16] 5 4.578e-05 22" {
			t.Errorf("got %s", got)
		}
	}
}

func TestAWindowGoesIntoAnEngineWithOtherStreams(t *testing.T) {
	rows := sample.Slot{Positions: sample.InOrder(5), Newer: true}.Bytes()
	window := sample.Slot{Positions: []int{3, 4}, Newer: true, InSecond: true}.Table()
	stream := window[8:] // after the count of streams, and the empty one
	f := parsed(t, slices.Concat(rows, window))
	for _, streams := range []int{1, 3} {
		form := f.Structure(2, false).Split("")
		form.WindowTable.Streams = uint32(streams)
		want := slices.Concat(rows, sample.Words(streams), stream, make([]byte, 4*(streams-1)))
		if got := written(t, f.Cut(form, 5, false), 5); !bytes.Equal(got, want) {
			t.Errorf("with %d streams it is\n%x, want\n%x", streams, got, want)
		}
	}
}
