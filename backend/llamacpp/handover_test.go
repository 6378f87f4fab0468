package llamacpp

import (
	"os"
	"slices"
	"testing"

	"rekindle/cache"
)

// BenchmarkStoreToSlotFile is rekindle's share of a restore, for 4K tokens in SmolLM2-135M's shape.
func BenchmarkStoreToSlotFile(b *testing.B) {
	l := &layout{Streams: 1, Head: make([]byte, 8), Sections: slices.Repeat([]section{{make([]byte, 12), 384, 1}}, 60)}
	chain := cache.Chain{Tokens: make([]int32, 4096)}
	store, err := cache.Open(cache.Options{Dir: b.TempDir(), MaxSize: 1 << 30})
	if err != nil {
		b.Fatal(err)
	}
	defer store.Close()
	block, dir := make([]byte, cache.DefaultBlockTokens*l.tokenBytes()), b.TempDir()
	if err := store.Save(b.Context(), chain, func(int) ([]byte, error) { return block, nil }); err != nil {
		b.Fatal(err)
	}
	b.SetBytes(int64(len(chain.Tokens)) * l.tokenBytes())
	for b.Loop() {
		file, err := os.CreateTemp(dir, "")
		if err == nil {
			err = storedSource(store, form{rows: l}, chain.Namespace, prompt{tokens: chain.Tokens}).write(b.Context(), file)
		}
		if err != nil {
			b.Fatal(err)
		}
		b.StopTimer()
		os.Remove(file.Name())
		file.Close()
		b.StartTimer()
	}
}
