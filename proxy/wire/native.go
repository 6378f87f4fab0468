package wire

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
)

// Completion is llama.cpp's own completion API. Its other name, /completions, means /v1/completions
// on some servers, so a reply in OpenAI's shape is understood as well.
var Completion = nativeFormat("/completion", Completions.parts)

// Infill is llama.cpp's API for filling in the middle of a file, which editors call with each keystroke.
// Its parts are in the order that the engine joins them in, so that keystrokes share all before the cursor's line.
var Infill = nativeFormat("/infill", func(body value) []Part {
	parts := appendMessages(nil, body.Get("input_extra"))
	for _, name := range aroundCursor {
		if text := body.Get(name); !text.IsNull() {
			parts = append(parts, Part{Kind: Message, Index: len(parts), value: text})
		}
	}
	return parts
})

// aroundCursor are the fields of an infill that hold the file being edited.
var aroundCursor = []string{"input_prefix", "prompt", "input_suffix"}

// countFields are the fields of a reply that rekindle reads.
var countFields = []string{"stop", "tokens_evaluated", "tokens_predicted", "timings"}

func nativeFormat(path string, parts func(value) []Part) *Format {
	return &Format{
		Path: path, native: true, parts: parts, options: Completions.options, event: nativeEvent,
		usage: Completions.usage, usagePaths: Completions.usagePaths, cachedField: Completions.cachedField,
		errorObject: func(e Error) errorObject {
			return errorObject{"code": e.Status, "message": e.Message, "type": e.kind()}
		},
	}
}

// hashNative takes a text, a token, a list of these, a prompt with media, or a file of input_extra.
func hashNative(c *hasher, v value) {
	switch {
	case v.IsNull():
	case v.IsString():
		c.Text(v.Text())
	case v.IsArray():
		c.Mark("[")
		for element := range v.Children() {
			c.Mark(",")
			hashNative(c, element)
		}
		c.Mark("]")
	case v.IsObject():
		// Only the engine knows where in the text each file goes, so the files count from the start.
		for file := range v.Get("multimodal_data").Children() {
			c.Mark(file.Text())
			c.Text(mediaWeight)
		}
		for _, name := range []string{"filename", "text", "prompt_string"} {
			c.Mark(name)
			hashNative(c, v.Get(name))
		}
	default:
		c.Mark("#")
		c.Text(v.Raw())
	}
}

// ContextBytes is the length of an infill's input_extra, which stays the same while its user types. It is 0 for other APIs.
func (r *Request) ContextBytes() int { return r.contextBytes }

// expectation is what a request to one of llama.cpp's own APIs says about its reply.
type expectation struct {
	results int      // the engine gives one for each prompt and each choice
	unasked []string // the countFields that the client's response_fields leave out
}

func (r *Request) readNative(fields value) {
	r.expected.results = r.Prompts * choicesOf(fields.Get("n_cmpl").Raw(), fields.Get("n").Raw())
	if wanted := fields.Get("response_fields"); wanted.IsArray() && len(wanted) > 1 {
		r.expected.unasked = slices.Clone(countFields)
		for name := range wanted.Children() {
			r.expected.unasked = slices.DeleteFunc(r.expected.unasked, func(field string) bool { return field == name.Text() })
		}
	}
	for _, p := range r.Parts {
		if !slices.Contains(aroundCursor, p.value.Key()) {
			r.contextBytes = p.End.Bytes
		}
	}
}

// AskCounts returns body, which is this request's, with the counts added to its response_fields.
// Editors list only the few fields that they use. A Reader that expects the request takes the others out again.
func (r *Request) AskCounts(body []byte) []byte {
	for _, field := range r.expected.unasked {
		body = edited(sjson.SetBytes(body, "response_fields.-1", field)).or(body)
	}
	return body
}

// Expect says which request the reply is to.
func (r *Reader) Expect(request *Request) {
	r.expected, r.awaited = request.expected, request.expected.results
}

// nativeEvent knows the last event only by counting results, since the stream has no [DONE].
func nativeEvent(data gjson.Result, r *Reply) (event Event) {
	stop := data.Get("stop")
	if !stop.IsBool() {
		return choicesEvent(data, r)
	}
	r.noteChoice(data.Get("index").Uint(), stop.Bool())
	if stop.Bool() {
		if r.awaited--; r.awaited == 0 {
			return Last
		}
	}
	if filled(data.Get("content")) && !data.Get("prompt_progress").Exists() {
		return Token
	}
	return Other
}

// readResults is readCounts for llama.cpp's own APIs, whose whole reply to several prompts is a list.
func (r *Reader) readResults(data []byte) []byte {
	results := gjson.Parse(view(data))
	if !results.IsArray() {
		return r.readResult(data)
	}
	var shown []string
	changed := false
	for _, result := range results.Array() {
		text := string(r.readResult([]byte(result.Raw)))
		shown, changed = append(shown, text), changed || text != result.Raw
	}
	if !changed {
		return data
	}
	return []byte("[" + strings.Join(shown, ",") + "]")
}

// readResult adds a finished result's counts to those of the earlier ones. It never reads tokens_cached,
// which is the slot's length after the reply and says nothing of what was reused.
func (r *Reader) readResult(data []byte) []byte {
	one := r.format.NewReader(false, r.prefilled)
	one.prefillTook = r.prefillTook
	data = one.readUsage(data)
	fields := gjson.GetManyBytes(data, "stop", "tokens_evaluated", "tokens_predicted", "timings")
	if fields[0].Type == gjson.False { // the result goes on
		return data
	}
	setCount(&one.PromptTokens, fields[1])
	setCount(&one.CompletionTokens, fields[2])
	if fields[0].Type == gjson.True && r.counted {
		one.PromptTokens, one.CachedTokens = max(r.PromptTokens, 0)+max(one.PromptTokens, 0), max(r.CachedTokens, 0)+max(one.CachedTokens, 0)
		one.CompletionTokens, one.Prefill, one.Recomputed = max(r.CompletionTokens, 0)+max(one.CompletionTokens, 0), r.Prefill+one.Prefill, r.Recomputed
	}
	r.PromptTokens, r.CachedTokens, r.CompletionTokens = one.PromptTokens, one.CachedTokens, one.CompletionTokens
	r.Prefill, r.Generation, r.Recomputed = one.Prefill, one.Generation, one.Recomputed
	if fields[0].Type != gjson.True { // it is in OpenAI's shape
		return data
	}
	if r.prefilled > 0 || r.prefillTook > 0 {
		// Through response_fields, each timing may come a second time, under a name such as "timings/prompt_n".
		for name, timing := range fields[3].Map() {
			if flat := "timings/" + name; gjson.GetBytes(data, flat).Exists() {
				data = edited(sjson.SetRawBytes(data, flat, []byte(timing.Raw))).or(data)
			}
		}
	}
	r.counted, r.prefilled, r.prefillTook = true, 0, 0 // what was prefilled counts once
	for _, field := range r.expected.unasked {
		data = edited(sjson.DeleteBytes(data, field)).or(data)
	}
	return data
}
