//go:build e2e

package e2e

import (
	"encoding/json"
	"math"
	"os"
	"slices"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
	"rekindle/cache"
)

// BenchmarkKVFromOtherKernels has several engines each store the start of a passage on a trained model. The rest is then
// scored by that engine, and by this machine's default kernels from the stored KV. It counts, and times nothing.
func BenchmarkKVFromOtherKernels(b *testing.B) {
	const model, stored, scored = "smollm2-135m-q8_0.gguf", 512, 128
	text, err := os.ReadFile("../bench/sweep/perplexity.txt")
	must(b, err)
	config := enginetest.LlamaCpp(b, model, "-m", inQ4(b, model), "-np", "1", "-c", "2048")

	// score returns the log-probability of each token after the stored ones.
	score := func(r *rig.Rig, program string, wantCached int) (logprobs []float64) {
		r.Backends[0].Command[0] = program
		must(b, r.Launch(b.Context()))
		defer r.Kill()
		engine := r.Backends[0].URL
		var tokens []int32
		must(b, json.Unmarshal([]byte(post(b, engine, "/tokenize", object{"content": string(text)}).Get("tokens").Raw), &tokens))
		if got := cachedOf(post(b, r.URL, "/v1/completions", object{"prompt": tokens[:stored], "max_tokens": 1})); got != wantCached {
			b.Fatalf("%d tokens were cached, want %d", got, wantCached)
		}
		must(b, r.Settle(b.Context()))
		for at := stored; at < stored+scored; at++ { // the bias picks the token, and the engine reports its probability without it
			ask := object{"prompt": tokens[:at], "max_tokens": 1, "n_probs": 1, "logit_bias": [][]int32{{tokens[at], 1000}}}
			reply := post(b, engine, "/completion", ask)
			if reply.Get("timings.prompt_n").Int() != 1 || reply.Get("completion_probabilities.0.id").Int() != int64(tokens[at]) {
				b.Fatalf("token %d was not scored from the slot's KV: %s", at, reply.Raw)
			}
			logprobs = append(logprobs, reply.Get("completion_probabilities.0.logprob").Num)
		}
		return logprobs
	}

	var own []float64
	var ownProbe cache.Probe
	report := func(name string, logprobs []float64) (apart float64) {
		var sum float64
		for i, logprob := range logprobs {
			sum, apart = sum+logprob, apart+math.Abs(logprob-own[i])/scored
		}
		b.Logf("%-38s perplexity %.3f, log-probabilities %.4f from the default's", name, math.Exp(-sum/scored), apart)
		return apart
	}
	var between, restored []float64
	for _, e := range []struct{ name, program string }{
		{"default", config.Command[0]}, {"AVX2", serverWithKernels(b, "haswell")}, {"SSE", serverWithKernels(b, "sse42")},
		{"build 9222", enginetest.Tool(b, "llamacpp/bin/llama-server")},
	} {
		r, err := rig.New(rig.Options{Binary: rigtest.Binary, Backends: []backend.Config{config}})
		must(b, err)
		b.Cleanup(func() { must(b, r.Close()) })
		logprobs := score(r, e.program, 0)
		store, err := cache.Open(cache.Options{Dir: r.StoreDir})
		must(b, err)
		probe := store.Models()[0].Probe
		must(b, store.Close())
		if own == nil {
			own, ownProbe = logprobs, probe
			report(e.name, own)
			continue
		}
		var distances []float64
		for i, sample := range probe {
			distances = append(distances, sample.Distance(ownProbe[i]))
		}
		between = append(between, report(e.name, logprobs))
		restored = append(restored, report("default, on KV from "+e.name, score(r, config.Command[0], stored-1)))
		b.Logf("its probe is %.4f from the default's in the first keys, and at most %.4f", distances[0], slices.Max(distances))
	}
	b.ReportMetric(slices.Max(restored)/slices.Max(between), "restored/between-kernels")
}
