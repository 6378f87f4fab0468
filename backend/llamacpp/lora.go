package llamacpp

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/tidwall/gjson"

	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/digest"
)

// chooseAdapters puts req in the scope of the scales that it asks for, if those are not the engine's own.
func (req *request) chooseAdapters(adapters string) {
	loaded := gjson.Parse(adapters).Array()
	global := make([]float32, len(loaded))
	for i, adapter := range loaded {
		global[i] = float32(adapter.Get("scale").Float())
	}
	scales := global
	if asked := req.fields["lora"]; len(asked.Array()) > 0 {
		req.lora, scales = json.RawMessage(asked.Raw), make([]float32, len(loaded))
		for _, raw := range asked.Array() {
			entry := client.ReadObject(raw.Raw)
			id, scale := entry["id"], entry["scale"]
			if id.Type != gjson.Number || scale.Type != gjson.Number {
				req.keepApart(asked.Raw)
				return
			}
			if id.Int() >= 0 && id.Int() < int64(len(scales)) {
				scales[id.Int()] = float32(scale.Float())
			}
		}
	}
	if !slices.Equal(scales, global) {
		req.Scope.Variant = "+lora-" + digest.Of(fmt.Sprint(scales))
	}
	// Only some builds read this field.
	if extra := req.fields["extra_params"]; extra.Get("lora").Exists() {
		req.keepApart(extra.Raw)
	}
	// An activated adapter applies from its last invocation in the prompt, so the KV of a prefix depends on what follows.
	for i, adapter := range loaded {
		if scales[i] != 0 && len(adapter.Get("alora_invocation_tokens").Array()) > 0 {
			req.keepApart(fmt.Sprint(scales))
		}
	}
}

// keepApart leaves a request to the engine whose KV cannot be named.
func (req *request) keepApart(settings string) {
	req.Scope.Variant, req.unnamed = "+apart-"+digest.Of(settings), true
}
