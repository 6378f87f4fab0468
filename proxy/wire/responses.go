package wire

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/tidwall/gjson"
)

// Responses is OpenAI's Responses API.
var Responses = &Format{
	Path:     "/v1/responses",
	Optional: true,
	parts: func(body value) []Part {
		return appendMessages(appendSystem(toolsPart(body), body.Get("instructions")), body.Get("input"))
	},
	options: append([]string{"previous_response_id", "conversation", "reasoning"}, templateOptions...),
	event:   responsesEvent,
	usage: func(usage gjson.Result, r *Reply) {
		setCount(&r.PromptTokens, usage.Get("input_tokens"))
		setCount(&r.CachedTokens, usage.Get("input_tokens_details.cached_tokens"))
		setCount(&r.CompletionTokens, usage.Get("output_tokens"))
	},
	usagePaths:  []string{"usage", "response.usage"},
	cachedField: "input_tokens_details.cached_tokens",
	errorEvents: responsesFailure,
}

// responsesFailure is two events. The SDKs raise on the first, and Codex reads only the second.
func responsesFailure(status int, object errorObject) []byte {
	// Codex wants the code as text, and asks again five times unless it is one of these two.
	code, _ := object["code"].(string)
	switch {
	case object["type"] == "exceed_context_size_error":
		code = "context_length_exceeded"
	case status == http.StatusBadRequest && (code == "" || code == "engine_error"):
		code = "invalid_prompt"
	}
	details := errorObject{"code": cmp.Or(code, "server_error"), "type": object["type"], "message": object["message"]}
	events := appendEvent(nil, "error", map[string]any{
		"type": "error", "sequence_number": 0, "error": object, "code": details["code"], "message": object["message"], "param": object["param"],
	})
	return appendEvent(events, "response.failed", map[string]any{"type": "response.failed", "sequence_number": 1, "response": map[string]any{
		"id": "resp_failed", "object": "response", "status": "failed", "output": []any{}, "error": details,
	}})
}

func responsesEvent(data gjson.Result, r *Reply) Event {
	switch kind := data.Get("type").Str; {
	case strings.HasSuffix(kind, ".delta") && filled(data.Get("delta")),
		kind == "response.output_item.added" && data.Get("item.type").Str == "function_call":
		return Token
	case kind == "response.completed", kind == "response.incomplete":
		r.Finished = true
		return Last
	case kind == "response.failed", kind == "error", kind == "" && data.Get("error").Exists():
		r.Failed = true
		return Last
	}
	return Other
}
