//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	openai "github.com/sashabaranov/go-openai"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

// BenchmarkVLLMMLX times new questions under a long system prompt, which is the case that vllm-mlx's own caches serve.
// MLX's prefill on a CPU is slow, so the trained model gets only the short contexts.
func BenchmarkVLLMMLX(b *testing.B) {
	trained, tiny := enginetest.Model(b, "smollm2-135m-f32"), enginetest.Model(b, "dense-a")
	short, long := []int{1 << 10, 2 << 10}, []int{8 << 10, 16 << 10}
	for _, c := range []struct {
		name, model string
		config      backend.Config
		isBare      bool
		contexts    []int
	}{
		{"Bare", trained, bareVLLMMLX(b, trained), true, short},
		{"BareSSD", trained, bareVLLMMLX(b, trained, batching, "--ssd-cache-dir", b.TempDir()), true, short},
		{"Lossless", trained, enginetest.VLLMMLX(b, rigtest.Binary, trained), false, short},
		{"Lossless4K", trained, enginetest.VLLMMLX(b, rigtest.Binary, trained), false, []int{4 << 10}},
		{"Batching", trained, enginetest.VLLMMLX(b, rigtest.Binary, trained, batching), false, short},
		{"Q4", trained, withDiskKV(enginetest.VLLMMLX(b, rigtest.Binary, trained), "q4"), false, short},
		{"TinyLossless", tiny, enginetest.VLLMMLX(b, rigtest.Binary, tiny), false, long},
		{"TinyQ4", tiny, withDiskKV(enginetest.VLLMMLX(b, rigtest.Binary, tiny), "q4"), false, long},
	} {
		b.Run(c.name, func(b *testing.B) {
			benchmarkRestarts(b, start(b, rig.Options{Backends: []backend.Config{c.config}}), c.model, c.isBare, c.contexts)
		})
	}
}

func benchmarkRestarts(b *testing.B, r *rig.Rig, model string, isBare bool, contexts []int) {
	url, rounds := r.URL, []string{"cold", "prefix", "prefix", "prefix", "restart", "restart", "restart", "prewarmed", "prewarmed", "prewarmed"}
	if isBare { // the rig only restarts it, and its restart is another whole prefill
		url, rounds = r.Backends[0].URL, rounds[:5]
	}
	client := bench.NewClient(url, "")
	defer client.Close()
	sizer, err := bench.NewSizer(b.Context(), client, model)
	must(b, err)
	ttft := make([]map[string]rigtest.Timings, len(contexts))
	for round, state := range rounds {
		if r.Prewarm = state == "prewarmed"; r.Prewarm || state == "restart" {
			must(b, r.Restart(b.Context()))
		}
		for i, context := range contexts {
			request := bench.Question(model, fmt.Sprintf("%c. Who?", 'A'+round), 4)
			system := openai.ChatCompletionMessage{Role: "system", Content: sizer.Prompt(uint64(i), context-16)}
			request.Messages = append([]openai.ChatCompletionMessage{system}, request.Messages...)
			reply, record := rigtest.AskSettled(b, r, client, request)
			if !isBare && round > 0 && ((record.Source == "memory") != (state == "prefix") || reply.CachedTokens < reply.PromptTokens-32) {
				b.Fatalf("%s: got %+v", state, record)
			}
			if round == 0 {
				ttft[i] = map[string]rigtest.Timings{}
			}
			ttft[i][state] = append(ttft[i][state], bench.Millis(reply.TTFT))
		}
	}
	for i, context := range contexts {
		at := ttft[i]
		fmt.Printf("%s, %d tokens: cold %v, prefix %v, restart %v\n", b.Name(), context, at["cold"], at["prefix"], at["restart"])
		if isBare {
			continue
		}
		hit, restart := at["prefix"].Median(), at["restart"].Median()
		fmt.Printf("    prewarmed %v; cold ÷ restart %.1f, restart ÷ prefix %.2f, prewarmed ÷ prefix %.2f\n",
			at["prewarmed"], at["cold"].Median()/restart, restart/hit, at["prewarmed"].Median()/hit)
	}
}
