//go:build e2e

package e2e

import (
	"io"
	"os"
	"path/filepath"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/report"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

const pluginBenchContext = 4096

func BenchmarkVLLM(b *testing.B) {
	model := enginetest.Model(b, "smollm2-135m")
	benchmarkPlugin(b, enginetest.VLLM(b, rigtest.Binary, model), model)
}

func BenchmarkMLX(b *testing.B) {
	model := enginetest.Model(b, "smollm2-135m-f32")
	benchmarkPlugin(b, enginetest.MLX(b, rigtest.Binary, model), model)
}

func benchmarkPlugin(b *testing.B, config backend.Config, model string) {
	options := rig.Options{Binary: rigtest.Binary, Backends: []backend.Config{config}}
	b.Run("States", func(b *testing.B) {
		out, err := bench.Replay(b.Context(), options, bench.Plan{
			Contexts: []int{1024, 2048, pluginBenchContext}, Persist: []bool{true}, States: bench.States,
			Trials: 3, ColdTrials: 1, MaxTokens: 8, Model: model,
		}, io.Discard)
		must(b, err)
		must(b, report.Write(os.Stdout, report.Text, &report.States{Rows: out.Rows, Method: report.Method{
			Machine: report.Machine(b.Context()), Engine: out.Engine, Model: filepath.Base(model), Trials: 3, Seed: 1,
			Workload: "one request at a time, 8 output tokens, 1 cold trial, 1 thread",
		}}))
	})
	b.Run("SaveCost", func(b *testing.B) { benchmarkSaveCost(b, start(b, options), model) })
}

// benchmarkSaveCost sends cold requests back to back, so that each meets the save of the one before.
func benchmarkSaveCost(b *testing.B, r *rig.Rig, model string) {
	const promptTokens, replyTokens, rounds, perRound = 512, 24, 2, 4
	client := bench.NewClient(r.URL, "")
	client.IgnoreEOS = true
	defer client.Close()
	sizer, err := bench.NewSizer(b.Context(), client, model)
	must(b, err)
	ttft, itl := map[bool][]float64{}, map[bool][]float64{}
	for round := range 2 * rounds {
		saving := round%2 == 1
		must(b, r.Settle(b.Context()))
		r.KillProxy()
		r.NoPersist = !saving
		must(b, r.Launch(b.Context()))
		for i := range perRound {
			reply, err := client.Chat(b.Context(), bench.Question(model, sizer.Prompt(uint64(100+round*perRound+i), promptTokens), replyTokens))
			must(b, err)
			if i > 0 {
				ttft[saving] = append(ttft[saving], bench.Millis(reply.TTFT))
				if reply.CompletionTokens > 1 {
					itl[saving] = append(itl[saving], bench.Millis(reply.Total-reply.TTFT)/float64(reply.CompletionTokens-1))
				}
			}
		}
	}
	b.Logf("TTFT ms: %+v without saves, %+v with", bench.Summarize(ttft[false]), bench.Summarize(ttft[true]))
	b.Logf("ms a token: %+v without saves, %+v with", bench.Summarize(itl[false]), bench.Summarize(itl[true]))
	b.ReportMetric(100*(bench.Summarize(ttft[true]).P50/bench.Summarize(ttft[false]).P50-1), "ttft-cost-%")
	b.ReportMetric(100*(1-bench.Summarize(itl[false]).P50/bench.Summarize(itl[true]).P50), "tokens/s-cost-%")
}
