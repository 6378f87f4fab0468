package wire

import (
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
	errorEvent: func(e Error) (string, any) {
		// The SDKs raise on the inner error; the API's own fields stand beside it.
		event := openAIError(e).(map[string]any)
		event["type"], event["code"], event["message"], event["param"], event["sequence_number"] = "error", e.Code, e.Message, nil, 0
		return "error", event
	},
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
