// Package tune expresses a sweep's setups as llama.cpp's flags, and measures
// perplexity with llama-perplexity, as the server gives no prompt log-probabilities.
package tune

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"rekindle/backend"
	"rekindle/backend/tuning"
)

// Engine tunes llama-server.
var Engine = tuning.Engine{Kind: "llamacpp", Backend: configure, PerplexityCommand: perplexityCommand}

var cacheTypes = map[int]string{32: "f32", 16: "f16", 8: "q8_0", 5: "q5_0", 4: "q4_0"}

// sharedFlags are the server's flags that bear on what the model computes, or
// where. Each takes a value. llama-perplexity refuses the server's own flags.
var sharedFlags = []string{
	"-t", "--threads", "-tb", "--threads-batch", "-fa", "--flash-attn", "-ctk", "--cache-type-k", "-ctv", "--cache-type-v",
	"-ngl", "--gpu-layers", "--n-gpu-layers", "-dev", "--device", "-sm", "--split-mode", "-ts", "--tensor-split",
	"-mg", "--main-gpu", "-ot", "--override-tensor", "-ncmoe", "--n-cpu-moe", "--lora", "--lora-scaled", "--override-kv",
	"--rope-scaling", "--rope-scale", "--rope-freq-base", "--rope-freq-scale", "--yarn-orig-ctx",
}

func configure(s tuning.Setup) (backend.Config, error) {
	if cacheTypes[s.KV.K] == "" || cacheTypes[s.KV.V] == "" {
		return backend.Config{}, fmt.Errorf("llama.cpp has no KV type %s; use 32, 16, 8, 5 or 4 bits", s.KV)
	}
	server := []string{cmp.Or(s.Program, "llama-server"), "--port", tuning.Port, "--slot-save-path", s.SlotDir, "-c", strconv.Itoa(s.Context)}
	return backend.Config{URL: tuning.URL, Kind: "llamacpp", SlotDir: s.SlotDir, Command: slices.Concat(server, modelFlags(s), s.Flags)}, nil
}

func modelFlags(s tuning.Setup) []string {
	return []string{"-m", s.Model, "-ctk", cacheTypes[s.KV.K], "-ctv", cacheTypes[s.KV.V]}
}

func perplexityCommand(s tuning.Setup, textPath string) []string {
	program := "llama-perplexity"
	if strings.ContainsRune(s.Program, filepath.Separator) {
		program = filepath.Dir(s.Program) + string(filepath.Separator) + program
	}
	window := strconv.Itoa(tuning.Window)
	command := append([]string{program, "-f", textPath, "-c", window, "-b", window}, modelFlags(s)...)
	for i := 0; i+1 < len(s.Flags); i++ {
		if slices.Contains(sharedFlags, s.Flags[i]) {
			command = append(command, s.Flags[i], s.Flags[i+1])
			i++
		}
	}
	return command
}
