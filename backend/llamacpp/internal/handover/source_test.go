package handover

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"rekindle/backend/llamacpp/internal/slotfile/sample"
	"rekindle/cache"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openStore(t testing.TB) *cache.Store {
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: 1 << 30})
	must(t, err)
	t.Cleanup(func() { store.Close() })
	return store
}

// copyOf is a copy with this content, cut up in the best form.
func copyOf(t testing.TB, content []byte) *Copy {
	t.Helper()
	path := filepath.Join(t.TempDir(), "slot")
	must(t, os.WriteFile(path, content, 0o600))
	file, err := os.Open(path)
	must(t, err)
	t.Cleanup(func() { file.Close() })
	c, err := newCopy(file, true)
	must(t, err)
	cutUp(c)
	return c
}

func cutUp(c *Copy) { c.Parts = c.Cut(c.Structure(0, false).Forms("")[0], len(c.Tokens), true) }

func written(t testing.TB, src Source) []byte {
	t.Helper()
	file, err := os.CreateTemp(t.TempDir(), "")
	must(t, err)
	defer file.Close()
	must(t, src.Write(t.Context(), file))
	b, err := os.ReadFile(file.Name())
	must(t, err)
	return b
}

func TestAHybridSlotComesBackFromTheStoreAtEachCheckpoint(t *testing.T) {
	store, c := openStore(t), copyOf(t, sample.HybridWithDraft(300, 100, 103, 200))
	must(t, c.Commit(t.Context(), store, Hints{}))
	for shared, want := range map[int]int{99: 0, 100: 100, 150: 100, 299: 200, 300: 300} {
		src := Stored(store, c.Parts.Form, c.Namespace, c.First(shared))
		if src.Tokens != want || src.Seen != shared {
			t.Errorf("of %d tokens, %d are restored and %d have rows; want %d restored", shared, src.Tokens, src.Seen, want)
		} else if want > 0 && !bytes.Equal(written(t, src), sample.HybridWithDraft(want)) {
			t.Errorf("the slot of %d tokens came out wrong", want)
		}
	}
}
