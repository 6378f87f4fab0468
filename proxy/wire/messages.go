package wire

import (
	"net/http"

	"github.com/tidwall/gjson"
)

// Messages is Anthropic's Messages API.
var Messages = &Format{
	Path:     "/v1/messages",
	Optional: true,
	parts: func(body value) []Part {
		return appendMessages(appendSystem(toolsPart(body), body.Get("system")), body.Get("messages"))
	},
	options:       templateOptions,
	event:         messagesEvent,
	usage:         messagesUsage,
	usagePaths:    []string{"usage", "message.usage"},
	cachedField:   "cache_read_input_tokens",
	uncachedField: "input_tokens",
	errorObject:   anthropicError,
	typedErrors:   true,
}

func messagesEvent(data gjson.Result, r *Reply) Event {
	switch kind := data.Get("type").Str; {
	case kind == "content_block_delta":
		for _, field := range []string{"delta.text", "delta.thinking", "delta.partial_json"} {
			if filled(data.Get(field)) {
				return Token
			}
		}
	case kind == "content_block_start" && data.Get("content_block.type").Str == "tool_use":
		return Token
	case kind == "message_stop":
		r.Finished = true
		return Last
	case kind == "error", data.Get("error").IsObject():
		r.Failed = true
		return Last
	}
	return Other
}

// messagesUsage adds up the prompt: here input_tokens is only the part that was not cached.
func messagesUsage(usage gjson.Result, r *Reply) {
	uncached, cached, written := -1, -1, 0
	setCount(&uncached, usage.Get("input_tokens"))
	setCount(&cached, usage.Get("cache_read_input_tokens"))
	setCount(&written, usage.Get("cache_creation_input_tokens"))
	if uncached >= 0 {
		r.PromptTokens = max(r.PromptTokens, uncached+max(cached, 0)+written)
	}
	r.CachedTokens = max(r.CachedTokens, cached)
	setCount(&r.CompletionTokens, usage.Get("output_tokens"))
}

func anthropicError(e Error) errorObject {
	kind := e.kind()
	switch {
	case e.Status == http.StatusNotFound:
		kind = "not_found_error"
	case e.Status == http.StatusRequestEntityTooLarge:
		kind = "request_too_large"
	case e.Status >= http.StatusInternalServerError:
		kind = "api_error"
	}
	return errorObject{"type": kind, "message": e.Message}
}
