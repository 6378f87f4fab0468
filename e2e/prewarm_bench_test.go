//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"testing"

	openai "github.com/sashabaranov/go-openai"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/table"
)

// timings are TTFTs in milliseconds.
type timings []float64

func (t *timings) add(reply bench.Reply) { *t = append(*t, bench.Millis(reply.TTFT)) }

func (t timings) median() float64 { return bench.Summarize(t).P50 }

func (t timings) String() string {
	return fmt.Sprintf("%.1f ms (%.1f-%.1f, n=%d)", t.median(), slices.Min(t), slices.Max(t), len(t))
}

// askSettled also returns the proxy's record, once the request's save is committed.
func askSettled(b *testing.B, r *rig.Rig, client *bench.Client, request openai.ChatCompletionRequest) (bench.Reply, rig.Request) {
	b.Helper()
	reply, err := client.Chat(b.Context(), request)
	must(b, err)
	record, _ := settledStats(b, r).Find(reply.ID)
	return reply, record
}

// measurePrewarmed sets each stored request's first reply after a restart beside the memory hits that follow it.
// The requests take turns, so that a hit comes after the same other prompt as the first reply did.
func measurePrewarmed(b *testing.B, engine string, r *rig.Rig, client *bench.Client, restarts int, requests ...openai.ChatCompletionRequest) {
	const hitsEach = 3
	first, hits, restored := make([]timings, len(requests)), make([]timings, len(requests)), make([]bench.Reply, len(requests))
	r.Prewarm = true
	defer r.Kill()
	for range restarts {
		must(b, r.Restart(b.Context()))
		for i, request := range requests {
			reply, record := askSettled(b, r, client, request)
			if record.State != bench.Restart || record.Source != "disk" || record.Restore > 0 || reply.CachedTokens < reply.PromptTokens-64 {
				b.Fatalf("it was not prewarmed: %+v", record)
			}
			restored[i] = reply
			first[i].add(reply)
		}
		after := make([]timings, len(requests))
		for range hitsEach {
			for i, request := range requests {
				hit, record := askSettled(b, r, client, request)
				if record.State != bench.Prefix || hit.Text != restored[i].Text {
					b.Fatalf("prewarmed %+v, and then %+v, %+v", restored[i], hit, record)
				}
				after[i].add(hit)
			}
		}
		for i := range requests {
			hits[i] = append(hits[i], after[i].median())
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
	r := start(b, rig.Options{Backends: []backend.Config{config}})
	client := bench.NewClient(r.URL, "")
	defer client.Close()
	var requests []openai.ChatCompletionRequest
	for i, context := range contexts {
		requests = append(requests, bench.Question(model, tinyText(uint64(i), context-24), 2))
		askSettled(b, r, client, requests[i])
	}
	measurePrewarmed(b, engine, r, client, table.Rounds(b, 3), requests...)
}

// BenchmarkTableMLX has the prewarmed rows of the two engines that have no rival here. MLX's prefill is slow on a CPU, so the model is tiny.
func BenchmarkTableMLX(b *testing.B) {
	tiny := enginetest.Model(b, "dense-a")
	benchmarkPrewarmed(b, "mlx-lm", enginetest.MLX(b, binary, tiny), tiny, 2<<10, 4<<10)
	benchmarkPrewarmed(b, "vllm-mlx", enginetest.VLLMMLX(b, binary, tiny), tiny, 2<<10, 4<<10)
}

// roughly names a prompt by the context that it nearly fills.
func roughly(tokens int) string { return bench.ContextLabel((tokens + 64) / 128 * 128) }
