//go:build e2e

package table_test

import (
	"fmt"
	"testing"

	openai "github.com/sashabaranov/go-openai"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
	"rekindle/bench/table"
)

// measurePrewarmed sets each stored request's first reply after a restart beside the memory hits that follow it.
// The requests take turns, so that a hit comes after the same other prompt as the first reply did.
func measurePrewarmed(b *testing.B, engine string, r *rig.Rig, client *bench.Client, restarts int, requests ...openai.ChatCompletionRequest) {
	const hitsEach = 3
	first, hits, restored := make([]rigtest.Timings, len(requests)), make([]rigtest.Timings, len(requests)), make([]bench.Reply, len(requests))
	r.Prewarm = true
	defer r.Kill()
	for range restarts {
		must(b, r.Restart(b.Context()))
		for i, request := range requests {
			reply, record := rigtest.AskSettled(b, r, client, request)
			if record.State != bench.Restart || record.Source != "disk" || record.Restore > 0 || reply.CachedTokens < reply.PromptTokens-64 {
				b.Fatalf("it was not prewarmed: %+v", record)
			}
			restored[i] = reply
			first[i].Add(reply)
		}
		after := make([]rigtest.Timings, len(requests))
		for range hitsEach {
			for i, request := range requests {
				hit, record := rigtest.AskSettled(b, r, client, request)
				if record.State != bench.Prefix || hit.Text != restored[i].Text {
					b.Fatalf("prewarmed %+v, and then %+v, %+v", restored[i], hit, record)
				}
				after[i].Add(hit)
			}
		}
		for i := range requests {
			hits[i] = append(hits[i], after[i].Median())
		}
	}
	for i, reply := range restored {
		table.Add(b, table.Row{
			What: fmt.Sprintf("Restart TTFT, prewarmed, %s, %s", engine, roughly(reply.PromptTokens)), Beside: "a memory hit",
			Unit: "ms", Ours: first[i], Theirs: hits[i],
		})
	}
}

// benchmarkPrewarmed has one restart serve every context, the smallest first: an engine can take a minute to start.
func benchmarkPrewarmed(b *testing.B, engine string, config backend.Config, model string, contexts ...int) {
	r := rigtest.Start(b, rig.Options{Backends: []backend.Config{config}})
	client := bench.NewClient(r.URL, "")
	defer client.Close()
	var requests []openai.ChatCompletionRequest
	for i, context := range contexts {
		requests = append(requests, bench.Question(model, rigtest.TinyText(uint64(i), context-24), 2))
		rigtest.AskSettled(b, r, client, requests[i])
	}
	measurePrewarmed(b, engine, r, client, table.Rounds(b, 3), requests...)
}

// BenchmarkTableMLX has the prewarmed rows of the two engines that have no rival here. MLX's prefill is slow on a CPU, so the model is tiny.
func BenchmarkTableMLX(b *testing.B) {
	tiny := enginetest.Model(b, "dense-a")
	b.Run("mlx-lm", func(b *testing.B) {
		benchmarkPrewarmed(b, "mlx-lm", enginetest.MLX(b, rigtest.Binary, tiny), tiny, 2<<10, 4<<10)
	})
	b.Run("vllm-mlx", func(b *testing.B) {
		benchmarkPrewarmed(b, "vllm-mlx", enginetest.VLLMMLX(b, rigtest.Binary, tiny), tiny, 2<<10, 4<<10)
	})
}

// roughly names a prompt by the context that it nearly fills.
func roughly(tokens int) string { return bench.ContextLabel((tokens + 64) / 128 * 128) }
