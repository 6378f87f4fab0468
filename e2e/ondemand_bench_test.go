//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/sashabaranov/go-openai"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
	"rekindle/bench/table"
)

var swapModel = flag.String("swap-model", "dense-a.gguf", "llama.cpp's test model in BenchmarkSwapBack")

// BenchmarkSwapBack times the first token of a stored 8K prompt whose engine has to take another's place.
// Beside it are the bare engine's time from its launch until /health answers, and a memory hit.
func BenchmarkSwapBack(b *testing.B) {
	b.Run("llamacpp", func(b *testing.B) {
		measureSwapBack(b, "llama.cpp", enginetest.LlamaCpp(b, *swapModel, "-c", "16384", "-np", "1"), "a", 9)
	})
	model := enginetest.Model(b, "dense-a")
	b.Run("mlx", func(b *testing.B) { measureSwapBack(b, "mlx-lm", enginetest.MLX(b, rigtest.Binary, model), model, 3) })
	if *allFamilies {
		b.Run("vllm-mlx", func(b *testing.B) {
			measureSwapBack(b, "vllm-mlx", enginetest.VLLMMLX(b, rigtest.Binary, model), model, 3)
		})
		b.Run("vllm", func(b *testing.B) {
			measureSwapBack(b, "vLLM", enginetest.VLLM(b, rigtest.Binary, model, "--max-model-len", "16384"), model, 3)
		})
	}
}

func measureSwapBack(b *testing.B, name string, engine backend.Config, model string, rounds int) {
	r := start(b, rig.Options{Prewarm: true, Backends: []backend.Config{
		onDemand(engine, "a", model), onDemand(enginetest.LlamaCpp(b, "dense-b.gguf"), "b", "b"),
	}})
	client := bench.NewClient(r.URL, "")
	defer client.Close()
	ask := func(model, text string) (bench.Reply, rig.Request) {
		reply, err := client.Chat(b.Context(), openai.ChatCompletionRequest{Model: model, Messages: userSays(text), MaxTokens: 8})
		must(b, err)
		record, _ := settledStats(b, r).Find(reply.ID)
		return reply, record
	}
	prompt := tinyText(1, 8192)
	cold, _ := ask("a", prompt)

	// The bare engine has no proxy, so its plugin must not find this one's store.
	engine.Command = slices.Concat([]string{"env", "REKINDLE_STORE=" + b.TempDir()}, engine.Command)
	var swaps, starts, hits, allowed []float64
	for range table.Rounds(b, rounds) {
		ask("b", " hi")
		began := time.Now()
		bare := startBare(b, engine)
		starts = append(starts, bench.Millis(time.Since(began)))
		bare.stop()

		swapped, record := ask("a", prompt)
		hit, again := ask("a", prompt)
		if record.Source != "disk" || again.Source != "memory" || swapped.Text != hit.Text || record.CachedTokens*100 < record.PromptTokens*99 {
			b.Fatalf("after the swap %+v, and then %+v", record, again)
		}
		swaps, hits = append(swaps, bench.Millis(swapped.TTFT)), append(hits, bench.Millis(hit.TTFT))
		allowed = append(allowed, starts[len(starts)-1]+1.2*bench.Millis(hit.TTFT))
	}
	what := fmt.Sprintf("First token after a swap back, %d tokens, %s", cold.PromptTokens, name)
	table.Add(b, table.Row{What: what, Beside: "the engine's start plus 1.2 memory hits", Unit: "ms", Ours: swaps, Theirs: allowed})
	fmt.Printf("%s: the engine's start %.0f ms, a memory hit %.0f ms, a start with no stored KV %.0f ms (one trial)\n",
		name, bench.Summarize(starts).P50, bench.Summarize(hits).P50, bench.Millis(cold.TTFT))
}
