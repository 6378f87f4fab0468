package llamacpp

import (
	"bytes"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
)

// sample builds a slot file by hand, with two layers. A row is its position and plane, so any mix-up shows.
type sample struct {
	positions                   []int // of the cells, in the file's order
	newer, transposed, inSecond bool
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
	if put(2); s.inSecond {
		put(0)
	}
	put(n)
	for _, position := range s.positions {
		put(position, 1, 0)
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

func inOrder(n int) []int {
	positions := make([]int, n)
	for i := range positions {
		positions[i] = i
	}
	return positions
}

type memoryFile []byte

func (m *memoryFile) WriteAt(b []byte, at int64) (int, error) {
	if missing := int(at) + len(b) - len(*m); missing > 0 {
		*m = append(*m, make([]byte, missing)...)
	}
	return copy((*m)[at:], b), nil
}

func parseBytes(b []byte) (*slotFile, error) { return parseSlotFile(bytes.NewReader(b), int64(len(b))) }

// rebuild passes a file's first tokens through blocks.
func rebuild(t *testing.T, f *slotFile, tokens int) []byte {
	t.Helper()
	var out memoryFile
	w, err := newSlotWriter(&out, f.layout, f.tokens[:tokens])
	for from := 0; from < tokens && err == nil; from += 64 {
		to := min(from+64, len(f.tokens))
		var payload []byte
		if payload, err = f.block(from, to); err == nil {
			err = w.add(payload, to-from)
		}
	}
	if err != nil || w.finish() != nil {
		t.Fatal(err, w.finish())
	}
	return out
}

func TestAnyPrefixOfAScatteredSlotIsRebuiltInOrder(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for variant := range 8 {
		s := sample{positions: random.Perm(150), newer: variant&1 != 0, transposed: variant&2 != 0, inSecond: variant&4 != 0}
		f, err := parseBytes(s.bytes())
		if err != nil || f.layout == nil {
			t.Fatalf("%+v was not understood: %v", s, err)
		}
		for _, tokens := range []int{1, 64, 100, 150} {
			want := sample{positions: inOrder(tokens), newer: s.newer, transposed: s.transposed}
			if !bytes.Equal(rebuild(t, f, tokens), want.bytes()) {
				t.Errorf("variant %d: the first %d tokens came out wrong", variant, tokens)
			}
		}
	}
}

func TestAFileThatIsNotOneRowATokenIsOpaque(t *testing.T) {
	whole := sample{positions: inOrder(5)}.bytes()
	for name, file := range map[string][]byte{
		"a second cache follows": append(slices.Clone(whole), whole[32:]...),
		"a window":               sample{positions: []int{3, 4, 5, 6, 7}}.bytes(),
		"a position twice":       sample{positions: []int{0, 1, 1, 2, 3}}.bytes(),
		"cut short":              whole[:len(whole)-5],
	} {
		if f, err := parseBytes(file); err != nil || f.layout != nil || len(f.tokens) != 5 {
			t.Errorf("%s: got %+v and %v", name, f, err)
		}
	}
}

func FuzzParseSlotFile(f *testing.F) {
	f.Add(sample{positions: []int{1, 0, 2}}.bytes())
	f.Add(sample{positions: inOrder(2), newer: true, transposed: true, inSecond: true}.bytes())
	f.Fuzz(func(t *testing.T, file []byte) {
		parsed, err := parseBytes(file)
		if err != nil || parsed.layout == nil || parsed.layout.Packed == 0 && uint32(parsed.tokens[0]) == packedMark {
			return
		}
		again, err := parseBytes(rebuild(t, parsed, len(parsed.tokens)))
		if err != nil || !slices.Equal(again.tokens, parsed.tokens) || !reflect.DeepEqual(again.layout, parsed.layout) {
			t.Fatalf("the rebuilt file reads differently: %v", err)
		}
	})
}
