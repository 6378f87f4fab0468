// Package vllm adapts vLLM, whose KV reaches the store through the connector in rekindle_vllm.
//
// Invariant: vLLM sees only the cache_salt that the proxy derives from the
// tenant and the client's salt, so no client can name another's.
package vllm

import (
	"bytes"
	"context"
	"embed"
	"encoding/json"
	"errors"
	"net/http"
	"slices"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/openai"
	"rekindle/backend/plugin"
	"rekindle/internal/jsontree"
)

const kind = "vllm"

//go:embed rekindle_vllm/*.py
var sources embed.FS

// Launcher runs `vllm serve` with the connector.
var Launcher = plugin.Launcher{Module: "rekindle_vllm", Sources: sources, Script: "vllm"}

// Engine is vLLM, with its connectors served by hub.
func Engine(hub *plugin.Hub) backend.Engine {
	return backend.Engine{
		Kind: kind, TakesSlot: openai.Engine.TakesSlot, Relocate: relocate,
		// Under a template that wants one system message, its own routes move each later one to the top of the prompt.
		Translation: backend.Translation{ByDefault: true, KeepsResponses: true, ThinkingBudget: "thinking_token_budget"},
		Detect: func(ctx context.Context, env backend.Env) bool {
			models, err := env.Client.Get(ctx, "/v1/models")
			return err == nil && gjson.GetBytes(models, "data.0.owned_by").Str == kind
		},
		New: func(env backend.Env) backend.Adapter {
			return hub.Adapter(env, kind, dialect{env.Client}, openai.Engine.New(env))
		},
	}
}

// dialect carries the ticket in kv_transfer_params, which all four inference routes accept.
type dialect struct{ client *backend.Client }

func (dialect) Tag(req *backend.Request, ticket plugin.Ticket) {
	fields := []jsontree.Field{{Key: "cache_salt"}}
	if ticket.Salt != "" {
		fields[0].Value = ticket.Salt
	}
	if ticket.ID != "" {
		params := map[string]any{}
		for key, value := range gjson.GetBytes(req.Body, "kv_transfer_params").Map() {
			params[key] = json.RawMessage(value.Raw)
		}
		params["rekindle"] = ticket
		// vLLM knows an image by its "uuid", if it has one. The connector must then hash the image itself.
		if bytes.Contains(req.Body, []byte(`"uuid"`)) {
			params["rekindle_named_media"] = true
		}
		fields = append(fields, jsontree.Field{Key: "kv_transfer_params", Value: params})
	}
	req.Body = jsontree.Append(req.Body, fields...)
}

// Boot asks the route that the launcher adds.
func (d dialect) Boot(ctx context.Context) (string, error) {
	boot, err := d.client.Get(ctx, "/rekindle/boot")
	return string(boot), err
}

// Errand is a completion of one token, because the connector runs only when the scheduler does.
// Its prompt leaves several tokens to compute, as a user's does: some kernels crash on a prefill of one.
func (d dialect) Errand(ctx context.Context, ticket plugin.Ticket, tokens []int32) error {
	model, err := d.Model(ctx)
	if err != nil {
		return err
	}
	var prompt any = "Hello, how are you today?"
	if len(tokens) > 0 {
		// vLLM computes a prompt's end itself, so a few more tokens let it load all of these.
		prompt = slices.Concat(tokens, tokens[:min(len(tokens), 4)])
	}
	body, err := json.Marshal(map[string]any{"model": model, "prompt": prompt, "max_tokens": 1})
	if err != nil {
		return err
	}
	req := &backend.Request{Path: "/v1/completions", Body: body, Header: http.Header{}}
	d.Tag(req, ticket)
	_, err = d.client.Send(ctx, req)
	return err
}

// Model is the base model, which vLLM lists before its adapters.
func (d dialect) Model(ctx context.Context) (string, error) {
	models, err := d.client.Get(ctx, "/v1/models")
	name := gjson.GetBytes(models, "data.0.id").Str
	if err == nil && name == "" {
		err = errors.New("/v1/models lists no model")
	}
	return name, err
}
