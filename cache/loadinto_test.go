package cache

import (
	"bytes"
	"errors"
	"slices"
	"testing"
)

// loadScattered loads m into buffers of step bytes each, and returns those of the verified blocks, joined.
func loadScattered(s *Store, m Match, step int) ([]byte, error) {
	var memory [][]byte
	n, err := s.LoadInto(ctx, m, func(i int) ([][]byte, error) {
		memory = append(memory, make([]byte, m.Blocks[i].Bytes))
		return slices.Collect(slices.Chunk(memory[i], step)), nil
	})
	return slices.Concat(memory[:n]...), err
}

func TestLoadIntoFillsAnyBuffersWithBlocksOfSeveralPieces(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t)})
	p := newPrompt(1, 10, 600_001).save(t, s).snapshot(t, s)
	want := p.kv(0, 10)
	for _, step := range []int{777, 1 << 20, 1 << 30} {
		for name, m := range map[string]Match{"blocks": s.Match(p.Chain), "snapshot": s.MatchSnapshot(p.Chain)} {
			if got, err := loadScattered(s, m, step); err != nil || !bytes.Equal(got, want) {
				t.Errorf("%s in buffers of %d: got %d bytes of %d, or wrong ones: %v", name, step, len(got), len(want), err)
			}
		}
	}
	if read := s.Counters().BytesRead; read != 6*int64(len(want)) {
		t.Errorf("%d bytes were counted", read)
	}
}

func TestLoadIntoVouchesOnlyForTheBlocksBeforeADamagedOne(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t)})
	p := newPrompt(1, 16, 600_000).save(t, s)
	flipIn(t, kvPath(s), p.kv(7, 8)[599_000:599_032]) // in the second piece of the second block
	got, err := loadScattered(s, s.Match(p.Chain), 5000)
	if !AlreadyCounted(err) || !bytes.Equal(got, p.kv(0, 4)) {
		t.Errorf("%d bytes were vouched for: %v", len(got), err)
	}
	p.expect(t, s, 4)
}

func TestLoadIntoTakesACallersMistakeForNoDamage(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t)})
	p, noRoom := newPrompt(1, 8, 100).save(t, s), errors.New("no room")
	for _, refusal := range []error{nil, noRoom} {
		n, err := s.LoadInto(ctx, s.Match(p.Chain), func(int) ([][]byte, error) { return [][]byte{make([]byte, 399)}, refusal })
		if n != 0 || err == nil || AlreadyCounted(err) || refusal != nil && !errors.Is(err, refusal) {
			t.Errorf("loaded %d blocks: %v", n, err)
		}
	}
	p.expect(t, s, 8)
}
