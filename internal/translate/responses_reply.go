package translate

import (
	"cmp"
	"strconv"
	"time"
)

// ResponseIDPrefix begins the id of every translated response. No engine knows such an id.
const ResponseIDPrefix = "resp_rk"

type responsesWriter struct {
	id      string
	head    string // a response's first members, which repeat the request's settings
	aliases map[string]alias
}

// repeated are the settings that a response repeats, each with its default.
var repeated = [][2]string{
	{"model", `""`}, {"instructions", "null"}, {"tools", "[]"}, {"tool_choice", `"auto"`}, {"parallel_tool_calls", "true"},
	{"temperature", "null"}, {"top_p", "null"}, {"max_output_tokens", "null"}, {"reasoning", "null"},
	{"text", `{"format":{"type":"text"}}`}, {"metadata", "{}"},
}

func newResponsesWriter(c *conversion, s Stored) *responsesWriter {
	previous := "null"
	if s.PreviousID != "" {
		previous = quote(s.PreviousID)
	}
	var head buffer
	id := newID(ResponseIDPrefix)
	head.put(`{"id":"`, id, `","object":"response","created_at":`, number(time.Now().Unix()),
		`,"previous_response_id":`, previous, `,"store":`, strconv.FormatBool(s.Kept))
	for _, setting := range repeated {
		json := setting[1]
		if own := c.request.Get(setting[0]); !own.IsNull() {
			json = own.Raw()
		}
		head.put(`,"`, setting[0], `":`, json)
	}
	return &responsesWriter{id: id, head: oneLine(string(head)), aliases: c.aliases}
}

func (e *events) beginNumbered(name string) {
	e.begin(name)
	e.put(`,"sequence_number":`, strconv.Itoa(e.sequence))
	e.sequence++
}

// within writes an event about a part of an item.
func (e *events) within(b *block, name string, members ...string) {
	e.beginNumbered(name)
	e.put(`,"item_id":"`, b.id, `","output_index":`, strconv.Itoa(b.index))
	if b.kind != callBlock {
		e.put(`,"content_index":0`)
	}
	e.finish(members...)
}

func (e *events) item(b *block, name string) {
	e.beginNumbered(name)
	e.put(`,"output_index":`, strconv.Itoa(b.index), `,"item":`)
	putItem(&e.buffer, b)
	e.finish()
}

func (w *responsesWriter) start(e *events) {
	for _, name := range []string{"response.created", "response.in_progress"} {
		e.beginNumbered(name)
		e.finish(`,"response":`, w.head, `,"status":"in_progress","error":null,"incomplete_details":null,"output":[],"usage":null}`)
	}
}

func (w *responsesWriter) open(e *events, b *block) {
	b.id = itemID(w.id, b)
	b.tool = w.aliases[string(escape(b.name))]
	e.item(b, "response.output_item.added")
	if b.kind != callBlock {
		e.within(b, "response.content_part.added", `,"part":`, contentPart(b))
	}
}

func (w *responsesWriter) delta(e *events, b *block, piece string) {
	switch {
	case b.kind == textBlock:
		e.within(b, "response.output_text.delta", `,"delta":`, quote(piece), `,"logprobs":[]`)
	case b.kind == reasoningBlock:
		e.within(b, "response.reasoning_text.delta", `,"delta":`, quote(piece))
	case b.tool.kind == functionTool:
		e.within(b, "response.function_call_arguments.delta", `,"delta":`, quote(piece))
	case b.tool.kind == customTool:
		if more := b.input.next(b.content.String()); more != "" {
			e.within(b, "response.custom_tool_call_input.delta", `,"delta":`, quote(more))
		}
	}
}

func (w *responsesWriter) close(e *events, b *block) {
	switch content := b.content.String(); {
	case b.kind == textBlock:
		e.within(b, "response.output_text.done", `,"text":`, quote(content), `,"logprobs":[]`)
	case b.kind == reasoningBlock:
		e.within(b, "response.reasoning_text.done", `,"text":`, quote(content))
	case b.tool.kind == functionTool:
		e.within(b, "response.function_call_arguments.done", `,"name":`, toolName(b), `,"arguments":`, quote(content))
	case b.tool.kind == customTool:
		e.within(b, "response.custom_tool_call_input.done", `,"input":`, quote(customInput(content)))
	}
	if b.kind != callBlock {
		e.within(b, "response.content_part.done", `,"part":`, contentPart(b))
	}
	e.item(b, "response.output_item.done")
}

func contentPart(b *block) string {
	if b.kind == reasoningBlock {
		return `{"type":"reasoning_text","text":` + quote(b.content.String()) + "}"
	}
	return `{"type":"output_text","text":` + quote(b.content.String()) + `,"annotations":[],"logprobs":[]}`
}

func toolName(b *block) string {
	if b.tool.name != "" {
		return b.tool.name.quoted()
	}
	return quote(b.name)
}

func putItem(out *buffer, b *block) {
	status, content := "in_progress", b.content.String()
	switch {
	case b.cut:
		status = "incomplete"
	case b.closed:
		status = "completed"
	}
	out.put(`{"id":"`, b.id, `","status":"`, status, `","type":`)
	if b.kind != callBlock {
		out.put([...]string{textBlock: `"message","role":"assistant"`, reasoningBlock: `"reasoning","summary":[]`}[b.kind], `,"content":[`)
		if content != "" {
			out.put(contentPart(b))
		}
		out.put("]}")
		return
	}
	switch b.tool.kind {
	case functionTool:
		out.put(`"function_call","name":`, toolName(b), `,"arguments":`, quote(content))
	case customTool:
		out.put(`"custom_tool_call","name":`, toolName(b), `,"input":`, quote(customInput(content)))
	case searchTool:
		out.put(`"tool_search_call","execution":"client","arguments":`, objectOrString(content))
	}
	if b.tool.namespace != "" {
		out.put(`,"namespace":`, b.tool.namespace.quoted())
	}
	out.put(`,"call_id":`, quote(b.callID), "}")
}

// incompleteReasons name the finish reasons that leave a response incomplete.
var incompleteReasons = map[string]string{"length": "max_output_tokens", "content_filter": "content_filter"}

func (w *responsesWriter) end(e *events, a *answer) {
	name := "response.completed"
	if incompleteReasons[a.finishReason] != "" {
		name = "response.incomplete"
	}
	e.beginNumbered(name)
	e.put(`,"response":`)
	w.whole(&e.buffer, a)
	e.finish(a.timings)
}

// fail writes two events: the SDKs raise on the first, and Codex reads the second.
func (w *responsesWriter) fail(e *events, a *answer, code, message string) {
	details := `"code":` + quote(cmp.Or(code, "server_error")) + `,"message":` + quote(message)
	e.beginNumbered("error")
	e.finish(",", details, `,"param":null,"error":{"type":"server_error",`, details, `,"param":null}`)
	for _, b := range a.blocks {
		b.cut = b.cut || !b.closed
	}
	e.beginNumbered("response.failed")
	e.put(`,"response":`)
	w.putResponse(&e.buffer, a, `"failed","error":{`+details+`},"incomplete_details":null`)
	e.finish()
}

func (w *responsesWriter) whole(out *buffer, a *answer) {
	status := `"completed","error":null,"incomplete_details":null,"completed_at":` + number(time.Now().Unix())
	if reason := incompleteReasons[a.finishReason]; reason != "" {
		status = `"incomplete","error":null,"incomplete_details":{"reason":"` + reason + `"}`
	}
	w.putResponse(out, a, status)
}

func (w *responsesWriter) putResponse(out *buffer, a *answer, status string) {
	out.put(w.head, `,"status":`, status, a.timings, `,"output":[`)
	for _, b := range a.blocks {
		out.comma()
		putItem(out, b)
	}
	if a.prompt == 0 {
		out.put(`],"usage":null}`)
		return
	}
	out.put(`],"usage":{"input_tokens":`, number(a.prompt), `,"input_tokens_details":{"cached_tokens":`, number(max(a.cached, 0)),
		`,"cache_write_tokens":0},"output_tokens":`, number(a.completion), `,"output_tokens_details":{"reasoning_tokens":`, number(a.reasoning),
		`},"total_tokens":`, number(a.prompt+a.completion), "}}")
}
