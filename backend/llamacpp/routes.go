package llamacpp

import (
	"slices"
	"strings"
)

// slotless are the paths whose POST llama-server answers without starting a task on a slot.
var slotless = []string{
	"/tokenize", "/detokenize", "/apply-template",
	"/v1/messages/count_tokens", "/v1/responses/input_tokens", "/responses/input_tokens",
	"/v1/chat/completions/input_tokens", "/chat/completions/input_tokens",
	"/props", "/api/show", "/lora-adapters", "/slots",
	"/models", "/models/load", "/models/unload",
	"/v1/chat/completions/control", "/v1/streams/lookup", "/tools", "/cors-proxy",
}

// takesSlot fails closed. A wildcard under routes reaches every alias that a build has, such as /api/chat,
// and a task that the adapter has not seen could reuse another tenant's KV, or overwrite an unsaved slot.
func takesSlot(path string) bool {
	return !slices.Contains(slotless, path) && !strings.HasPrefix(path, "/slots/")
}
