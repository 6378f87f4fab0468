package translate

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"
)

// Reply translates one chat completion, whole or as a stream. Each of the engine's
// events gives its own at once; only the ending waits for the token counts.
type Reply struct {
	to writer
	answer
	events
	calls map[int64]*block // by the engine's index
	call  *block           // the latest
	// The pieces of the text and of the reasoning are decoded through these.
	joiners [callBlock]joiner
	begun   bool
	over    bool // the ending has been written
	failed  bool
}

// answer is what the model has said so far.
type answer struct {
	blocks       []*block
	finishReason string // as chat names it
	stopSequence string // if the engine says which it met
	timings      string // llama.cpp's, as a member with a comma before it
	// Token counts. Unless the engine gives it, cached is -1.
	prompt, cached, completion, reasoning int64
}

type blockKind uint8

const (
	textBlock blockKind = iota
	reasoningBlock
	callBlock
)

// block is a run of text or reasoning, or one tool call: a content block of Messages, and an item of Responses.
type block struct {
	kind         blockKind
	index        int
	content      strings.Builder // or a call's arguments
	callID, name string
	arguments    joiner
	opened       bool
	closed       bool
	cut          bool // the reply ended within it

	// For Responses.
	id    string
	tool  alias
	input inputReader
}

// writer writes one API's replies.
type writer interface {
	start(*events)
	open(*events, *block)
	delta(e *events, b *block, piece string)
	close(*events, *block)
	end(*events, *answer)
	fail(e *events, a *answer, code, message string)
	whole(*buffer, *answer)
}

// events are server-sent events on their way out.
type events struct {
	buffer
	sequence int
}

// begin starts an event, whose data is left open for more members.
func (e *events) begin(name string) { e.put("event: ", name, "\ndata: {\"type\":\"", name, `"`) }

func (e *events) finish(members ...string) {
	e.put(members...)
	e.put("}\n\n")
}

func newReply(to writer) *Reply {
	return &Reply{to: to, answer: answer{cached: -1}, calls: map[int64]*block{}}
}

// Lines takes whole lines of a chat stream, and returns the events that they give. Those are valid until the next call.
func (r *Reply) Lines(lines []byte) []byte {
	r.buffer = r.buffer[:0]
	for line := range bytes.Lines(lines) {
		field, data, _ := strings.Cut(strings.TrimSpace(string(line)), ":")
		data = strings.TrimSpace(data)
		switch {
		case r.over:
		case field == "" && data != "": // a comment, which keeps the connection alive
			r.put(": keep-alive\n\n")
		case field == "error":
			r.fail(EngineError([]byte(data)))
		case field != "data", data == "":
		case data == "[DONE]":
			r.end()
		case !gjson.Valid(data):
			r.fail("", "The engine's stream broke off, or had an event that is no JSON.")
		default:
			r.chunk(gjson.Parse(data), "delta")
		}
	}
	return r.buffer
}

// End returns the last events, once the engine's stream is over; broken says that it did not end in good order.
// A stream that was cut short ends in an error event.
func (r *Reply) End(broken bool) []byte {
	r.buffer = r.buffer[:0]
	switch {
	case r.over:
	case broken || r.finishReason == "":
		r.fail("", "The engine's stream broke off before the reply was complete. Send the request again.")
	default:
		r.end()
	}
	return r.buffer
}

// Failed reports whether the stream has ended in an error event.
func (r *Reply) Failed() bool { return r.failed }

// Whole translates an unstreamed chat completion. With asEvents, it gives a whole stream.
func (r *Reply) Whole(body []byte, asEvents bool) ([]byte, error) {
	completion := gjson.ParseBytes(body)
	if gjson.ValidBytes(body) && completion.Get("choices.0.message").IsObject() {
		r.chunk(completion, "message")
	}
	if !r.begun || r.over {
		_, message := EngineError(body)
		return nil, errors.New(message)
	}
	r.end()
	if !asEvents {
		r.buffer = r.buffer[:0]
		r.to.whole(&r.buffer, &r.answer)
	}
	return r.buffer, nil
}

// EngineError reads an error in any of the shapes that chat servers give it. The code may be empty.
func EngineError(body []byte) (code, message string) {
	return gjson.GetBytes(body, "error.code").Str, cmp.Or(EngineMessage(body), fmt.Sprintf("The engine answered %.200q.", body))
}

// EngineMessage finds the message of an error, wherever an engine puts it. It is "" if there is none.
func EngineMessage(body []byte) (message string) {
	for _, path := range []string{"error.message", "error", "message", "detail", "detail.0.msg"} {
		message = cmp.Or(message, gjson.GetBytes(body, path).Str)
	}
	return message
}

// chunk takes an event or a whole completion, whose choice has the model's words under key.
func (r *Reply) chunk(chunk gjson.Result, key string) {
	choice := chunk.Get("choices.0")
	reason := choice.Get("finish_reason").Str
	if chunk.Get("error").Type != gjson.Null || chunk.Get("object").Str == "error" {
		r.fail(EngineError([]byte(chunk.Raw)))
		return
	}
	r.begin()
	words := choice.Get(key)
	thought := words.Get("reasoning_content")
	if thought.Str == "" {
		thought = words.Get("reasoning")
	}
	r.addPiece(reasoningBlock, thought)
	r.addContent(textBlock, words.Get("content"))
	r.addPiece(textBlock, words.Get("refusal"))
	for i, call := range words.Get("tool_calls").Array() {
		r.addCall(call, key == "message" || i > 0 && !call.Get("index").Exists())
	}
	r.readUsage(chunk.Get("usage"))
	if timings := chunk.Get("timings"); timings.IsObject() {
		r.timings = `,"timings":` + oneLine(strings.ToValidUTF8(timings.Raw, "\uFFFD"))
	}
	switch reason {
	case "":
	case "error", "abort":
		r.fail("", "The engine gave the reply up, with the finish_reason "+reason+". Send the request again.")
	default:
		r.finishReason = reason
		r.stopSequence = cmp.Or(choice.Get("stop_reason").Str, choice.Get("matched_stop").Str)
		r.closeAll()
	}
}

func (r *Reply) readUsage(usage gjson.Result) {
	if !usage.IsObject() {
		return
	}
	for path, count := range map[string]*int64{
		"prompt_tokens": &r.prompt, "prompt_tokens_details.cached_tokens": &r.cached,
		"completion_tokens": &r.completion, "completion_tokens_details.reasoning_tokens": &r.reasoning,
	} {
		if n := usage.Get(path); n.Type == gjson.Number && n.Num >= 0 && n.Num < 1<<31 {
			*count = n.Int()
		}
	}
	r.cached = min(r.cached, r.prompt)
}

func (r *Reply) begin() {
	if !r.begun {
		r.begun = true
		r.to.start(&r.events)
	}
}

func (r *Reply) last() *block {
	if len(r.blocks) == 0 {
		return nil
	}
	return r.blocks[len(r.blocks)-1]
}

func (r *Reply) addPiece(kind blockKind, piece gjson.Result) {
	if piece.Type == gjson.String {
		r.add(kind, r.joiners[kind].next(piece))
	}
}

func (r *Reply) add(kind blockKind, piece string) {
	if piece == "" {
		return
	}
	b := r.last()
	if b == nil || b.kind != kind || b.closed {
		b = &block{kind: kind}
		r.open(b)
	}
	r.write(b, piece)
}

// addContent takes a string, or the list of parts that some servers give in its place.
func (r *Reply) addContent(kind blockKind, content gjson.Result) {
	if !content.IsArray() {
		r.addPiece(kind, content)
		return
	}
	for _, p := range content.Array() {
		r.addContent(reasoningBlock, p.Get("thinking"))
		r.addPiece(kind, p.Get("text"))
	}
}

// addCall takes a call or a piece of one. Servers tell calls apart by their index, by their id, or only by their place.
func (r *Reply) addCall(piece gjson.Result, isNew bool) {
	index, id, name := piece.Get("index"), piece.Get("id").Str, piece.Get("function.name").Str
	b := r.call
	if index.Exists() {
		b = r.calls[index.Int()]
	}
	if isNew || b == nil || b.opened && beginsAnother(piece, b) {
		b = &block{kind: callBlock}
	}
	r.call, r.calls[index.Int()] = b, b
	arguments := b.arguments.next(piece.Get("function.arguments"))
	if !b.opened { // it cannot be announced without its name
		b.callID, b.name = cmp.Or(b.callID, id), name
		if name == "" {
			b.content.WriteString(arguments)
			return
		}
		early := b.content.String()
		b.content.Reset()
		b.callID = cmp.Or(b.callID, newID("call_"))
		r.open(b)
		r.write(b, early)
	}
	if !b.closed || strings.TrimSpace(arguments) != "" {
		r.write(b, arguments)
	}
}

// beginsAnother reports whether a piece that came in b's place is the start of another call.
// Some servers repeat the name with each piece, and some give every call one index and no id.
func beginsAnother(piece gjson.Result, b *block) bool {
	switch id, name := piece.Get("id").Str, piece.Get("function.name").Str; {
	case name == "":
		return false
	case id != "":
		return id != b.callID
	case name != b.name, !piece.Get("index").Exists():
		return true
	}
	return strings.HasPrefix(piece.Get("function.arguments").String(), "{") && isObject(b.content.String())
}

// open closes the block before, unless that is a call whose arguments may go on: servers may interleave parallel calls.
func (r *Reply) open(b *block) {
	if last := r.last(); last != nil && (last.kind != callBlock || isObject(last.content.String())) {
		r.close(last)
	}
	b.index, b.opened, r.blocks = len(r.blocks), true, append(r.blocks, b)
	r.to.open(&r.events, b)
}

func (r *Reply) write(b *block, piece string) {
	if piece != "" {
		b.content.WriteString(piece)
		r.to.delta(&r.events, b, piece)
	}
}

func (r *Reply) close(b *block) {
	if b.closed {
		return
	}
	r.write(b, b.arguments.rest())
	b.cut = r.finishReason == "length" || r.finishReason == "content_filter"
	if b.kind == callBlock && b.content.Len() == 0 && !b.cut {
		r.write(b, "{}")
	}
	b.closed = true
	r.to.close(&r.events, b)
}

func (r *Reply) closeAll() {
	for kind := range r.joiners {
		r.add(blockKind(kind), r.joiners[kind].rest())
	}
	for _, b := range r.blocks {
		r.close(b)
	}
}

func (r *Reply) end() {
	if !r.begun {
		r.fail("", "The engine's stream ended with no reply in it.")
		return
	}
	r.closeAll()
	r.to.end(&r.events, &r.answer)
	r.over = true
}

func (r *Reply) fail(code, message string) {
	r.begin()
	r.to.fail(&r.events, &r.answer, code, message)
	r.over, r.failed = true, true
}

func newID(prefix string) string { return prefix + rand.Text() }

// quote writes what an engine said as a JSON string. Clients refuse a whole event for one byte that is no UTF-8.
func quote(s string) string { return escape(strings.ToValidUTF8(s, "\uFFFD")).quoted() }
