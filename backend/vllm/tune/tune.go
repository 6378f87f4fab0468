// Package tune expresses a sweep's setups as vLLM's flags, and measures
// perplexity from the server's prompt log-probabilities.
package tune

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/tuning"
)

// Engine tunes `vllm serve`.
var Engine = tuning.Engine{Kind: "vllm", Backend: configure, AskPerplexity: perplexity}

// cacheTypes has no entry for 16 bits other than the model's own type, which vLLM calls auto.
var cacheTypes = map[tuning.KV]string{{K: 16, V: 16}: "auto", {K: 8, V: 8}: "fp8"}

func configure(s tuning.Setup) (backend.Config, error) {
	if cacheTypes[s.KV] == "" {
		return backend.Config{}, fmt.Errorf("vLLM has no KV type %s; use k16v16 or k8v8", s.KV)
	}
	server := []string{
		s.Model, "--host", "127.0.0.1", "--port", tuning.Port,
		"--max-model-len", strconv.Itoa(s.Context), "--kv-cache-dtype", cacheTypes[s.KV],
	}
	return backend.Config{URL: tuning.URL, Kind: "vllm", Command: slices.Concat(tuning.Launcher("vllm", s.Program), server, s.Flags)}, nil
}

func perplexity(ctx context.Context, server *backend.Client, model, text string) (float64, error) {
	reply, err := server.Post(ctx, "/tokenize", map[string]any{"model": model, "prompt": text, "add_special_tokens": false})
	if err != nil {
		return 0, err
	}
	var tokens []int64
	for _, token := range gjson.GetBytes(reply, "tokens").Array() {
		tokens = append(tokens, token.Int())
	}
	if len(tokens) < 2*tuning.Window {
		return 0, tuning.ErrShortText
	}
	var loss, scored float64
	for window := range slices.Chunk(tokens[:len(tokens)-len(tokens)%tuning.Window], tuning.Window) {
		reply, err := server.Post(ctx, "/v1/completions", map[string]any{"model": model, "prompt": window, "max_tokens": 1, "prompt_logprobs": 0})
		if err != nil {
			return 0, err
		}
		positions := gjson.GetBytes(reply, "choices.0.prompt_logprobs").Array()
		if len(positions) != len(window) {
			return 0, fmt.Errorf("vLLM gave prompt_logprobs for %d of %d tokens", len(positions), len(window))
		}
		for i := tuning.Window/2 + 1; i < len(window); i++ {
			logprob := positions[i].Get(fmt.Sprint(window[i], ".logprob"))
			if logprob.Type != gjson.Number {
				return 0, fmt.Errorf("vLLM gave no log-probability for token %d", window[i])
			}
			loss, scored = loss-logprob.Num, scored+1
		}
	}
	return math.Exp(loss / scored), nil
}
