//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"testing"
	"time"

	"github.com/sashabaranov/go-openai"

	"rekindle/bench"
	"rekindle/bench/table"
)

var (
	ollamaModel  = flag.String("ollama-model", "dense-a.gguf", "the test model in BenchmarkOllama")
	ollamaTokens = flag.Int("ollama-tokens", 8192, "the prompt's length in BenchmarkOllama, in the tiny models' tokens")
)

// BenchmarkOllama times Ollama under `rekindle run` beside a bare one, in alternating rounds.
func BenchmarkOllama(b *testing.B) {
	prompt := tinyText(1, *ollamaTokens)
	type side struct {
		*ollamaServer
		starts, loads, reloads, hits, rates []float64
	}
	var ours, bare side
	ask := func(s *side, tokens int) bench.Reply {
		client := bench.NewClient(s.url, "")
		defer client.Close()
		reply, err := client.Chat(b.Context(), openai.ChatCompletionRequest{Model: "m", Messages: userSays(prompt), MaxTokens: tokens})
		must(b, err)
		return reply
	}
	timed := func(do func()) float64 {
		began := time.Now()
		do()
		return bench.Millis(time.Since(began))
	}
	for _, s := range []*side{&ours, &bare} {
		s.ollamaServer = newOllama(b, s == &ours, fmt.Sprint("OLLAMA_CONTEXT_LENGTH=", 2**ollamaTokens))
		s.create("m", *ollamaModel)
	}
	cold := ask(&ours, 1)
	var allowed []float64
	for range table.Rounds(b, 7) {
		for _, s := range []*side{&ours, &bare} {
			s.stop()
			s.starts = append(s.starts, timed(s.start))
			// A chat without messages only loads the model. The first load after a start also looks for GPUs.
			load := func() { s.chat("m", "", object{"messages": nil}) }
			load()
			s.unload("m")
			s.loads = append(s.loads, timed(load))
			s.unload("m")
			reloaded := ask(s, 1)
			time.Sleep(time.Second) // a user's pause, in which the turn is saved
			hit := ask(s, 64)
			if s == &ours && reloaded.CachedTokens*100 < reloaded.PromptTokens*99 {
				b.Fatalf("after the unload, %d of %d tokens were cached", reloaded.CachedTokens, reloaded.PromptTokens)
			}
			s.reloads, s.hits = append(s.reloads, bench.Millis(reloaded.TTFT)), append(s.hits, bench.Millis(hit.TTFT))
			s.rates = append(s.rates, float64(hit.CompletionTokens-1)/(hit.Total-hit.TTFT).Seconds())
			s.unload("m")
		}
		allowed = append(allowed, bare.loads[len(allowed)]+1.3*bare.hits[len(allowed)])
	}
	what := fmt.Sprintf("Ollama's first token after an unload, %d tokens", cold.PromptTokens)
	table.Add(b, table.Row{What: what, Beside: "its model load plus 1.3 memory hits", Unit: "ms", Ours: ours.reloads, Theirs: allowed})
	table.Add(b, table.Row{What: what, Beside: "bare Ollama", Unit: "ms", Ours: ours.reloads, Theirs: bare.reloads})
	table.Add(b, table.Row{What: "Ollama's model load", Beside: "bare Ollama", Unit: "ms", Ours: ours.loads, Theirs: bare.loads})
	table.Add(b, table.Row{What: "A memory hit on Ollama", Beside: "bare Ollama", Unit: "ms", Ours: ours.hits, Theirs: bare.hits})
	table.Add(b, table.Row{What: "Generation on Ollama", Beside: "bare Ollama", Unit: "tokens/s", Ours: ours.rates, Theirs: bare.rates})
	table.Add(b, table.Row{What: "Ollama's start", Beside: "bare Ollama", Unit: "ms", Ours: ours.starts, Theirs: bare.starts})
}
