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

// chooseAdapters puts t in the scope of the scales that it asks for, if those are not the engine's own.
func (t *turn) chooseAdapters(adapters string) {
	loaded := gjson.Parse(adapters).Array()
	global := make([]float32, len(loaded))
	for i, adapter := range loaded {
		global[i] = float32(adapter.Get("scale").Float())
	}
	scales := global
	if asked := lastField(t.body, "lora"); t.steerable() && len(asked.Array()) > 0 {
		t.lora, scales = json.RawMessage(asked.Raw), make([]float32, len(loaded))
		for _, entry := range asked.Array() {
			id, scale := lastField([]byte(entry.Raw), "id"), lastField([]byte(entry.Raw), "scale")
			if id.Type != gjson.Number || scale.Type != gjson.Number {
				t.keepApart(asked.Raw)
				return
			}
			if id.Int() >= 0 && id.Int() < int64(len(scales)) {
				scales[id.Int()] = float32(scale.Float())
			}
		}
	}
	if !slices.Equal(scales, global) {
		t.scope.Variant = "+lora-" + digest(fmt.Sprint(scales))
	}
	// Only some builds read this field.
	if extra := lastField(t.body, "extra_params"); extra.Get("lora").Exists() {
		t.keepApart(extra.Raw)
	}
	// An activated adapter applies from its last invocation in the prompt, so the KV of a prefix depends on what follows.
	for i, adapter := range loaded {
		if scales[i] != 0 && len(adapter.Get("alora_invocation_tokens").Array()) > 0 {
			t.keepApart(fmt.Sprint(scales))
		}
	}
}

// keepApart leaves a request to the engine whose KV cannot be named.
func (t *turn) keepApart(settings string) {
	t.scope.Variant, t.store = "+apart-"+digest(settings), false
}

// adapterFields adds t's choice of adapters to a task that is run for it.
func (t *turn) adapterFields(task fields) fields {
	if t.lora != nil {
		task["lora"] = t.lora
	}
	return task
}
