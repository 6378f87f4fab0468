//go:build e2e

package e2e

import (
	"fmt"
	"sync"
	"testing"

	"github.com/sashabaranov/go-openai"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench"
	"rekindle/bench/rig"
)

// ownEngine starts an engine that the proxy will not restart.
func ownEngine(t *testing.T, config backend.Config) (backend.Config, *process.Process) {
	engine, err := process.Start(process.Spec{Command: config.Command, LogPath: t.TempDir() + "/engine.log"})
	must(t, err)
	t.Cleanup(engine.Kill)
	config.Command = nil
	return config, engine
}

func awaitEveryBackend(t *testing.T, r *rig.Rig) {
	until(t, func() bool {
		return int(statsAs(t, r, r.APIKey).Get("backends.#(ready==true)#|#").Int()) == len(r.Backends)
	})
}

func TestKillingOneOfTwoReplicasMovesItsConversationWithADiskHit(t *testing.T) {
	var configs []backend.Config
	engines := map[string]*process.Process{}
	for range 2 {
		config, engine := ownEngine(t, enginetest.LlamaCpp(t, "dense-a.gguf"))
		configs, engines[config.URL] = append(configs, config), engine
	}
	r := start(t, rig.Options{Backends: configs})
	awaitEveryBackend(t, r)

	conversation := userSays(tinyText(1, 400))
	first := chatWith(t, r, conversation).is(t, "cold", "none", 0)
	conversation = conversation.with("assistant", first.Text).with("user", tinyText(2, 20))
	second := chatWith(t, r, conversation).is(t, "prefix", "memory", 400)
	must(t, r.Settle(t.Context()))

	engines[second.Backend].Kill()
	var others sync.WaitGroup
	for i := range uint64(3) {
		others.Go(func() {
			if _, err := tryChat(t, r, "tiny", userSays(tinyText(10+i, 40))); err != nil {
				t.Errorf("a new request failed: %v", err)
			}
		})
	}
	moved := chatWith(t, r, conversation).is(t, "warm", "disk", second.PromptTokens-1)
	others.Wait()
	if moved.says(t, second); moved.Backend == second.Backend {
		t.Errorf("it was served by %s, which is dead", moved.Backend)
	}
	// Saving the others may have cleared its slot, so only the turn after this one is certain to come from memory.
	must(t, r.Settle(t.Context()))
	conversation = conversation.with("assistant", moved.Text).with("user", tinyText(3, 20))
	third := chatWith(t, r, conversation)
	if third.CachedTokens < second.PromptTokens {
		t.Errorf("the next turn had %d cached tokens, want at least %d", third.CachedTokens, second.PromptTokens)
	}
	chatWith(t, r, conversation.with("assistant", third.Text).with("user", tinyText(4, 20))).is(t, "prefix", "memory", third.PromptTokens)
}

// Each engine has room for two conversations, and the store is off, so only routing can give a hit.
func TestRoutingHitsMoreThanRoundRobinOnTwoEngines(t *testing.T) {
	engine := func() backend.Config {
		return enginetest.LlamaCpp(t, "dense-a.gguf", "-np", "2", "--cache-ram", "0")
	}
	r := start(t, rig.Options{Backends: []backend.Config{engine(), engine()}, NoPersist: true})
	awaitEveryBackend(t, r)

	play := func(seed uint64, urls ...string) (hitRate float64, report string) {
		conversations := make([]transcript, 3)
		var cached, prompt int
		var ttft []float64
		for i := range 15 {
			c := &conversations[i%len(conversations)]
			length := 100
			if len(*c) == 0 {
				length = 800
			}
			*c = c.with("user", tinyText(seed+uint64(i), length))
			client := bench.NewClient(urls[i%len(urls)], "")
			reply, err := client.Chat(t.Context(), openai.ChatCompletionRequest{Model: "tiny", Messages: *c, MaxTokens: 4})
			client.Close()
			must(t, err)
			*c = c.with("assistant", reply.Text)
			cached, prompt, ttft = cached+reply.CachedTokens, prompt+reply.PromptTokens, append(ttft, bench.Millis(reply.TTFT))
		}
		hitRate = float64(cached) / float64(prompt)
		return hitRate, fmt.Sprintf("%.1f%% of prompt tokens from memory, median TTFT %.0f ms", 100*hitRate, bench.Summarize(ttft).P50)
	}
	routed, routedReport := play(100, r.URL)
	rotated, rotatedReport := play(200, r.Backends[0].URL, r.Backends[1].URL)
	pinned, pinnedReport := play(300, r.Backends[0].URL, r.Backends[1].URL, r.Backends[0].URL)
	t.Logf("routed: %s; round-robin: %s; pinned by the client: %s", routedReport, rotatedReport, pinnedReport)
	if routed < rotated+0.1 || routed < 0.9*pinned {
		t.Error("routing should beat round-robin, and come close to pinning")
	}
}
