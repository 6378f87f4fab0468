package slotfile

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cespare/xxhash/v2"

	"rekindle/backend/llamacpp/internal/slotfile/sample"
)

// The values are those that stores were written with. A change to any of them orphans stored KV.
func TestKeysAndPayloadsAreThoseOfTheReleases(t *testing.T) {
	const row, transposedRow = "{010000000400000000000000 4 1}", "{010000000400000003000000 4 3}"
	five := sample.InOrder(5)
	dense := sample.Slot{Positions: five, Newer: true}
	for name, c := range map[string]struct {
		file                          []byte
		probed, variant, draft, block string
	}{
		"dense": {
			file: dense.Bytes(), block: "39f148c81d85510b",
			probed: "00000000020000004000000040000000 [" + strings.Repeat(row+" ", 3) + row + "] 39f148c81d85510b",
		},
		"older, transposed": {
			file: sample.Slot{Positions: five, Transposed: true}.Bytes(), block: "ab623e2836b5db8a",
			probed: "0100000002000000 [" + strings.Join([]string{row, row, transposedRow, transposedRow}, " ") + "] ab623e2836b5db8a",
		},
		"grid": {
			file:   sample.Slot{Positions: five, Newer: true, Grid: true}.Bytes(),
			probed: "snapshot324", variant: "split-0b032bbd71ae", block: "c6e4d3efe6f8dc6c",
		},
		"sliding": {
			file:   append(dense.Bytes(), sample.Slot{Positions: []int{3, 4}, Newer: true}.Table()...),
			probed: "snapshot396", variant: "split-a02b9b4651b4", block: "39f148c81d85510b",
		},
		"hybrid with a draft": {
			file:   sample.HybridWithDraft(5, 2),
			probed: "snapshot724", variant: "split-28d23e10ea98", draft: "1ee191466051099bf72c45f877c85155", block: "a105a97ca2420263",
		},
		"unknown": {file: append(dense.Bytes(), "more"...), probed: "snapshot268"},
	} {
		f := parsed(t, c.file)
		probed, err := f.Probed()
		if s := f.Structure(128, false); err != nil || probed != c.probed || s.Variant != c.variant || s.DraftSum != c.draft {
			t.Errorf("%s: got %q, variant %q, draft %q and %v", name, probed, s.Variant, s.DraftSum, err)
		}
		if c.block == "" {
			continue
		}
		if block, err := cutUp(t, f).Block(0); err != nil || fmt.Sprintf("%x", xxhash.Sum64(block)) != c.block {
			t.Errorf("%s: the block's sum is %x: %v", name, xxhash.Sum64(block), err)
		}
	}
}
