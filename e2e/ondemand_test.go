//go:build e2e

package e2e

import (
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

// onDemand puts an engine in the group, under a name for its model.
func onDemand(config backend.Config, name, enginesName string) backend.Config {
	config.OnDemand, config.Group, config.Models = true, "gpu", map[string]string{name: enginesName}
	return config
}

// startOnOnePort runs a group whose engines all have the first one's port, and llama.cpp's its slot folder too.
func startOnOnePort(t testing.TB, group ...backend.Config) *rig.Rig {
	t.Helper()
	r := start(t, rig.Options{Backends: group, Prewarm: true})
	r.Kill()
	first := r.Backends[0]
	for i := range r.Backends {
		b := &r.Backends[i]
		b.URL, b.Command[slices.Index(b.Command, "--port")+1] = first.URL, first.URL[strings.LastIndex(first.URL, ":")+1:]
		if b.SlotDir != "" && first.SlotDir != "" {
			b.SlotDir, b.Command[slices.Index(b.Command, b.SlotDir)] = first.SlotDir, first.SlotDir
		}
	}
	must(t, r.Launch(t.Context()))
	return r
}

func statesOf(t testing.TB, r *rig.Rig) string {
	t.Helper()
	stats, err := r.Stats(t.Context())
	must(t, err)
	return gjson.GetBytes(stats.Raw, "backends.#.state").Raw
}

func askModel(t *testing.T, r *rig.Rig, model string, messages transcript) answered {
	t.Helper()
	a, err := tryChat(t, r, model, messages)
	must(t, err)
	return a
}

func TestLlamaCppModelsTakeTurnsOnOnePortAndHitFromDiskAfterASwap(t *testing.T) {
	prompt, bare := userSays(tinyText(1, 600)), map[string]answered{}
	var group []backend.Config
	for _, name := range []string{"dense-a", "hybrid"} {
		config := enginetest.LlamaCpp(t, name+".gguf", exactSums...)
		engine := startBare(t, config)
		reply, err := engine.Post(t.Context(), chatAPI, object{"messages": prompt, "max_tokens": 8, "temperature": 0})
		must(t, err)
		engine.stop()
		bare[name] = answered{Text: gjson.GetBytes(reply, "choices.0.message.content").Str}
		group = append(group, onDemand(config, name, name))
	}
	r := startOnOnePort(t, append(group, onDemand(enginetest.LlamaCpp(t, "dense-b.gguf", "-m", "missing.gguf"), "broken", "broken"))...)
	starts := func() int { return strings.Count(r.Log(), "started the engine") }

	list, err := backend.NewClient(r.URL, "").Get(t.Context(), "/v1/models")
	if ids := gjson.GetBytes(list, "data.#.id").Raw; err != nil || ids != `["dense-a","hybrid","broken"]` || starts() != 0 {
		t.Fatalf("the list is %s (%v), after %d starts", ids, err, starts())
	}
	// Nothing waits for the saves here: the swap has to.
	askModel(t, r, "dense-a", prompt).is(t, "cold", "none", 0).says(t, bare["dense-a"])
	askModel(t, r, "hybrid", prompt).is(t, "cold", "none", 0).says(t, bare["hybrid"])
	askModel(t, r, "dense-a", prompt).is(t, "restart", "disk", 590).says(t, bare["dense-a"])
	askModel(t, r, "hybrid", prompt).is(t, "restart", "disk", 590).says(t, bare["hybrid"])
	if log := r.Log(); len(r.Engines()) != 1 || strings.Contains(log, "level=WARN") || !strings.Contains(log, "while its engine starts") || strings.Contains(log, "bytes=0 ") {
		t.Errorf("%d engines run, or the log has a warning or no prefetch", len(r.Engines()))
	}

	var clients sync.WaitGroup
	before := starts()
	for i := range 12 {
		clients.Go(func() {
			model := []string{"dense-a", "hybrid"}[i%2]
			if got, err := tryChat(t, r, model, prompt); err != nil || got.Text != bare[model].Text {
				t.Errorf("%s said %q (%v), want %q", model, got.Text, err, bare[model].Text)
			}
		})
	}
	clients.Wait()
	if n := starts() - before; n > 3 {
		t.Errorf("12 requests at once took %d starts", n)
	}

	if _, err := tryChat(t, r, "broken", prompt); err == nil || !strings.Contains(err.Error(), "missing.gguf") {
		t.Errorf("a missing model gave %v", err)
	}
	askModel(t, r, "hybrid", prompt).is(t, "restart", "disk", 590).says(t, bare["hybrid"])
	wantNoCacheTrouble(t, r)

	before = starts()
	r.KillProxy()
	r.Backends = r.Backends[:2]
	must(t, r.Launch(t.Context()))
	until(t, func() bool { return statesOf(t, r) == `["stopped","running"]` })
	if askModel(t, r, "hybrid", prompt).says(t, bare["hybrid"]); starts() != before {
		t.Error("the engine left running was not adopted")
	}

	r.Kill()
	r.Backends[0].IdleTimeout.Duration = 50 * time.Millisecond
	if out := wantOutput(t, "#hybrid (llamacpp): ok", "doctor", "--config", r.ConfigPath); !strings.Contains(out, "#dense-a (llamacpp): ok") {
		t.Error(out)
	}
	must(t, r.Launch(t.Context()))
	other := userSays(tinyText(2, 600))
	first := askModel(t, r, "dense-a", other).is(t, "cold", "none", 0)
	until(t, func() bool { return statesOf(t, r) == `["stopped","stopped"]` && len(r.Engines()) == 0 })
	askModel(t, r, "dense-a", other).is(t, "restart", "disk", 590).says(t, first)
}

// proveSwapBack swaps an engine out just as its reply ends, and back in.
func proveSwapBack(t *testing.T, engine func(testing.TB, string, string, ...string) backend.Config, other backend.Config) {
	model := enginetest.Model(t, "dense-a")
	r, prompt := startOnOnePort(t, onDemand(engine(t, rigtest.Binary, model), "a", model), other), userSays(tinyText(1, 600))
	first := askModel(t, r, "a", prompt).is(t, "cold", "none", 0)
	if askModel(t, r, "b", prompt).is(t, "cold", "none", 0).Text == first.Text {
		t.Error("the model was never swapped")
	}
	askModel(t, r, "a", prompt).is(t, "restart", "disk", 560).says(t, first)
	wantNoCacheTrouble(t, r)
	if log := r.Log(); len(r.Engines()) != 1 || strings.Contains(log, "level=WARN") || !strings.Contains(log, "while its engine starts") || strings.Contains(log, "bytes=0 ") {
		t.Errorf("%d engines run, or the log has a warning or no prefetch", len(r.Engines()))
	}
}

func TestMLXHitsFromDiskAfterASwapWithAnotherMLX(t *testing.T) {
	other := enginetest.Model(t, "dense-b")
	proveSwapBack(t, enginetest.MLX, onDemand(enginetest.MLX(t, rigtest.Binary, other), "b", other))
}

func TestVLLMAndVLLMMLXHitFromDiskAfterASwapWithLlamaCpp(t *testing.T) {
	engines := map[string]func(testing.TB, string, string, ...string) backend.Config{"vllm-mlx": enginetest.VLLMMLX}
	if *allFamilies {
		engines["vllm"] = enginetest.VLLM
	}
	for name, engine := range engines {
		t.Run(name, func(t *testing.T) {
			proveSwapBack(t, engine, onDemand(enginetest.LlamaCpp(t, "dense-b.gguf"), "b", "b"))
		})
	}
}
