package nextturn

import (
	"bytes"
	"encoding/json"
	"iter"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
)

// This file puts a stream's events together again, into what an unstreamed reply would have held.

// maxPieces bounds the index of a tool call or a content block.
const maxPieces = 1024

func events(stream []byte) iter.Seq[gjson.Result] {
	return func(yield func(gjson.Result) bool) {
		for line := range bytes.Lines(stream) {
			if data, isData := bytes.CutPrefix(line, []byte("data:")); isData && !yield(gjson.ParseBytes(data)) {
				return
			}
		}
	}
}

// piece is a JSON object with text fields that arrive bit by bit.
type piece struct {
	start string
	texts map[string]*strings.Builder // by path
}

func (p *piece) add(path, text string) {
	if text == "" {
		return
	}
	if p.texts == nil {
		p.texts = map[string]*strings.Builder{}
	}
	if p.texts[path] == nil {
		p.texts[path] = &strings.Builder{}
	}
	p.texts[path].WriteString(text)
}

// json gives the object. The text for the path asJSON is itself JSON.
func (p *piece) json(asJSON string) string {
	object := p.start
	for path, text := range p.texts {
		if path != asJSON {
			object, _ = sjson.Set(object, path, text.String()) // the paths are this file's own
		} else if json.Valid([]byte(text.String())) {
			object, _ = sjson.SetRaw(object, path, text.String())
		}
	}
	return object
}

// pieces are numbered by the events' "index".
type pieces []*piece

func (all *pieces) at(event gjson.Result, start string) *piece {
	index := int(min(event.Get("index").Uint(), maxPieces))
	for len(*all) <= index {
		*all = append(*all, nil)
	}
	if (*all)[index] == nil {
		(*all)[index] = &piece{start: start}
	}
	return (*all)[index]
}

func (all pieces) json(asJSON string) (objects []string) {
	for _, p := range slices.DeleteFunc(all, func(p *piece) bool { return p == nil }) {
		objects = append(objects, p.json(asJSON))
	}
	return objects
}

func array(objects []string) string { return "[" + strings.Join(objects, ",") + "]" }

// chatMessage is the assistant's message of a chat completion.
func chatMessage(reply []byte, streamed bool) gjson.Result {
	if !streamed {
		return gjson.GetBytes(reply, "choices.0.message")
	}
	message := piece{start: `{"role":"assistant","content":""}`}
	var calls pieces
	for event := range events(reply) {
		delta := event.Get("choices.0.delta")
		for _, field := range []string{"content", "reasoning_content", "reasoning"} {
			message.add(field, delta.Get(field).Str)
		}
		for _, call := range delta.Get("tool_calls").Array() {
			for _, field := range []string{"id", "function.name", "function.arguments"} {
				calls.at(call, `{"type":"function","function":{"name":"","arguments":""}}`).add(field, call.Get(field).Str)
			}
		}
	}
	if len(calls) > 0 {
		message.start, _ = sjson.SetRaw(message.start, "tool_calls", array(calls.json(""))) // the path is valid
	}
	return gjson.Parse(message.json(""))
}

// contentBlocks are those of a Messages reply.
func contentBlocks(reply []byte, streamed bool) []gjson.Result {
	if !streamed {
		return gjson.GetBytes(reply, "content").Array()
	}
	var blocks pieces
	for event := range events(reply) {
		switch event.Get("type").Str {
		case "content_block_start":
			blocks.at(event, event.Get("content_block").Raw)
		case "content_block_delta":
			block := blocks.at(event, "{}")
			for _, field := range []string{"text", "thinking", "signature"} {
				block.add(field, event.Get("delta."+field).Str)
			}
			block.add("input", event.Get("delta.partial_json").Str)
		}
	}
	return gjson.Parse(array(blocks.json("input"))).Array()
}

// outputItems are those of a Responses reply. A stream's last event holds them all.
func outputItems(reply []byte, streamed bool) (items []gjson.Result) {
	if !streamed {
		return gjson.GetBytes(reply, "output").Array()
	}
	for event := range events(reply) {
		if output := event.Get("response.output"); output.Exists() {
			items = output.Array()
		}
	}
	return items
}
