package wire

import "github.com/tidwall/gjson"

// templateOptions shape a chat prompt on one engine or another.
var templateOptions = []string{
	"chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message",
	"reasoning_effort", "documents", "lora", "adapters",
}

// Chat is OpenAI's chat completions API.
var Chat = &Format{
	Path:          "/v1/chat/completions",
	parts:         func(body value) []Part { return appendMessages(toolsPart(body), body.Get("messages")) },
	options:       templateOptions,
	usageOptional: true,
	event:         choicesEvent,
	usage:         completionUsage,
	usagePaths:    []string{"usage"},
	cachedField:   "prompt_tokens_details.cached_tokens",
}

func choicesEvent(data gjson.Result, r *Reply) (event Event) {
	choices := data.Get("choices")
	if !choices.Exists() && data.Get("error").Type != gjson.Null {
		r.Failed = true
	}
	choices.ForEach(func(_, choice gjson.Result) bool {
		finished, index := false, uint64(0)
		choice.ForEach(func(key, value gjson.Result) bool {
			switch key.Str {
			case "index":
				index = value.Uint()
			case "finish_reason":
				finished = value.Str != ""
			case "text", "delta":
				if hasToken(value) {
					event = Token
				}
			}
			return true
		})
		r.noteChoice(index, finished)
		return true
	})
	return event
}

func hasToken(delta gjson.Result) (found bool) {
	if !delta.IsObject() {
		return delta.Str != ""
	}
	delta.ForEach(func(key, value gjson.Result) bool {
		switch key.Str {
		case "content", "reasoning", "reasoning_content", "tool_calls", "function_call", "refusal":
			found = filled(value)
		}
		return !found
	})
	return found
}

func completionUsage(usage gjson.Result, r *Reply) {
	setCount(&r.PromptTokens, usage.Get("prompt_tokens"))
	setCount(&r.CachedTokens, usage.Get("prompt_tokens_details.cached_tokens"))
	setCount(&r.CompletionTokens, usage.Get("completion_tokens"))
}
