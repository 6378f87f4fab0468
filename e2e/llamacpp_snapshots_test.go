//go:build e2e

package e2e

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"rekindle/bench/rig"
	"rekindle/cache"
)

// withStore opens the store of a rig that is not running.
func withStore(t *testing.T, r *rig.Rig, use func(store *cache.Store, fingerprint string)) {
	t.Helper()
	store, err := cache.Open(cache.Options{Dir: r.StoreDir, MaxSize: 1 << 30})
	must(t, err)
	defer store.Close()
	holdings, err := store.List(t.Context())
	must(t, err)
	use(store, holdings[0].Fingerprint)
}

func TestADamagedSnapshotFallsBackToTheOneBefore(t *testing.T) {
	r := startExactLlamaCpp(t, "hybrid.gguf")
	chat := transcript{}.with("system", tinyText(1, 300)).with("user", tinyText(2, 200))
	chatWith(t, r, chat)
	hit := chatWith(t, r, chat)
	crash(t, r, func() {
		var furthest cache.Match
		var payload bytes.Buffer
		withStore(t, r, func(store *cache.Store, fingerprint string) {
			for _, ns := range store.Namespaces(fingerprint) {
				if m := store.MatchSnapshot(store.Recent(ns, 1)[0]); m.Tokens > furthest.Tokens {
					furthest = m
				}
			}
			must(t, store.LoadSnapshot(t.Context(), furthest, &payload))
		})
		path := filepath.Join(r.StoreDir, "kv.db")
		file, err := os.ReadFile(path)
		must(t, err)
		file[bytes.Index(file, payload.Bytes())+payload.Len()/2] ^= 1
		must(t, os.WriteFile(path, file, 0o600))
	})
	got := chatWith(t, r, chat)
	if got.says(t, hit); got.Source != "disk" || got.CachedTokens < 300 || got.CachedTokens > 320 {
		t.Errorf("got %+v, want the system prompt from the disk", got)
	}
}

func TestTheIndexOfDeepSeekV32IsStoredOnceAndShared(t *testing.T) {
	const document, tokenBytes = 900, 2 * (192 + 128) * 2 // two layers of both tables, in float16
	r := startExactLlamaCpp(t, "two-tables.gguf")
	asking := func(shared int, seed uint64) transcript {
		return userSays(tinyText(1, document)[:3*shared] + tinyText(seed, 50))
	}
	first := chatWith(t, r, asking(document, 2)).is(t, "cold", "none", 0)
	chatWith(t, r, asking(document, 3))
	rows := int64(first.PromptTokens+100) * tokenBytes
	if written := settledStats(t, r).Cache.BytesWritten; written < rows*9/10 || written > rows*5/4 {
		t.Errorf("two questions on one document took %d bytes, and their rows are %d", written, rows)
	}
	for _, shared := range []int{document, 601} { // no earlier prompt ended at the second
		crash(t, r)
		chat := asking(shared, 4)
		got := chatWith(t, r, chat)
		if got.Source != "disk" || got.CachedTokens < shared {
			t.Errorf("got %+v, want %d tokens from the disk", got, shared)
		}
		wantFreshReply(t, r.URL, call{chat: chat, maxTokens: 8}, got.Text, tie)
	}
	wantNoCacheTrouble(t, r)
}

// The first release stored a hybrid or sliding model's slot file whole, under the bare fingerprint.
func TestAWholeSlotStoredByTheFirstReleaseHitsUnderItsOwnWindow(t *testing.T) {
	for name, c := range map[string]struct {
		model, override string
		hits            bool
	}{
		"hybrid":         {"hybrid.gguf", "", true},
		"sliding":        {"sliding.gguf", "", true},
		"two tables":     {"two-tables.gguf", "", true},
		"another window": {"sliding.gguf", "gemma3.attention.sliding_window=int:64", false},
	} {
		t.Run(name, func(t *testing.T) {
			r := startLlamaCpp(t, c.model, "-np", "1")
			text := tinyText(1, 300)
			var tokens []int32
			must(t, json.Unmarshal([]byte(post(t, r.Backends[0].URL, "/tokenize", object{"content": text}).Get("tokens").Raw), &tokens))
			post(t, r.URL, "/v1/completions", object{"prompt": tinyText(2, 100)}) // so that the store shows the fingerprint
			crash(t, r, func() {
				config := r.Backends[0]
				if c.override != "" {
					config.Command = slices.Concat(config.Command, []string{"--override-kv", c.override})
				}
				defer startBare(t, config).stop()
				post(t, config.URL, "/completion", object{"prompt": tokens, "max_tokens": 1})
				post(t, config.URL, "/slots/0?action=save", object{"filename": "whole"})
				file, err := os.ReadFile(filepath.Join(config.SlotDir, "whole"))
				must(t, err)
				withStore(t, r, func(store *cache.Store, fingerprint string) {
					chain := cache.Chain{Namespace: cache.Namespace{Fingerprint: fingerprint}, Tokens: tokens}
					must(t, store.SaveSnapshot(t.Context(), chain, int64(len(file)), bytes.NewReader(file)))
				})
			})
			if got := cachedOf(post(t, r.URL, "/v1/completions", object{"prompt": text + " ab"})); (got == len(tokens)) != c.hits || !c.hits && got > 0 {
				t.Errorf("%d of its %d tokens were cached", got, len(tokens))
			}
		})
	}
}
