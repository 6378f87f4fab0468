package slotfile

import (
	"bytes"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"testing"

	"rekindle/backend/llamacpp/internal/slotfile/sample"
)

func parsed(t testing.TB, file []byte) *File {
	t.Helper()
	f, err := Parse(bytes.NewReader(file), int64(len(file)))
	if err != nil {
		t.Fatal(err)
	}
	return f
}

// cutUp takes all of a file in the fullest form that fits it.
func cutUp(t testing.TB, f *File) *Parts {
	t.Helper()
	if f.target == nil {
		t.Fatal("the file was not understood")
	}
	form := Form{Versions: f.Versions, Rows: f.target.layout(), Draft: f.draft.layout(), WithDraft: f.draft != nil, Stateful: f.target.state.size > 0}
	return f.Cut(form, len(f.Tokens), true)
}

func written(t testing.TB, p *Parts, tokens int) []byte {
	t.Helper()
	file, err := os.CreateTemp(t.TempDir(), "")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if err := p.Write(file, tokens); err != nil {
		t.Fatal(err)
	}
	b, err := os.ReadFile(file.Name())
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestAnyPrefixOfAScatteredSlotIsRebuiltInOrder(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for variant := range 16 {
		s := sample.Slot{Positions: random.Perm(150), Newer: variant&1 != 0, Transposed: variant&2 != 0, InSecond: variant&4 != 0, Grid: variant&8 != 0}
		parts := cutUp(t, parsed(t, s.Bytes()))
		for _, tokens := range []int{1, 64, 100, 150} {
			want := sample.Slot{Positions: sample.InOrder(tokens), Newer: s.Newer, Transposed: s.Transposed, Grid: s.Grid}
			if !bytes.Equal(written(t, parts, tokens), want.Bytes()) {
				t.Errorf("variant %d: the first %d tokens came out wrong", variant, tokens)
			}
		}
	}
}

func TestAHybridSlotIsRebuiltAtEachCheckpoint(t *testing.T) {
	parts := cutUp(t, parsed(t, sample.HybridWithDraft(300, 100, 200)))
	for shared, want := range map[int]int{99: 0, 100: 100, 299: 200, 300: 300} {
		if got := parts.Prefix(shared); got != want {
			t.Errorf("of %d tokens, %d can be rebuilt; want %d", shared, got, want)
		} else if want > 0 && !bytes.Equal(written(t, parts, want), sample.HybridWithDraft(want)) {
			t.Errorf("the slot of %d tokens came out wrong", want)
		}
	}
}

func TestAFileOfAnUnknownLayoutIsOpaque(t *testing.T) {
	whole := sample.Slot{Positions: sample.InOrder(5)}.Bytes()
	for name, file := range map[string][]byte{
		"something else follows": append(slices.Clone(whole), "more"...),
		"a newer appendix":       appendWords(slices.Clone(whole), checkpointMagic, appendixVersion+1, 0),
		"a window":               sample.Slot{Positions: []int{3, 4, 5, 6, 7}}.Bytes(),
		"a position twice":       sample.Slot{Positions: []int{0, 1, 1, 2, 3}}.Bytes(),
		"cut short":              whole[:len(whole)-5],
	} {
		f := parsed(t, file)
		if f.target != nil || len(f.Tokens) != 5 {
			t.Fatalf("%s: got %+v", name, f)
		}
		if parts := f.Cut(Form{Whole: true}, 5, true); parts.Prefix(4) != 0 || !bytes.Equal(written(t, parts, 5), file) {
			t.Errorf("%s: it is not kept whole", name)
		}
	}
}

func FuzzParseSlotFile(f *testing.F) {
	f.Add(sample.Slot{Positions: []int{1, 0, 2}}.Bytes())
	f.Add(sample.Slot{Positions: sample.InOrder(2), Newer: true, Transposed: true, InSecond: true, Grid: true}.Bytes())
	f.Add(append(sample.Slot{Positions: sample.InOrder(3)}.Bytes(), sample.Slot{Positions: []int{1, 2}}.Table()...))
	f.Add(sample.HybridWithDraft(3, 2))
	f.Add(inOrderTwice(3))
	f.Fuzz(func(t *testing.T, file []byte) {
		first, err := Parse(bytes.NewReader(file), int64(len(file)))
		if err != nil || first.target == nil || first.Text() < len(first.Tokens) {
			return
		}
		first = first.indexed()
		parts := cutUp(t, first)
		again := parsed(t, written(t, parts, parts.Prefix(len(first.Tokens)))).indexed()
		if !slices.Equal(again.Tokens, first.Tokens) || !reflect.DeepEqual(again.target.layout(), first.target.layout()) {
			t.Fatal("the rebuilt file reads differently")
		}
	})
}
