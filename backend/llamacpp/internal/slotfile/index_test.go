package slotfile

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/cespare/xxhash/v2"

	"rekindle/backend/llamacpp/internal/slotfile/sample"
)

// twoTables has its second table in another shape than the first, so that a mix-up shows.
func twoTables(rows, second []int) []byte {
	return slices.Concat(sample.Slot{Positions: rows, Newer: true, KeysOnly: true}.Bytes(),
		sample.Slot{Positions: second, Newer: true, KeysOnly: true, Transposed: true}.Table())
}

func inOrderTwice(tokens int) []byte {
	return twoTables(sample.InOrder(tokens), sample.InOrder(tokens))
}

func TestAnIndexGoesIntoBlocksAndAnyPrefixIsRebuilt(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	form := parsed(t, inOrderTwice(5)).Structure(0, false).Forms("f")[0]
	f := parsed(t, twoTables(random.Perm(150), random.Perm(150)))
	if sizes := f.Sizes(form.Rows); form.Stateful || !form.Fits(f) || form.TokenBytes() != 16 || sizes != (Sizes{Token: 16}) {
		t.Fatalf("got %+v and %+v", form, sizes)
	}
	for _, tokens := range []int{1, 64, 100, 150} {
		if !bytes.Equal(written(t, f.Cut(form, 150, false), tokens), inOrderTwice(tokens)) {
			t.Errorf("the first %d tokens came out wrong", tokens)
		}
	}
}

func TestAWindowIsNotTakenForAnIndex(t *testing.T) {
	five := sample.InOrder(5)
	withValues := sample.Slot{Positions: five, Newer: true}
	for name, s := range map[string]Structure{
		"its size is known": parsed(t, inOrderTwice(5)).Structure(128, false),
		"it has values":     parsed(t, append(withValues.Bytes(), withValues.Table()...)).Structure(0, false),
		"it lacks a token":  parsed(t, twoTables(five, five[1:])).Structure(0, false),
		"a third table":     parsed(t, append(inOrderTwice(5), sample.Slot{Positions: five, Newer: true, KeysOnly: true}.Table()...)).Structure(0, false),
	} {
		if !s.Stateful || s.Rows.Index != nil {
			t.Errorf("%s: got %+v", name, s)
		}
	}
	if parsed(t, inOrderTwice(5)).Structure(0, false).Forms("f")[0].Fits(parsed(t, twoTables(five, five[1:]))) {
		t.Error("a second table that lacks a token would be cut into blocks")
	}
}

// A change to any of these values orphans stored KV.
func TestKeysAndPayloadsOfAModelWithAnIndex(t *testing.T) {
	f := parsed(t, inOrderTwice(5))
	s := f.Structure(0, false)
	probed, _ := f.Probed()
	block, _ := f.Cut(s.Split(""), 5, false).Block(0)
	if got, want := fmt.Sprintf("%s %s %s %x", probed, s.Unindexed.Variant, s.Variant, xxhash.Sum64(block)), "snapshot352 split-f8311609ded5 split-f21c5d83be6d f89c548ca16b546e"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
