package llamacpp

import (
	"bytes"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"testing"

	"rekindle/cache"
)

// sample builds a slot file by hand, with two layers. A row is its position and plane, so any mix-up shows.
type sample struct {
	positions                   []int // of the cells, in the file's order
	newer, transposed, inSecond bool
	grid                        bool // its cells have a place within an image too
}

func (s sample) bytes() []byte {
	var b []byte
	put := func(words ...int) {
		for _, word := range words {
			b = le.AppendUint32(b, uint32(word))
		}
	}
	n := len(s.positions)
	if s.newer {
		put(slotMagic, 4, n+4, -1, 1, n)
	} else {
		put(slotMagic, 2, n)
	}
	for i := range n {
		put(1000 + i)
	}
	if s.newer {
		put(0)
	}
	return append(b, s.table()...)
}

func (s sample) table() []byte {
	var b []byte
	put := func(words ...int) {
		for _, word := range words {
			b = le.AppendUint32(b, uint32(word))
		}
	}
	if put(2); s.inSecond {
		put(0)
	}
	put(len(s.positions))
	for _, position := range s.positions {
		if s.grid { // every four cells share a position
			put(position/4*4, 1, position%2, position/2, 1000+position, 0)
		} else {
			put(position, 1, 0)
		}
	}
	if put(map[bool]int{true: 1}[s.transposed], 2); s.newer {
		put(64, 64)
	}
	for section := range 4 {
		planes := 1
		if s.transposed && section >= 2 {
			planes = 3
			put(1, 4, planes)
		} else {
			put(1, 4, 0)
		}
		for plane := range planes {
			for _, position := range s.positions {
				put(position<<16 | section<<8 | plane)
			}
		}
	}
	if !s.inSecond {
		put(0)
	}
	return b
}

// recurrentState has one tensor, whose value is the count of tokens.
func recurrentState(tokens uint32) []byte {
	return appendWords(nil, 1, tokens-1, 0, 0, 2, 0, 4, 0, tokens)
}

func blob(parts ...[]byte) []byte {
	memory := slices.Concat(parts...)
	return append(appendWords(nil, uint32(len(memory)+blobHeadBytes), 0, blobMagic, 0), memory...)
}

// hybridWithDraft is a file of n tokens, with a checkpoint at each of the others.
func hybridWithDraft(n int, checkpoints ...uint32) []byte {
	s, none := sample{positions: inOrder(n), newer: true}, make([]byte, 8)
	file := append(s.bytes(), recurrentState(uint32(n))...)
	if len(checkpoints) > 0 {
		file = appendWords(file, checkpointMagic, 1, uint32(len(checkpoints)))
	}
	for _, at := range checkpoints {
		file = slices.Concat(file, appendWords(nil, at, 0, at-1, at-1), blob(recurrentState(at)), blob(recurrentState(at)), none)
	}
	return slices.Concat(file, appendWords(nil, draftMagic, 1), blob(s.table(), recurrentState(uint32(n))), none)
}

func inOrder(n int) []int {
	positions := make([]int, n)
	for i := range positions {
		positions[i] = i
	}
	return positions
}

func parseBytes(b []byte) (*slotFile, error) { return parseSlotFile(bytes.NewReader(b), int64(len(b))) }

// handoverOf readies a file to be stored in the fullest form that fits it.
func handoverOf(t testing.TB, file []byte) *handover {
	t.Helper()
	parsed, err := parseBytes(file)
	if err != nil || parsed.target == nil {
		t.Fatalf("the file was not understood: %v", err)
	}
	h := &handover{slotFile: parsed}
	f := form{versions: h.versions, rows: h.target.layout(), draft: h.draft.layout(), withDraft: h.draft != nil, stateful: h.target.state.size > 0}
	h.storeAs(f, cache.Chain{Tokens: h.tokens}, true)
	return h
}

func written(t testing.TB, src source) []byte {
	t.Helper()
	file, err := os.CreateTemp(t.TempDir(), "")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if err := src.write(t.Context(), file); err != nil {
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
		s := sample{positions: random.Perm(150), newer: variant&1 != 0, transposed: variant&2 != 0, inSecond: variant&4 != 0, grid: variant&8 != 0}
		h := handoverOf(t, s.bytes())
		for _, tokens := range []int{1, 64, 100, 150} {
			want := sample{positions: inOrder(tokens), newer: s.newer, transposed: s.transposed, grid: s.grid}
			if !bytes.Equal(written(t, h.source(h.first(tokens))), want.bytes()) {
				t.Errorf("variant %d: the first %d tokens came out wrong", variant, tokens)
			}
		}
	}
}

func TestAHybridSlotComesBackFromTheStoreAtEachCheckpoint(t *testing.T) {
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: 16 << 20})
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	h := handoverOf(t, hybridWithDraft(300, 100, 103, 200))
	if err := h.commit(t.Context(), store, saveHints{}); err != nil {
		t.Fatal(err)
	}
	for shared, want := range map[int]int{99: 0, 100: 100, 150: 100, 299: 200, 300: 300} {
		src := storedSource(store, h.form, h.chain.Namespace, h.first(shared))
		if src.tokens != want || src.rows != shared {
			t.Errorf("of %d tokens, %d are restored and %d have rows; want %d restored", shared, src.tokens, src.rows, want)
		} else if want > 0 && !bytes.Equal(written(t, src), hybridWithDraft(want)) {
			t.Errorf("the slot of %d tokens came out wrong", want)
		}
	}
}

func TestAFileOfAnUnknownLayoutIsOpaque(t *testing.T) {
	whole := sample{positions: inOrder(5)}.bytes()
	for name, file := range map[string][]byte{
		"something else follows": append(slices.Clone(whole), "more"...),
		"a newer appendix":       appendWords(slices.Clone(whole), checkpointMagic, appendixVersion+1, 0),
		"a window":               sample{positions: []int{3, 4, 5, 6, 7}}.bytes(),
		"a position twice":       sample{positions: []int{0, 1, 1, 2, 3}}.bytes(),
		"cut short":              whole[:len(whole)-5],
	} {
		f, err := parseBytes(file)
		if err != nil || f.target != nil || len(f.tokens) != 5 {
			t.Fatalf("%s: got %+v and %v", name, f, err)
		}
		h := &handover{slotFile: f}
		h.storeAs(form{whole: true}, cache.Chain{Tokens: f.tokens}, true)
		if h.source(f.first(4)).tokens != 0 || !bytes.Equal(written(t, h.source(f.prompt)), file) {
			t.Errorf("%s: it is not kept whole", name)
		}
	}
}

func FuzzParseSlotFile(f *testing.F) {
	f.Add(sample{positions: []int{1, 0, 2}}.bytes())
	f.Add(sample{positions: inOrder(2), newer: true, transposed: true, inSecond: true, grid: true}.bytes())
	f.Add(append(sample{positions: inOrder(3)}.bytes(), sample{positions: []int{1, 2}}.table()...))
	f.Add(hybridWithDraft(3, 2))
	f.Fuzz(func(t *testing.T, file []byte) {
		parsed, err := parseBytes(file)
		if err != nil || parsed.target == nil || parsed.text() < len(parsed.tokens) {
			return
		}
		h := handoverOf(t, file)
		again, err := parseBytes(written(t, h.source(h.prompt)))
		if err != nil || !slices.Equal(again.tokens, parsed.tokens) || !reflect.DeepEqual(again.target.layout(), parsed.target.layout()) {
			t.Fatalf("the rebuilt file reads differently: %v", err)
		}
	})
}
