package llamacpp

import (
	"context"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/cache"
)

// The chat template decides where a prompt's parts begin and end, so each such place is found
// by rendering a variant of the request. A template that refuses the variant gives no place.

const (
	otherUser      = `{"role":"user","content":"\u2063"}`
	otherAssistant = `{"role":"assistant","content":"\u2063"}`
	maxTails       = 64
)

// systemEnd is the end of the system prompt and tools.
func (r *run) systemEnd(ctx context.Context, req *request) int {
	return r.startOfUserAt(ctx, req, func(roles []string) int {
		return leading(roles, func(role string) bool { return role == "system" || role == "developer" })
	})
}

func (r *run) lastUserStart(ctx context.Context, req *request) int {
	return r.startOfUserAt(ctx, req, func(roles []string) (last int) {
		for i, role := range roles {
			if role == "user" {
				last = i
			}
		}
		return last
	})
}

// startOfUserAt counts the tokens that req shares with a chat that has another user's message in the chosen place.
func (r *run) startOfUserAt(ctx context.Context, req *request, choose func(roles []string) int) int {
	if req.path == pathCompletions {
		return 0
	}
	chat := req.body
	var messages, roles []string
	for _, message := range gjson.GetBytes(chat, "messages").Array() {
		messages, roles = append(messages, message.Raw), append(roles, message.Get("role").Str)
	}
	return cache.SharedTokens(r.variantTokens(ctx, chat, append(messages[:choose(roles)], otherUser)...), req.tokens)
}

// templateTail counts the tokens at the end of req's prompt that its next turn will not repeat, such as the opening of a thought.
func (r *run) templateTail(ctx context.Context, req *request) int {
	if req.path == pathCompletions || req.partial {
		return 0
	}
	options := []byte(gjson.GetBytes(req.body, "{chat_template_kwargs,reasoning_effort}").Raw)
	if tail, known := r.tails[string(options)]; known {
		return tail
	}
	first := r.variantTokens(ctx, options, otherUser)
	second := r.variantTokens(ctx, options, otherUser, otherAssistant, otherUser)
	if first == nil || second == nil {
		return 0
	}
	if r.tails == nil || len(r.tails) >= maxTails {
		r.tails = map[string]int{}
	}
	r.tails[string(options)] = len(first) - cache.SharedTokens(first, second)
	return r.tails[string(options)]
}

// variantTokens renders chat with other messages, up to its first file.
func (r *run) variantTokens(ctx context.Context, chat []byte, messages ...string) []int32 {
	variant, _ := sjson.SetRawBytes(slices.Clone(chat), "messages", []byte("["+strings.Join(messages, ",")+"]")) // the path is valid
	rendered, _ := r.renderChat(ctx, variant)
	if len(rendered.texts) == 0 {
		return nil
	}
	return rendered.texts[0]
}
