package prompt

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/cache"
)

// The chat template decides where a prompt's parts begin and end, so each such place is found
// by rendering a variant of the request. A template that refuses the variant gives no place.

const (
	otherText      = "\u2063"
	otherUser      = `{"role":"user","content":"\u2063"}`
	otherAssistant = `{"role":"assistant","content":"\u2063"}`
	maxTails       = 64
)

// SystemEnd is the end of a chat's system prompt and tools, among its tokens.
func (r *Reader) SystemEnd(ctx context.Context, scope string, chat []byte, tokens []int32) int {
	return r.startOfUserAt(ctx, scope, chat, tokens, func(roles []string) int {
		return leading(roles, func(role string) bool { return role == "system" || role == "developer" })
	})
}

// LastUserStart is where the text of a chat's last user's message begins.
func (r *Reader) LastUserStart(ctx context.Context, scope string, chat []byte, tokens []int32) int {
	return r.startOfUserAt(ctx, scope, chat, tokens, func(roles []string) (last int) {
		for i, role := range roles {
			if role == "user" {
				last = i
			}
		}
		return last
	})
}

// startOfUserAt counts the tokens that are shared with a chat that has another user's message in the chosen place.
func (r *Reader) startOfUserAt(ctx context.Context, scope string, chat []byte, tokens []int32, choose func(roles []string) int) int {
	var messages, roles []string
	for _, message := range gjson.GetBytes(chat, "messages").Array() {
		messages, roles = append(messages, message.Raw), append(roles, message.Get("role").Str)
	}
	return cache.SharedTokens(r.variantTokens(ctx, scope, chat, append(messages[:choose(roles)], otherUser)...), tokens)
}

// LastTextStart is where the text of a chat's last message begins, or 0 if the chat has a file.
func (r *Reader) LastTextStart(ctx context.Context, scope string, chat []byte, tokens []int32) (int, error) {
	last := fmt.Sprintf("messages.%d.content", gjson.GetBytes(chat, "messages.#").Int()-1)
	chat, _ = sjson.SetBytes(chat, last, otherText) // the engine refuses what is left of a failure
	other, err := r.renderChat(ctx, scope, chat)
	if len(other.texts) != 1 {
		return 0, err
	}
	return cache.SharedTokens(tokens, other.texts[0]), nil
}

// TemplateTail counts the tokens at the end of a chat's prompt that its next turn will not repeat, such as the opening of a thought.
func (r *Reader) TemplateTail(ctx context.Context, scope string, chat []byte) int {
	options := gjson.GetBytes(chat, "{chat_template_kwargs,reasoning_effort}").Raw
	if tail, known := recall(r, &r.tails, options); known {
		return tail
	}
	first := r.variantTokens(ctx, scope, []byte(options), otherUser)
	second := r.variantTokens(ctx, scope, []byte(options), otherUser, otherAssistant, otherUser)
	if first == nil || second == nil {
		return 0
	}
	tail := len(first) - cache.SharedTokens(first, second)
	remember(r, &r.tails, maxTails, options, tail)
	return tail
}

// variantTokens renders chat with other messages, up to its first file.
func (r *Reader) variantTokens(ctx context.Context, scope string, chat []byte, messages ...string) []int32 {
	variant, _ := sjson.SetRawBytes(slices.Clone(chat), "messages", []byte("["+strings.Join(messages, ",")+"]")) // the path is valid
	rendered, _ := r.renderChat(ctx, scope, variant)
	return rendered.Leading()
}
