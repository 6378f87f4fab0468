//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
	"rekindle/cache"
	"rekindle/proxy/wire"
)

var recomputing = map[string]any{"cache": map[string]any{"recompute": true}}

func (p pluginRig) recomputeFigure(t testing.TB, name string) int {
	return int(gjson.GetBytes(p.stats(t).Raw, "recompute."+name).Int())
}

// wantRecomputed waits for the work, which counts as a pending save from the moment that the engine is ready.
func (p pluginRig) wantRecomputed(t *testing.T, pins, conversations int) {
	t.Helper()
	got := gjson.GetBytes(settledStats(t, p.Rig).Raw, "recompute")
	if int(got.Get("pins").Int()) != pins || int(got.Get("conversations").Int()) != conversations || got.Get("failed").Int() != 0 {
		t.Fatalf("got %s, want %d pins and %d conversations", got.Raw, pins, conversations)
	}
}

// heavy is a conversation whose next turn, and whose system prompt with another question, should both hit.
type heavy struct {
	first       pluginReply
	next, other fields
}

const heavySystem = 500

func (p pluginRig) holdConversation(t *testing.T, seed uint64, more ...fields) (h heavy) {
	system := tinyTokens(seed, heavySystem)
	body := p.conversation(system, tinyTokens(seed+1, 300), more...)
	h.first = p.chat(t, body)
	h.next, h.other = followUp(body, h.first.text, "more"), p.conversation(system, tinyTokens(seed+2, 100), more...)
	return h
}

// The two builds write a sliding window in different ways.
func TestLlamaCppRecomputesWhatAnotherSetUpStored(t *testing.T) {
	for _, c := range []struct {
		name, model string
		before      func(testing.TB, string, ...string) backend.Config
		after       []string
	}{
		{"dense with another KV type", "dense-a.gguf", enginetest.LlamaCpp, []string{"-ctk", "q8_0"}},
		{"hybrid from build 9222, with another KV type", "hybrid.gguf", enginetest.OlderLlamaCpp, []string{"-ctk", "q8_0", "-np", "1"}},
		{"sliding from build 9222", "sliding.gguf", enginetest.OlderLlamaCpp, nil},
		{"sliding with checkpoints that would fill the memory", "sliding.gguf", enginetest.LlamaCpp, []string{"-ctk", "q8_0", "--ctx-checkpoints", "1000000", "-ub", "64"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			p := pluginRig{start(t, rig.Options{Backends: []backend.Config{c.before(t, c.model, "-fa", "off")}, Settings: recomputing}), "tiny"}
			team := tinyTokens(1, 600)
			wantOutput(t, "Pinned", "cache", "warm", promptFile(t, "team.txt", team), "--pin", "team", "--config", p.ConfigPath)
			kept, salted, purged := p.holdConversation(t, 10), p.holdConversation(t, 20, fields{"cache_salt": "a"}), p.holdConversation(t, 30)
			wantOutput(t, "", "cache", "purge", "--conversation", purged.first.record.ID, "--config", p.ConfigPath)

			p.Kill()
			p.Backends[0].Command[0] = enginetest.LlamaServer(t)
			p.Backends[0].Command = append(p.Backends[0].Command, c.after...)
			must(t, p.Launch(t.Context()))
			p.wantRecomputed(t, 1, 2)
			if want := "1 pinned prompt and 2 conversations are being recomputed"; !strings.Contains(p.Log(), want) {
				t.Errorf("the log does not say %q", want)
			}
			if pins := wantOutput(t, "ready", "cache", "ls", "--config", p.ConfigPath); strings.Contains(pins, "stale") {
				t.Errorf("the pin has not moved:\n%s", pins)
			}

			bare := start(t, rig.Options{Backends: []backend.Config{enginetest.LlamaCpp(t, c.model, append([]string{"-fa", "off"}, c.after...)...)}, NoPersist: true})
			want := func(body fields, least, most int) {
				t.Helper()
				must(t, p.Forget(t.Context()))
				got := p.chat(t, with(body, unsaved))
				if got.cached < least || got.cached > most {
					t.Errorf("got %+v, want %d to %d tokens cached", got.record, least, most)
				}
				right, err := postForReply(bare.Backends[0].URL+"/v1/chat/completions", with(body, fields{"cache_prompt": false}), nil)
				must(t, err)
				got.sameAs(t, right)
			}
			const all, none = 1 << 20, 32
			want(p.conversation(team, "hi"), 600-64, all)
			want(kept.next, kept.first.prompt-8, all)
			want(kept.other, heavySystem-16, all)
			want(salted.next, salted.first.prompt-8, all)
			want(with(salted.next, fields{"cache_salt": "b"}), 0, none)
			want(purged.next, 0, none)
			if used := p.recomputeFigure(t, "used_tokens"); used < 2000 {
				t.Errorf("/stats counts %d tokens as used", used)
			}

			wantOutput(t, "", "cache", "purge", "--conversation", salted.first.record.ID, "--config", p.ConfigPath)
			p.KillProxy()
			must(t, p.Launch(t.Context()))
			p.wantRecomputed(t, 0, 0)
			want(salted.next, 0, none)
			wantNoCacheTrouble(t, p.Rig)
		})
	}
}

func TestRecomputingGivesWayToRequestsAndEndsWithAPurge(t *testing.T) {
	engine := enginetest.LlamaCpp(t, "dense-a.gguf", "-np", "1")
	p := pluginRig{start(t, rig.Options{Backends: []backend.Config{engine}, Settings: recomputing}), "tiny"}
	const tokens = 7000
	long := p.conversation(tinyTokens(1, tokens), "hi")
	first := p.chat(t, long)
	p.Kill()
	p.Backends[0].Command = append(p.Backends[0].Command, "-fa", "on", "-ctk", "q8_0", "--metrics")
	must(t, p.Launch(t.Context()))

	direct := backend.NewClient(p.Backends[0].URL, "")
	defer direct.Close()
	computed := func() int { return int(rigtest.MetricOf(t, direct, "prompt_tokens_total")) }
	probe := computed()
	rigtest.Until(t, func() bool { return computed() > probe })
	if _, err := postForReply(p.URL+"/v1/chat/completions", p.conversation("short", "hi"), http.Header{}); err != nil {
		t.Fatal(err)
	}
	interrupted := computed()
	if interrupted >= tokens || p.recomputeFigure(t, "pending_conversations") != 1 {
		t.Fatalf("the request was answered only after %d tokens of the work", interrupted)
	}

	wantOutput(t, "→ q8_0/f16: 1 conversation is being recomputed", "cache", "ls", "--config", p.ConfigPath)
	rigtest.Until(t, func() bool { return computed() > interrupted })
	wantOutput(t, "", "cache", "purge", "--conversation", first.record.ID, "--config", p.ConfigPath)
	time.Sleep(time.Second) // the work would begin again by itself within this
	must(t, p.Settle(t.Context()))
	must(t, p.Forget(t.Context()))
	if got := p.chat(t, with(long, unsaved)); got.cached > 32 {
		t.Errorf("%d tokens have come back after their purge", got.cached)
	}
}

// proveRecomputeFromTokens spares the engine a restart. It puts a conversation's tokens under another salt and
// another KV type, as an import would, and takes the engine's block, in tokens.
func proveRecomputeFromTokens(t *testing.T, p pluginRig, block int, more ...fields) {
	t.Run("tokens whose KV does not fit are recomputed, with their snapshots", func(t *testing.T) {
		h := p.holdConversation(t, 120, with(fields{"cache_salt": "original"}, more...))
		p.KillProxy()
		plantOutdated(t, p.StoreDir, wire.SaltOf([]byte(`{"cache_salt":"original"}`)), wire.SaltOf([]byte(`{"cache_salt":"imported"}`)))
		settings := p.Settings
		defer func() { p.Settings = settings }()
		p.Settings = recomputing
		must(t, p.Launch(t.Context()))
		p.wantRecomputed(t, 0, 1)
		for least, body := range map[int]fields{h.first.prompt: h.next, heavySystem: h.other} {
			must(t, p.Forget(t.Context()))
			body = with(body, unsaved, fields{"cache_salt": "imported"}, p.withOdds())
			got := p.chat(t, body)
			if got.record.Source != "disk" || got.cached < least-16-block {
				t.Errorf("got %+v, want about %d tokens from disk", got.record, least)
			}
			p.wantRightReply(t, got, body)
		}
	})
}

func plantOutdated(t *testing.T, dir, fromSalt, toSalt string) {
	store, err := cache.Open(cache.Options{Dir: dir})
	must(t, err)
	defer store.Close()
	now := store.ModelsOf("")[0]
	foreign := now
	foreign.Traits, foreign.Fingerprints = map[string]string{"KV type": "other"}, []string{"other"}
	foreign, err = store.AddModel(foreign)
	must(t, err)
	for _, ns := range store.Namespaces(now.Fingerprint()) {
		if plain, _ := ns.SplitVariant(); plain.Salt != fromSalt {
			continue
		}
		for _, chain := range store.Recent(ns, 1) {
			rows, places := store.Match(chain).Tokens, store.Snapshots(chain)
			chain.Namespace = cache.Namespace{Fingerprint: foreign.Fingerprint(), Salt: toSalt}.WithVariant(ns.Variant())
			for _, at := range places {
				must(t, store.SaveSnapshot(t.Context(), chain.First(at), 4, strings.NewReader("junk")))
			}
			must(t, store.Save(t.Context(), chain.First(rows), func(i int) ([]byte, error) { return fmt.Append(nil, "junk", i), nil }))
		}
	}
	store.RecomputeImported()
}
