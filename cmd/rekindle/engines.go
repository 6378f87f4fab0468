package main

import (
	"github.com/spf13/cobra"

	"rekindle/backend"
	"rekindle/backend/llamacpp"
	llamacpptune "rekindle/backend/llamacpp/tune"
	"rekindle/backend/mlx"
	mlxtune "rekindle/backend/mlx/tune"
	"rekindle/backend/ollama"
	"rekindle/backend/openai"
	"rekindle/backend/plugin"
	"rekindle/backend/tuning"
	"rekindle/backend/vllm"
	vllmmlx "rekindle/backend/vllm-mlx"
	vllmtune "rekindle/backend/vllm/tune"
	"rekindle/internal/config"
)

// engines lists the kinds of backend, in the order in which "auto" tries them.
func engines(c config.Config) []backend.Engine {
	hub := plugin.NewHub(c.Plugins)
	return []backend.Engine{
		llamacpp.Engine,
		vllm.Engine(hub),
		mlx.Engine(hub),
		vllmmlx.Engine(hub),
		ollama.Engine,
		openai.Engine,
	}
}

func engineKinds() (kinds []string) {
	for _, e := range engines(config.Config{}) {
		kinds = append(kinds, e.Kind)
	}
	return kinds
}

func loadConfig(path string) (config.Config, error) { return config.Load(path, engineKinds()) }

// tunableEngines are those that `sweep` can configure.
var tunableEngines = []tuning.Engine{llamacpptune.Engine, vllmtune.Engine, mlxtune.Engine}

// launchCommands are the subcommands of `engine`.
func launchCommands() []*cobra.Command {
	onMLX := []*cobra.Command{
		newLaunchCommand("mlx", "mlx_lm.server", mlx.Launcher),
		newLaunchCommand("vllm-mlx", "vllm-mlx serve", vllmmlx.Launcher),
	}
	for _, cmd := range onMLX {
		cmd.Flags().String("disk-kv", "", "the KV type on disk: lossless (the default), q8 or q4")
	}
	return append(onMLX, newLaunchCommand("vllm", "vllm serve", vllm.Launcher))
}
