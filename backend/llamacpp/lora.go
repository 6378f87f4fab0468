package llamacpp

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/tidwall/gjson"
)

// loraAdapters returns the adapters with their scales, which can change while the engine runs.
func (r *run) loraAdapters(ctx context.Context) (string, error) {
	reply, err := r.server.get(ctx, "/lora-adapters")
	if refused(err) || (err == nil && len(reply.Array()) == 0) {
		return "", nil
	}
	return reply.Raw, err
}

// chooseAdapters puts req in the scope of the scales that it asks for, if those are not the engine's own.
func (req *request) chooseAdapters(adapters string) {
	loaded := gjson.Parse(adapters).Array()
	global := make([]float32, len(loaded))
	for i, adapter := range loaded {
		global[i] = float32(adapter.Get("scale").Float())
	}
	scales := global
	if asked := lastField(req.body, "lora"); req.steerable() && len(asked.Array()) > 0 {
		req.lora, scales = json.RawMessage(asked.Raw), make([]float32, len(loaded))
		for _, entry := range asked.Array() {
			id, scale := lastField([]byte(entry.Raw), "id"), lastField([]byte(entry.Raw), "scale")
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
		req.scope.Variant = "+lora-" + digest(fmt.Sprint(scales))
	}
	// Only some builds read this field.
	if extra := lastField(req.body, "extra_params"); extra.Get("lora").Exists() {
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
	req.scope.Variant, req.store = "+apart-"+digest(settings), false
}

// adapterFields adds req's choice of adapters to a task that is run for it.
func (req *request) adapterFields(task fields) fields {
	if req.lora != nil {
		task["lora"] = req.lora
	}
	return task
}
