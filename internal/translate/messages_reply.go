package translate

import (
	"slices"
	"strconv"
)

type messagesWriter struct {
	head  string // a message's first members
	stops []text
}

func newMessagesWriter(c *conversion) *messagesWriter {
	w := &messagesWriter{head: `{"id":"` + newID("msg_") + `","type":"message","role":"assistant","model":` + textOf(c.request.Get("model")).quoted()}
	for stop := range c.request.Get("stop_sequences").Children() {
		w.stops = append(w.stops, escape(stop.Text()).clone())
	}
	return w
}

// start has no counts to give: chat tells them last, and so does message_delta.
func (w *messagesWriter) start(e *events) {
	e.begin("message_start")
	e.finish(`,"message":`, w.head, `,"content":[],"stop_reason":null,"stop_sequence":null,"usage":{"input_tokens":0,"output_tokens":0}}`)
}

func (w *messagesWriter) open(e *events, b *block) {
	e.begin("content_block_start")
	e.put(`,"index":`, strconv.Itoa(b.index), `,"content_block":`)
	putContentBlock(&e.buffer, b)
	e.finish()
}

func putContentBlock(out *buffer, b *block) {
	switch content := b.content.String(); b.kind {
	case textBlock:
		out.put(`{"type":"text","text":`, quote(content), "}")
	case reasoningBlock:
		out.put(`{"type":"thinking","thinking":`, quote(content), `,"signature":"`, signatureOf(b), `"}`)
	case callBlock:
		out.put(`{"type":"tool_use","id":`, quote(b.callID), `,"name":`, quote(b.name), `,"input":`, objectOrString(content), "}")
	}
}

var messagesDeltas = [...]string{
	textBlock: `"text_delta","text":`, reasoningBlock: `"thinking_delta","thinking":`, callBlock: `"input_json_delta","partial_json":`,
}

func (w *messagesWriter) delta(e *events, b *block, piece string) {
	e.begin("content_block_delta")
	e.finish(`,"index":`, strconv.Itoa(b.index), `,"delta":{"type":`, messagesDeltas[b.kind], quote(piece), "}")
}

// signatureOf is empty until a thinking block is whole. It proves nothing, but some SDKs do not send a block back that has none.
func signatureOf(b *block) string {
	if !b.closed {
		return ""
	}
	return "cmVraW5kbGU="
}

func (w *messagesWriter) close(e *events, b *block) {
	if b.kind == reasoningBlock {
		e.begin("content_block_delta")
		e.finish(`,"index":`, strconv.Itoa(b.index), `,"delta":{"type":"signature_delta","signature":"`, signatureOf(b), `"}`)
	}
	e.begin("content_block_stop")
	e.finish(`,"index":`, strconv.Itoa(b.index))
}

func (w *messagesWriter) end(e *events, a *answer) {
	e.begin("message_delta")
	e.finish(`,"delta":{`, w.stop(a), `},"usage":`, messagesUsage(a))
	e.begin("message_stop")
	e.finish()
}

func (w *messagesWriter) fail(e *events, _ *answer, _, message string) {
	e.begin("error")
	e.finish(`,"error":{"type":"api_error","message":`, quote(message), "}")
}

func (w *messagesWriter) whole(out *buffer, a *answer) {
	out.put(w.head, `,"content":[`)
	for _, b := range a.blocks {
		out.comma()
		putContentBlock(out, b)
	}
	out.put("],", w.stop(a), `,"usage":`, messagesUsage(a), "}")
}

func (w *messagesWriter) stop(a *answer) string {
	reason, sequence := "end_turn", "null"
	switch {
	case a.finishReason == "length":
		reason = "max_tokens"
	case a.finishReason == "content_filter":
		reason = "refusal"
	case slices.ContainsFunc(a.blocks, func(b *block) bool { return b.kind == callBlock }): // some servers say "stop" all the same
		reason = "tool_use"
	case a.stopSequence != "" && slices.Contains(w.stops, escape(a.stopSequence)):
		reason, sequence = "stop_sequence", quote(a.stopSequence)
	}
	return `"stop_reason":"` + reason + `","stop_sequence":` + sequence
}

// messagesUsage counts as Messages does: input_tokens is only the part that was not cached.
func messagesUsage(a *answer) string {
	usage := `{"input_tokens":` + number(a.prompt-max(a.cached, 0))
	if a.cached >= 0 {
		usage += `,"cache_creation_input_tokens":0,"cache_read_input_tokens":` + number(a.cached)
	}
	return usage + `,"output_tokens":` + number(a.completion) + "}"
}
