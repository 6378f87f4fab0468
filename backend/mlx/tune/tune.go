// Package tune expresses a sweep's setups as mlx_lm.server's flags, and measures
// perplexity with a script, as the server gives no prompt log-probabilities.
package tune

import (
	"cmp"
	_ "embed"
	"fmt"
	"slices"
	"strconv"

	"rekindle/backend"
	"rekindle/backend/process"
	"rekindle/backend/tuning"
)

// Engine tunes mlx_lm.server. It has no context setting, so a context only bounds the sweep's prompts.
var Engine = tuning.Engine{Kind: "mlx", Backend: configure, PerplexityCommand: perplexityCommand}

//go:embed perplexity.py
var perplexityScript string

func configure(s tuning.Setup) (backend.Config, error) {
	if s.KV.K != s.KV.V || !slices.Contains([]int{16, 8, 6, 5, 4, 3, 2}, s.KV.K) {
		return backend.Config{}, fmt.Errorf("MLX has no KV type %s; give keys and values the same 16, 8, 6, 5, 4, 3 or 2 bits", s.KV)
	}
	server := []string{"--port", tuning.Port}
	return backend.Config{URL: tuning.URL, Kind: "mlx", Command: slices.Concat(tuning.Launcher("mlx", s.Program), server, modelFlags(s), s.Flags)}, nil
}

func modelFlags(s tuning.Setup) []string {
	if s.KV.K == 16 {
		return []string{"--model", s.Model}
	}
	// By default the first 5,000 tokens stay unquantized.
	return []string{"--model", s.Model, "--kv-bits", strconv.Itoa(s.KV.K), "--quantized-kv-start", "0"}
}

func perplexityCommand(s tuning.Setup, textPath string) []string {
	command := []string{cmp.Or(s.Program, "python3"), "-c", perplexityScript, "--text", textPath, "--window", strconv.Itoa(tuning.Window)}
	server := process.Info{Args: append(modelFlags(s), s.Flags...)}
	for _, flag := range []string{"--model", "--adapter-path", "--kv-bits", "--kv-group-size"} {
		if value, ok := server.Option("", flag); ok {
			command = append(command, flag, value)
		}
	}
	return command
}
