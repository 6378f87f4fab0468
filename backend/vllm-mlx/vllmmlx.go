// Package vllmmlx adapts vllm-mlx, whose KV reaches the store through the launcher in
// rekindle_vllm_mlx. That launcher is built on mlx-lm's, and takes tickets the same way.
package vllmmlx

import (
	"context"
	"embed"
	"errors"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/mlx"
	"rekindle/backend/openai"
	"rekindle/backend/plugin"
)

const kind = "vllm-mlx"

//go:embed rekindle_vllm_mlx/*.py
var sources embed.FS

// Launcher runs `vllm-mlx serve` with the store behind its prompt cache.
var Launcher = plugin.Launcher{Module: "rekindle_vllm_mlx", Sources: sources, Base: mlx.Launcher.Sources, Script: kind}

// Engine is vllm-mlx, with its launchers served by hub.
func Engine(hub *plugin.Hub) backend.Engine {
	return backend.Engine{
		Kind: kind, Relocate: relocate, TakesSlot: openai.Engine.TakesSlot,
		// Its own routes move each later system message to the top of the prompt.
		Translation: backend.Translation{ByDefault: true, KeepsResponses: true, ThinkingBudget: "thinking_token_budget"},
		Detect: func(ctx context.Context, env backend.Env) bool {
			model, err := firstModel(ctx, env.Client)
			return err == nil && model.Get("owned_by").Str == kind
		},
		New: func(env backend.Env) backend.Adapter {
			return hub.Adapter(env, kind, dialect{mlx.Dialect(env.Client), env.Client}, openai.Engine.New(env))
		},
	}
}

func relocate(command []string) (*backend.Relocation, error) {
	line := Launcher.Read(command, "vllm-mlx serve", "vllm_mlx.cli serve")
	if line == nil {
		return nil, nil
	}
	r, err := line.Relocation("127.0.0.1", "8000")
	if key := line.Value("--api-key"); key != "" && err == nil {
		r.Keys = []string{key}
	}
	return r, err
}

type dialect struct {
	plugin.Dialect
	client *backend.Client
}

// Model asks the server, which refuses any name but its own.
func (d dialect) Model(ctx context.Context) (string, error) {
	model, err := firstModel(ctx, d.client)
	return model.Get("id").Str, err
}

// firstModel is the language model: the server lists embedding and reranking models after it.
func firstModel(ctx context.Context, client *backend.Client) (gjson.Result, error) {
	models, err := client.Get(ctx, "/v1/models")
	model := gjson.GetBytes(models, "data.0")
	if err == nil && !model.Exists() {
		err = errors.New("vllm-mlx lists no model; start it with one")
	}
	return model, err
}
