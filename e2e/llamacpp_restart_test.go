//go:build e2e

package e2e

import (
	"os"
	"strings"
	"sync"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
)

func TestLlamaCppKVSurvivesKill9WithTheSameReply(t *testing.T) {
	for name, flags := range map[string]string{
		"default slots": "", "one slot": "-np 1", "separate caches": "-np 2 --cache-ram 0",
		"q4_0": "-ctk q4_0 -ctv q4_0", "q8_0": "-ctk q8_0 -ctv q8_0 -np 1", "transposed V": "-fa off", "older build": "",
	} {
		t.Run(name, func(t *testing.T) {
			engine := enginetest.LlamaCpp
			if name == "older build" {
				engine = enginetest.OlderLlamaCpp
			}
			r := start(t, rig.Options{Backends: []backend.Config{engine(t, "dense-a.gguf", strings.Fields(flags)...)}})
			prompt := userSays(tinyText(1, 500))
			cold := chatWith(t, r, prompt).is(t, "cold", "none", 0)
			all := cold.PromptTokens - 1
			hit := chatWith(t, r, prompt).is(t, "prefix", "memory", all)

			must(t, r.Forget(t.Context()))
			chatWith(t, r, prompt).is(t, "warm", "disk", all).says(t, hit)
			wantNoCacheTrouble(t, r)

			crash(t, r)
			chatWith(t, r, prompt).is(t, "restart", "disk", all).says(t, hit)
			before := settledStats(t, r).Cache.HandoverBytes
			chatWith(t, r, prompt).is(t, "prefix", "memory", all).says(t, hit)
			if copied := settledStats(t, r).Cache.HandoverBytes - before; copied != 0 {
				t.Errorf("a repeated prompt had %d bytes copied out again", copied)
			}
			wantNoCacheTrouble(t, r)
			if left, _ := os.ReadDir(r.Backends[0].SlotDir); len(left) > 0 {
				t.Errorf("hand-over files were left behind: %v", left)
			}
		})
	}
}

func TestLlamaCppReusesTheLongestStoredPrefix(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", "-np", "1", "--cache-ram", "0")
	system := transcript{}.with("system", tinyText(1, 400))
	document := tinyText(2, 300)
	chatWith(t, r, system.with("user", document))
	other := system.with("user", tinyText(3, 20))
	edited := system.with("user", document[:3*150]+" zz"+document[3*151:])
	chatWith(t, r, other)
	otherWant := chatWith(t, r, other)

	crash(t, r)
	chatWith(t, r, system.with("user", tinyText(4, 20))).is(t, "restart", "disk", 400)
	chatWith(t, r, userSays(tinyText(5, 100))).is(t, "cold", "none", 0)
	if got := chatWith(t, r, edited); got.Source != "disk" || got.CachedTokens < 550 || got.CachedTokens > 600 {
		t.Errorf("after an edit at token 150 of the message: %+v", got)
	}
	must(t, r.Forget(t.Context()))
	chatWith(t, r, other).is(t, "warm", "disk", 420).says(t, otherWant)
}

// The tier in memory takes what --cache-ram allows. A token has 2 KiB.
func TestAConversationThatIsPushedOutOfMemoryComesBackFromDisk(t *testing.T) {
	for cacheRAM, want := range map[string][2]string{"4": {"warm", "disk"}, "5": {"prefix", "memory"}} {
		t.Run(cacheRAM+" MiB", func(t *testing.T) {
			r := startLlamaCpp(t, "dense-a.gguf", "-np", "1", "--cache-ram", cacheRAM)
			short := userSays(tinyText(1, 700))
			first := chatWith(t, r, short)
			chatWith(t, r, userSays(tinyText(2, 1600)))
			chatWith(t, r, short.with("assistant", first.Text).with("user", tinyText(3, 20))).is(t, want[0], want[1], 700)
		})
	}
}

func TestLlamaCppTenTurnsWriteLittleMoreThanTheirContext(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf")
	conversation := transcript{}.with("system", tinyText(1, 200))
	var last answered
	for turn := range uint64(10) {
		conversation = conversation.with("user", tinyText(10+turn, 50))
		last = chatWith(t, r, conversation)
		conversation = conversation.with("assistant", last.Text)
		must(t, r.Settle(t.Context()))
	}
	last.is(t, "prefix", "memory", last.PromptTokens-80)
	context, written := int64(last.PromptTokens*tinyTokenBytes), settledStats(t, r).Cache.BytesWritten
	if written < context || written > context*3/2 {
		t.Errorf("wrote %d bytes for a context of %d", written, context)
	}
	crash(t, r)
	chatWith(t, r, conversation.with("user", " ab")).is(t, "restart", "disk", last.PromptTokens+7)
}

func TestLlamaCppSavesEveryOneOfManyConcurrentRequests(t *testing.T) {
	for name, flags := range map[string]string{"default slots": "", "one slot": "-np 1", "the engine's RAM cache": "--cache-ram 8192"} {
		t.Run(name, func(t *testing.T) {
			r := startLlamaCpp(t, "dense-a.gguf", strings.Fields(flags)...)
			prompt := func(i int) transcript { return userSays(tinyText(uint64(i), 120+20*i)) }
			burst := func() []answered {
				answers := make([]answered, 10)
				var all sync.WaitGroup
				for i := range answers {
					all.Go(func() {
						var err error
						if answers[i], err = tryChat(t, r, "tiny", prompt(i)); err != nil {
							t.Error(err)
						}
					})
				}
				all.Wait()
				return answers
			}
			burst()
			wantNoCacheTrouble(t, r)
			crash(t, r)
			for _, a := range burst() {
				a.is(t, "restart", "disk", a.PromptTokens-1)
			}
			wantNoCacheTrouble(t, r)
		})
	}
}

func TestAConversationThatHasLeftItsSlotIsAMemoryHit(t *testing.T) {
	for name, flags := range map[string]string{"the engine's RAM cache": "--cache-ram 8192", "the same, one slot": "--cache-ram 8192 -np 1", "none, one slot": "-np 1"} {
		t.Run(name, func(t *testing.T) {
			r := startLlamaCpp(t, "dense-a.gguf", strings.Fields(flags)...)
			first, second := userSays(tinyText(1, 300)), userSays(tinyText(2, 300))
			chatWith(t, r, first)
			chatWith(t, r, second)
			chatWith(t, r, first).is(t, "prefix", "memory", 300)
			chatWith(t, r, second).is(t, "prefix", "memory", 300)
		})
	}
}

func TestEngineOutlivesAKilledProxyAndIsRestartedWhenKilled(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", "-np", "1", "--cache-ram", "0")
	prompt := userSays(tinyText(1, 300))
	chatWith(t, r, prompt)
	hit := chatWith(t, r, prompt)

	must(t, r.Settle(t.Context()))
	r.KillProxy()
	must(t, r.Launch(t.Context()))
	chatWith(t, r, prompt).is(t, "prefix", "memory", 300).says(t, hit)
	if log := r.Log(); !strings.Contains(log, "adopted") {
		t.Error("the engine was not adopted")
	}

	must(t, r.Settle(t.Context()))
	r.KillEngines()
	chatWith(t, r, prompt).is(t, "restart", "disk", 300).says(t, hit)
}

func TestWithoutPersistenceARestartIsNamedAndPaidFor(t *testing.T) {
	r := start(t, rig.Options{NoPersist: true, Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf")}})
	prompt := userSays(tinyText(1, 300))
	chatWith(t, r, prompt).is(t, "cold", "none", 0)
	chatWith(t, r, prompt).is(t, "prefix", "memory", 300)
	if written := settledStats(t, r).Cache.BytesWritten; written != 0 {
		t.Errorf("wrote %d bytes of KV", written)
	}
	crash(t, r)
	chatWith(t, r, prompt).is(t, "restart", "none", 0)
}

func TestPrewarmedPrefixesNeedNoRestore(t *testing.T) {
	r := start(t, rig.Options{Prewarm: true, Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf")}})
	prompts := []transcript{userSays(tinyText(1, 300)), userSays(tinyText(2, 300))}
	var hits []answered
	for _, prompt := range prompts {
		chatWith(t, r, prompt)
		hits = append(hits, chatWith(t, r, prompt))
	}
	crash(t, r)
	for i, prompt := range prompts {
		got := chatWith(t, r, prompt).is(t, "restart", "disk", 300)
		if got.says(t, hits[i]); got.Restore != 0 {
			t.Errorf("prompt %d waited %.1f ms for a restore", i, got.Restore)
		}
	}
	chatWith(t, r, prompts[1]).is(t, "prefix", "memory", 300)
}
