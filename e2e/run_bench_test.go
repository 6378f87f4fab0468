//go:build e2e && unix

package e2e

import (
	"maps"
	"net/http"
	"slices"
	"testing"
	"time"

	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/table"
)

// BenchmarkTableRun sets each engine under `rekindle run` beside the same command alone. The sides take turns, one
// running at a time. The first round is left out: after it, the store has seen the model and holds the prompt.
func BenchmarkTableRun(b *testing.B) {
	const promptWords, replyTokens, hits = 1000, 64, 9
	for _, name := range slices.Sorted(maps.Keys(typedEngines)) {
		b.Run(name, func(b *testing.B) {
			engine, store := typedEngines[name](b), b.TempDir()
			if name == "llama-server" {
				engine = withoutSlotDir(enginetest.DemoLlamaCpp(b))
			}
			var ready, repeat, turn, rate [2][]float64
			for round := range table.Rounds(b, 5) + 1 {
				for _, side := range []int{round % 2, 1 - round%2} {
					var s started
					began := time.Now()
					if side == 0 {
						s = engine.run(b, store)
					} else {
						s = engine.start(b, http.DefaultClient, "/health")
					}
					ready[side] = append(ready[side], bench.Millis(time.Since(began)))
					s.ask(b, 1, promptWords, replyTokens)
					var repeats, turns, rates []float64
					for range hits {
						reply := s.ask(b, 1, promptWords, replyTokens)
						repeats = append(repeats, bench.Millis(reply.TTFT))
						rates = append(rates, float64(reply.CompletionTokens-1)/(reply.Total-reply.TTFT).Seconds())
					}
					// Each round has questions of its own, so that the store cannot have their answers' KV.
					for i, messages := 0, firstTurn(1, promptWords); i < hits; i++ {
						reply := s.chat(b, messages, 8)
						turns = append(turns, bench.Millis(reply.TTFT))
						messages = messages.with("assistant", reply.Text).with("user", tinyText(uint64(100*round+i+2), 8))
					}
					for figure, samples := range map[*[]float64][]float64{&repeat[side]: repeats, &turn[side]: turns, &rate[side]: rates} {
						*figure = append(*figure, slices.Sorted(slices.Values(samples))[hits/2])
					}
					s.Stop(time.Minute)
				}
			}
			add := func(what, unit string, sides [2][]float64) {
				table.Add(b, table.Row{What: what + " under `run`, " + name, Beside: "the bare engine", Unit: unit, Ours: sides[0][1:], Theirs: sides[1][1:]})
			}
			add("Start to ready", "ms", ready)
			add("A memory hit, the next turn", "ms", turn)
			add("A memory hit, the same prompt again", "ms", repeat)
			add("Generating", "tokens/s", rate)
		})
	}
}
