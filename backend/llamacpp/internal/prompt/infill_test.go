package prompt

import (
	"slices"
	"testing"
)

func TestAnInfillsFrameIsLearnedFromOnePromptAndBuildsTheNext(t *testing.T) {
	const repo, file, begin, pre, suf, mid = 901, 902, 903, 904, 905, 906
	first := &infill{
		project: []int32{1}, thisFile: []int32{2}, divider: []int32{3, 3}, names: [][]int32{{4}}, texts: [][]int32{{10, 11}},
		prefix: []int32{20}, prompt: []int32{30}, suffix: []int32{40},
	}
	// The next is longer than a batch of 16 allows, and its files than the context of 20.
	next := *first
	next.names, next.texts = [][]int32{{4}, {5}}, [][]int32{{10, 11}, {12}}
	next.prefix, next.suffix = slices.Repeat([]int32{21}, 13), []int32{41, 42}
	kept := next.prefix[1:]
	for name, c := range map[string]struct{ made, want []int32 }{
		"every token": {
			[]int32{repo, 1, file, 4, 10, 11, file, 2, begin, pre, 20, 30, suf, 40, mid},
			slices.Concat([]int32{11, file, 5, 12, file, 2, begin, pre}, kept, []int32{30, suf, 41, mid}),
		},
		"the fewest, suffix first": {
			[]int32{3, 3, 10, 11, suf, 40, pre, 20, 30, mid},
			slices.Concat([]int32{3, 10, 11, 3, 3, 12, suf, 41, pre}, kept, []int32{30, mid}),
		},
	} {
		f, ok := findFrame(first, c.made, 16, 100)
		if got, extra := f.build(&next, 16, 20); !ok || !slices.Equal(got, c.want) || extra != 6 {
			t.Errorf("%s: got %v with %d of extra files, want %v", name, got, extra, c.want)
		}
	}
	if _, ok := findFrame(first, []int32{3, 3, 10, 99, pre, 20, 30, suf, 40, mid}, 16, 100); ok {
		t.Error("a frame was found for a prompt with other text")
	}
}
