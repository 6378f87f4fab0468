package budget

import (
	"context"
	"log/slog"
	"path/filepath"
	"testing"

	"rekindle/cache/internal/blocks"
)

func TestSaveThatMayBeDroppedLeavesLongIndexingToUpkeep(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	ctx := context.Background()
	store, err := blocks.Open(filepath.Join(t.TempDir(), "kv.db"), 64<<20, slog.New(slog.DiscardHandler), func(string, error) {})
	must(err)
	b := Start(store, Options{})
	defer b.Close()
	b.Stop() // so that no upkeep runs until the test lets it
	save := func(dropIfBusy bool, tokens ...int32) (stored int) {
		c := blocks.Chain{BlockTokens: 4, Tokens: tokens}
		must(b.Save(ctx, c, func(int) ([]byte, error) { return []byte("kv"), nil }, Terms{DropIfBusy: dropIfBusy}))
		return store.Match(c).Tokens()
	}
	save(false, 1, 2, 3, 4)
	b.writer, b.maxBusyWait = blocks.Writer{}, 0
	if stored := save(true, 5, 6, 7, 8); stored != 0 || b.SavesDropped.Load() != 1 {
		t.Errorf("stored %d tokens and dropped %d saves", stored, b.SavesDropped.Load())
	}
	select {
	case <-store.UpkeepRequests():
	default:
		t.Fatal("the indexing was left to the regular upkeep")
	}
	must(b.Upkeep(ctx))
	if stored := save(true, 5, 6, 7, 8); stored != 4 {
		t.Errorf("after upkeep, stored %d tokens", stored)
	}
}
