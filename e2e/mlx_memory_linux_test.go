//go:build e2e

package e2e

import (
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
	"rekindle/bench/table"
)

// BenchmarkMLXMemory sets an engine's peak memory for one cold prompt of 32K tokens, and its save, beside the bare server's.
// The models have real caches and no weights, so nothing hides what the plugin adds.
func BenchmarkMLXMemory(b *testing.B) {
	for _, engine := range []struct {
		name   string
		stored func(testing.TB, string, string, ...string) backend.Config
		bare   func(testing.TB, string, ...string) backend.Config
		flags  []string
	}{
		{"mlx-lm", enginetest.MLX, bareMLX, []string{"--trust-remote-code"}},
		{"vllm-mlx", enginetest.VLLMMLX, bareVLLMMLX, nil},
		{"vllm-mlx-batching", enginetest.VLLMMLX, bareVLLMMLX, []string{batching}},
	} {
		for _, kind := range []string{"sliding", "hybrid"} {
			b.Run(engine.name+"/"+kind, func(b *testing.B) {
				model := enginetest.Model(b, "shaped-"+kind)
				row := table.Row{What: "Peak memory, " + engine.name + ", " + kind + ", cold 32K", Beside: "the bare server", Unit: "GiB"}
				for range table.Rounds(b, 1) {
					row.Ours = append(row.Ours, peakOfColdPrompt(b, engine.stored(b, rigtest.Binary, model, engine.flags...), model, true))
					row.Theirs = append(row.Theirs, peakOfColdPrompt(b, engine.bare(b, model, engine.flags...), model, false))
				}
				table.Add(b, row)
			})
		}
	}
}

// peakOfColdPrompt returns the engine's highest resident memory, in GiB.
func peakOfColdPrompt(b *testing.B, config backend.Config, model string, saves bool) float64 {
	const system, tokens = 2000, 32 << 10
	p := pluginRig{start(b, rig.Options{Backends: []backend.Config{config}, Settings: fields{"cache": fields{"max_size": "12GiB"}}}), model}
	defer p.Kill()
	body := p.conversation(tinyTokens(1, system), tinyTokens(2, tokens-system-64))
	p.chat(b, body)
	kiB, err := table.ProcNumber(p.Engines()[0].PID, "status", "VmHWM")
	must(b, err)
	if saves { // a save that is lost takes no memory
		must(b, p.Forget(b.Context()))
		p.chat(b, body).expect(b, "warm", "disk")
		counters := p.stats(b).Cache
		b.Logf("it stored %d MiB, and dropped %d saves", counters.BytesWritten>>20, counters.SavesDropped)
	}
	return kiB / (1 << 20)
}
