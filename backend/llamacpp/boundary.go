package llamacpp

import (
	"context"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/cache"
)

// Recurrent layers and sliding windows cannot be cut back to a prefix. For such
// models the prefill stops at the places where later prompts are likely to
// branch off, and the whole state is saved there.

const minSnapshotTokens = 64

// snapshotBoundaries prefills the slot up to each boundary beyond the have tokens that it holds, and returns the new count.
func (r *run) snapshotBoundaries(ctx context.Context, t *turn, at, have int) (int, error) {
	if !r.snapshots() || !t.store {
		return have, nil
	}
	for _, boundary := range r.boundaries(ctx, t, have) {
		if boundary < minSnapshotTokens || boundary <= have {
			continue
		}
		var err error
		if have, err = r.prefillFor(ctx, t, at, boundary, have > 0); err == nil {
			_, err = r.saveSlot(ctx, at, t)
		}
		if err != nil {
			return have, r.missUnlessGone(ctx, "take a boundary snapshot", err)
		}
	}
	return have, nil
}

// prefillFor computes t's first n tokens ahead of the request, and returns how many the slot holds.
func (r *run) prefillFor(ctx context.Context, t *turn, at, n int, reuse bool) (int, error) {
	if len(t.tokens) >= r.props.context {
		return 0, errTooLong
	}
	r.slots[at].held, r.slots[at].used = nil, r.attached
	if err := r.prefillAhead(ctx, t, at, n, reuse); err != nil {
		return 0, err
	}
	r.slots[at].held = &holding{scope: t.scope, tokens: t.tokens[:n]}
	return n, r.ownTask(ctx, at)
}

// prefillAhead computes t's first n tokens, and notes how many of them the engine lacked.
func (r *run) prefillAhead(ctx context.Context, t *turn, at, n int, reuse bool) error {
	began := time.Now()
	reply, err := r.server.prefill(ctx, at, t.tokens[:n], reuse)
	if err != nil {
		return err
	}
	computed := n - int(reply.Get("timings.cache_n").Int())
	r.prefillPace.observe(computed, time.Since(began))
	t.req.Prefilled = min(n, t.req.Prefilled+computed)
	t.prefilled = t.req.Prefilled
	return nil
}

// boundaries are the end of the system prompt and tools, and the end of the last message.
// The template decides where those fall, so each is found by rendering a variant of the request.
func (r *run) boundaries(ctx context.Context, t *turn, have int) []int {
	last := len(t.tokens) - 1
	if t.path == pathCompletions {
		return []int{last}
	}
	chat := asChat(t.path, t.body)
	sharedWith := func(variant []byte, err error) int {
		if err != nil {
			return 0
		}
		tokens, _ := r.server.tokenizeChat(ctx, variant) // a template that refuses it gives no boundary
		return min(last, cache.SharedTokens(tokens, t.tokens))
	}
	var opening []string
	for _, message := range gjson.GetBytes(chat, "messages").Array() {
		if role := message.Get("role").Str; role != "system" && role != "developer" {
			break
		}
		opening = append(opening, message.Raw)
	}
	opening = append(opening, `{"role":"user","content":"\u2063"}`)
	system := 0
	if have == 0 {
		system = sharedWith(sjson.SetRawBytes(chat, "messages", []byte("["+strings.Join(opening, ",")+"]")))
	}
	return []int{system, sharedWith(sjson.SetBytes(chat, "add_generation_prompt", false))}
}
