package wire

import (
	"bytes"
	"encoding/json"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/internal/jsontree"
)

// This file takes a text completion with a list of prompts apart, and puts the replies together as llama.cpp would have.

func (f *Format) countPrompts(prompt value) int {
	if f != Completion && f != Completions || !prompt.IsArray() {
		return 1
	}
	n := 0
	for v := range prompt.Children() {
		if n++; !v.IsString() && !v.IsArray() && !v.IsObject() { // a list with a token in it is one prompt
			return 1
		}
	}
	return n
}

// choicesOf takes the JSON of the two fields that ask for several replies to each prompt.
func choicesOf(nCmpl, n string) int {
	return int(min(max(gjson.Parse(nCmpl).Int(), gjson.Parse(n).Int(), 1), 1<<10))
}

// List is a request whose prompts are sent one by one.
type List struct {
	rest    []byte // the body without them
	prompts []gjson.Result
	choices int
}

// NewList copies what it needs of the body.
func NewList(body []byte) *List {
	fields := gjson.GetManyBytes(body, "prompt", "n_cmpl", "n")
	rest := edited(sjson.DeleteBytes(body, "prompt")).or(body)
	return &List{rest, fields[0].Array(), choicesOf(fields[1].Raw, fields[2].Raw)}
}

// Len counts its prompts.
func (l *List) Len() int { return len(l.prompts) }

// Body is the request for one of its prompts. That stays in a list, so that the engine reads it, or refuses it, as it would have among the others.
func (l *List) Body(i int) []byte {
	return jsontree.Append(l.rest, jsontree.Field{Key: "prompt", Value: []json.RawMessage{[]byte(l.prompts[i].Raw)}})
}

// Renumber gives a result or an event of prompt i its place among all the results. If id is not "", it becomes the reply's.
func (l *List) Renumber(data []byte, i int, id string) []byte {
	paths := []string{"index"}
	for n := range gjson.GetBytes(data, "choices.#").Int() {
		paths = append(paths, "choices."+strconv.FormatInt(n, 10)+".index")
	}
	for _, path := range paths {
		if index := gjson.GetBytes(data, path); index.Type == gjson.Number {
			data = edited(sjson.SetBytes(data, path, index.Int()+int64(i*l.choices))).or(data)
		}
	}
	if id != "" && gjson.GetBytes(data, "id").Type == gjson.String {
		data = edited(sjson.SetBytes(data, "id", id)).or(data)
	}
	return data
}

// Join makes one reply of the unstreamed replies to all its prompts: the first with all the choices, or else a list of the results.
func (l *List) Join(replies [][]byte) []byte {
	asChoices := gjson.GetBytes(replies[0], "choices").IsArray()
	var all []string
	for i, reply := range replies {
		results := gjson.ParseBytes(reply)
		if asChoices {
			results = results.Get("choices")
		}
		for _, result := range results.Array() { // a lone result is a list of one
			all = append(all, string(l.Renumber([]byte(result.Raw), i, "")))
		}
	}
	list := []byte("[" + strings.Join(all, ",") + "]")
	if asChoices {
		return edited(sjson.SetRawBytes(replies[0], "choices", list)).or(replies[0])
	}
	return list
}

// EventData is the data of a line of an event stream, or nil if it has none.
func EventData(line []byte) []byte {
	if data, ok := bytes.CutPrefix(line, []byte("data:")); ok {
		return bytes.TrimSpace(data)
	}
	return nil
}

// ExpectOneOf says that the reply is to one prompt of a list. It keeps its counts, which the reader of the joint reply needs too.
func (r *Reader) ExpectOneOf(list *Request) { r.awaited = list.expected.results / list.Prompts }
