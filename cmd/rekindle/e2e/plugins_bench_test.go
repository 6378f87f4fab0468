//go:build e2e

package e2e

import (
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	openai "github.com/sashabaranov/go-openai"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/report"
	"rekindle/bench/rig"
)

const (
	pluginBenchContext = 4096
	// SmolLM2-135M in float32: 30 layers, 3 heads of 64 channels, keys and values.
	smolLMBytesPerToken = 30 * 3 * 64 * 2 * 4
)

func BenchmarkVLLM(b *testing.B) {
	model := enginetest.Model(b, "smollm2-135m")
	benchmarkPlugin(b, enginetest.VLLM(b, binary, model), model)
	b.Run("PrewarmedTiny", func(b *testing.B) {
		tiny := enginetest.Model(b, "dense-a")
		benchmarkPrewarmed(b, enginetest.VLLM(b, binary, tiny, "--max-model-len", "17408"), tiny, 8<<10, 16<<10)
	})
}

func BenchmarkMLX(b *testing.B) {
	model := enginetest.Model(b, "smollm2-135m-f32")
	benchmarkPlugin(b, enginetest.MLX(b, binary, model), model)
	b.Run("PrewarmedTiny", func(b *testing.B) {
		tiny := enginetest.Model(b, "dense-a")
		benchmarkPrewarmed(b, enginetest.MLX(b, binary, tiny), tiny, 8<<10, 16<<10)
	})
}

func benchmarkPlugin(b *testing.B, config backend.Config, model string) {
	options := rig.Options{Binary: binary, Backends: []backend.Config{config}}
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
		at := map[string]bench.Row{}
		for _, row := range out.Rows {
			if row.Context == pluginBenchContext {
				at[row.State] = row
			}
		}
		read := plainReadMillis(b, at[bench.Restart].CachedTokens*smolLMBytesPerToken)
		b.ReportMetric(read, "file-read-ms")
		b.ReportMetric(at[bench.Restart].Restore.P50, "restore-ms")
		b.ReportMetric(at[bench.Restart].TTFT.P50, "restart-ms")
		b.ReportMetric(1.5*at[bench.Prefix].TTFT.P50+read, "restart-target-ms")
	})
	b.Run("Prewarmed", func(b *testing.B) { benchmarkPrewarmed(b, config, model, 1<<10, 2<<10, pluginBenchContext) })
	b.Run("SaveCost", func(b *testing.B) { benchmarkSaveCost(b, start(b, options), model) })
}

// benchmarkPrewarmed has one restart serve every context, the smallest first: an engine can take a minute to start.
func benchmarkPrewarmed(b *testing.B, config backend.Config, model string, contexts ...int) {
	r := start(b, rig.Options{Backends: []backend.Config{config}})
	client := bench.NewClient(r.URL, "")
	client.IgnoreEOS = true
	defer client.Close()
	sizer, err := bench.NewSizer(b.Context(), client, model)
	must(b, err)
	var requests []openai.ChatCompletionRequest
	for i, context := range contexts {
		requests = append(requests, bench.Question(model, sizer.Prompt(uint64(i), context-24), 2))
		askSettled(b, r, client, requests[i])
	}
	measurePrewarmed(b, r, client, requests...)
}

// plainReadMillis reads a file that, like the store's, is in the page cache.
func plainReadMillis(b *testing.B, size int) float64 {
	path, buffer := filepath.Join(b.TempDir(), "plain"), make([]byte, size)
	must(b, os.WriteFile(path, buffer, 0o600))
	var millis []float64
	for range 3 {
		file, err := os.Open(path)
		must(b, err)
		started := time.Now()
		_, err = io.ReadFull(file, buffer)
		millis = append(millis, bench.Millis(time.Since(started)))
		must(b, err)
		file.Close()
	}
	return bench.Summarize(millis).P50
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
