package handover

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"rekindle/backend/internal/memfile"
	"rekindle/backend/llamacpp/internal/prompt"
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/cache"
)

// layoutOf takes the size of a row and the count of planes for each section. A profile holds it in the same way.
func layoutOf(t testing.TB, cellExtra, streams int, sections ...[2]int) (l *slotfile.Layout) {
	var each []map[string]any
	for _, s := range sections {
		each = append(each, map[string]any{"Head": make([]byte, 12), "RowBytes": s[0], "Planes": s[1]})
	}
	encoded, err := json.Marshal(map[string]any{"CellExtra": cellExtra, "Streams": streams, "Head": make([]byte, 8), "Sections": each})
	must(t, errors.Join(err, json.Unmarshal(encoded, &l)))
	return l
}

// BenchmarkStoreToSlotFile is rekindle's share of a restore, for 4K tokens in SmolLM2-135M's shape.
func BenchmarkStoreToSlotFile(b *testing.B) {
	l := layoutOf(b, 0, 1, slices.Repeat([][2]int{{384, 1}}, 60)...)
	store, chain := openStore(b), cache.Chain{Tokens: make([]int32, 4096)}
	block, dir := make([]byte, cache.DefaultBlockTokens*l.TokenBytes()), b.TempDir()
	must(b, store.Save(b.Context(), chain, func(int) ([]byte, error) { return block, nil }))
	src := Stored(store, slotfile.Form{Rows: l}, chain.Namespace, prompt.Prompt{Tokens: chain.Tokens})
	for name, create := range map[string]func() (*os.File, error){
		"disk": func() (*os.File, error) { return os.CreateTemp(dir, "") }, "memory": memfile.Create,
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(src.Bytes)
			for b.Loop() {
				file, err := create()
				must(b, err)
				must(b, src.Write(b.Context(), file))
				b.StopTimer()
				file.Close()
				os.Remove(file.Name())
				b.StartTimer()
			}
		})
	}
}

func TestBlocksReadStraightIntoMemoryMakeTheSameFileAsWrites(t *testing.T) {
	f := slotfile.Form{Rows: layoutOf(t, 12, 2, [2]int{20_001, 1}, [2]int{2, 1500}), Draft: layoutOf(t, 0, 1, [2]int{100, 1}), WithDraft: true}
	store, chain, random := openStore(t), cache.Chain{Tokens: make([]int32, 300)}, rand.NewChaCha8([32]byte{})
	must(t, store.Save(t.Context(), chain, func(i int) ([]byte, error) {
		block := make([]byte, int64(min(64, 300-64*i))*f.TokenBytes())
		_, err := random.Read(block)
		return block, err
	}))
	for _, tokens := range []int{1, 128, 130, 300} {
		p := prompt.Prompt{Tokens: chain.Tokens[:tokens]}
		file, err := memfile.Create()
		must(t, err)
		defer file.Close()
		w, err := slotfile.NewWriter(file, f, p, nil)
		must(t, err)
		err = loadRows(t.Context(), store, store.Match(cache.Chain{Tokens: p.Tokens}), w, true)
		if errors.Is(err, syscall.EINVAL) {
			t.Skip("this kernel cannot fill a mapping ahead, so restores use pwrite")
		}
		must(t, err)
		must(t, w.Finish())
		got, err := io.ReadAll(file)
		must(t, err)
		if !bytes.Equal(got, written(t, Stored(store, f, chain.Namespace, p))) {
			t.Errorf("the file of %d tokens differs", tokens)
		}
	}
}

func TestAFileThatIsUsedAgainHoldsNothingOfTheEarlierSlot(t *testing.T) {
	e := newSlotFiles(t)
	e.linksWork = true
	f := slotfile.Form{Rows: layoutOf(t, 0, 3, slices.Repeat([][2]int{{10_001, 1}}, 3)...)}
	random := rand.NewChaCha8([32]byte{})
	for i, tokens := range []int{300, 150, 1, 290, 100, 200} {
		chain, kv := cache.Chain{Tokens: slices.Repeat([]int32{int32(i)}, tokens)}, make([]byte, int64(tokens)*f.TokenBytes())
		_, _ = random.Read(kv)
		blocks := slices.Collect(slices.Chunk(kv, 64*int(f.TokenBytes())))
		if f.Whole = i == 4; f.Whole {
			must(t, e.Store.SaveSnapshot(t.Context(), chain, int64(len(kv)), bytes.NewReader(kv)))
		} else {
			must(t, e.Store.Save(t.Context(), chain, func(i int) ([]byte, error) { return blocks[i], nil }))
		}
		src := Stored(e.Store, f, chain.Namespace, prompt.Prompt{Tokens: chain.Tokens})
		ready, err := e.Build(t.Context(), src, false)
		must(t, err)
		got, err := os.ReadFile(filepath.Join(e.Dir, ready.file.name))
		if ready.Close(); err != nil || !bytes.Equal(got, written(t, src)) {
			t.Errorf("the file of %d tokens differs from a new one: %v", tokens, err)
		}
	}
}
