package llamacpp

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/tidwall/gjson"
)

const (
	pathCompletions = "/v1/completions"
	pathResponses   = "/v1/responses"
	pathMessages    = "/v1/messages"
)

// tokenize sets t.tokens, or leaves them nil for a prompt that is not one run
// of text: a batch, an image, or one that the engine is about to refuse.
func (r *run) tokenize(ctx context.Context, t *turn) error {
	if t.tokenized {
		return nil
	}
	tokens, err := r.promptTokens(ctx, t)
	if err != nil && !refused(err) {
		return err
	}
	if t.tokenized = true; len(tokens) > 0 && err == nil {
		t.tokens = tokens
	}
	return nil
}

func (r *run) promptTokens(ctx context.Context, t *turn) ([]int32, error) {
	if t.path != pathCompletions {
		chat := asChat(t.path, t.body)
		if hasMedia(chat) {
			return nil, nil
		}
		return r.server.tokenizeChat(ctx, chat)
	}
	prompt := gjson.GetBytes(t.body, "prompt")
	if prompt.IsArray() && prompt.Get("#").Int() == 1 && prompt.Get("0").Type != gjson.Number {
		prompt = prompt.Get("0")
	}
	if prompt.Type != gjson.String && !slices.ContainsFunc(prompt.Array(), func(part gjson.Result) bool { return part.Type == gjson.Number }) {
		return nil, nil
	}
	return r.server.tokenize(ctx, raw(prompt))
}

func hasMedia(chat []byte) bool {
	for _, kind := range gjson.GetBytes(chat, "messages.#.content.#.type|@flatten").Array() {
		if kind.Str != "text" && kind.Str != "refusal" {
			return true
		}
	}
	return false
}

func raw(value gjson.Result) json.RawMessage {
	if !value.Exists() {
		return json.RawMessage(`""`)
	}
	return json.RawMessage(value.Raw)
}
