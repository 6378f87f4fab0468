package wire

import "github.com/tidwall/sjson"

// replyFields ask for more of a reply than one token, or for work that outlives the request.
var replyFields = []string{
	"n", "best_of", "min_tokens", "max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict",
	"logprobs", "top_logprobs", "prompt_logprobs", "stream", "stream_options", "return_progress", "background",
}

// PromptOnly returns a request that has the same prompt, and asks for as little of a reply as engines allow.
func (f *Format) PromptOnly(body []byte) []byte {
	for _, field := range replyFields {
		body = edited(sjson.DeleteBytes(body, field)).or(body)
	}
	set := func(field string, value any) { body = edited(sjson.SetBytes(body, field, value)).or(body) }
	if f == Responses {
		set("max_output_tokens", 1)
		set("store", false)
	} else {
		set("max_tokens", 1)
	}
	return body
}
