//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"testing"

	openai "github.com/sashabaranov/go-openai"

	"rekindle/bench"
	"rekindle/bench/rig"
)

// timings are TTFTs in milliseconds.
type timings []float64

func (t *timings) add(reply bench.Reply) { *t = append(*t, bench.Millis(reply.TTFT)) }

func (t timings) median() float64 { return bench.Summarize(t).P50 }

func (t timings) String() string {
	return fmt.Sprintf("%.1f ms (%.1f-%.1f, n=%d)", t.median(), slices.Min(t), slices.Max(t), len(t))
}

// target prints past the benchmark log, which keeps only ten lines.
func target(b *testing.B, met bool, format string, args ...any) {
	outcome := map[bool]string{true: "met   ", false: "MISSED"}[met]
	fmt.Printf("%s %s: %s\n", outcome, b.Name(), fmt.Sprintf(format, args...))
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
func measurePrewarmed(b *testing.B, r *rig.Rig, client *bench.Client, requests ...openai.ChatCompletionRequest) {
	const restarts, hitsEach = 7, 3
	first, hits, restored := make([]timings, len(requests)), make([]timings, len(requests)), make([]bench.Reply, len(requests))
	r.Prewarm = true
	for range restarts {
		must(b, r.Restart(b.Context()))
		for i, request := range requests {
			reply, record := askSettled(b, r, client, request)
			if record.State != bench.Restart || record.Source != "disk" || record.Restore > 0 {
				b.Fatalf("it was not prewarmed: %+v", record)
			}
			restored[i] = reply
			first[i].add(reply)
		}
		for range hitsEach {
			for i, request := range requests {
				hit, record := askSettled(b, r, client, request)
				if record.State != bench.Prefix || hit.Text != restored[i].Text {
					b.Fatalf("prewarmed %+v, and then %+v, %+v", restored[i], hit, record)
				}
				hits[i].add(hit)
			}
		}
	}
	for i := range requests {
		ratio := first[i].median() / hits[i].median()
		target(b, ratio <= 1.1, "%d tokens prewarmed %v, a memory hit %v: %.2f times; target 1.1", restored[i].PromptTokens, first[i], hits[i], ratio)
	}
}
