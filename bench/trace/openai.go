package trace

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
)

const (
	bytesPerToken   = 4 // estimates a prompt's length without a tokenizer
	textBlockTokens = 64
)

// openAI reads a request body, or a Batch API line around one.
func openAI(line *fields, object gjson.Result) Request {
	req := Request{BlockTokens: textBlockTokens}
	req.At, req.Timed = timestamp(line, time.Millisecond)
	if line.has("body") {
		object = line.values["body"]
	}
	body := fieldsOf(object)
	switch {
	case object.Get("messages").IsArray():
		req.Path = "/v1/chat/completions"
	case object.Get("prompt").Exists():
		req.Path = "/v1/completions"
	default:
		body.fail(`the request has no "messages" list and no "prompt" (in lower case); only chat and text completions can be replayed`)
	}
	if url := line.values["url"].Str; url != "" && !strings.HasSuffix(req.Path, strings.TrimPrefix(url, "/v1")) {
		body.fail(`"url" is %.60q, but the body is one for %s`, url, req.Path)
	}
	if body.err != nil {
		line.fail("%w", body.err)
		return req
	}
	req.Body, _ = sjson.DeleteBytes([]byte(object.Raw), "timestamp") // fails only for an empty path
	req.OutputTokens = int(max(object.Get("max_tokens").Int(), object.Get("max_completion_tokens").Int(), 0))

	p := promptHasher{name: link(xxhash.Sum64String(object.Get("model").Str), xxhash.Sum64String(object.Get("cache_salt").Str))}
	p.add(object.Get("tools"))
	p.add(object.Get("prompt"))
	for _, message := range object.Get("messages").ForEach {
		if req.Tip != 0 {
			req.Follows = append(req.Follows, req.Tip)
		}
		for _, name := range []string{"role", "name", "reasoning_content", "content", "tool_calls", "tool_call_id"} { // an export's own keys shape nothing
			p.add(message.Get(name))
		}
		req.Tip = p.position()
	}
	req.InputTokens = len(p.blocks)*textBlockTokens + (len(p.open)+bytesPerToken-1)/bytesPerToken
	if req.Blocks = p.blocks; len(p.open) > 0 {
		req.Blocks = append(req.Blocks, p.position())
	}
	return req
}

// promptHasher names the blocks of a prompt's text, whatever its JSON spelling.
type promptHasher struct {
	name   uint64 // of the last whole block
	open   []byte
	blocks []uint64
}

func (p *promptHasher) position() uint64 { return link(p.name, xxhash.Sum64(p.open)) }

func (p *promptHasher) add(v gjson.Result) {
	switch {
	case v.IsObject():
		members := v.Map()
		for _, name := range slices.Sorted(maps.Keys(members)) {
			p.add(members[name])
		}
	case v.IsArray():
		for _, item := range v.ForEach {
			p.add(item)
		}
	case v.Type != gjson.Null:
		p.text(v.String())
		p.text("\n")
	}
}

func (p *promptHasher) text(s string) {
	const blockBytes = textBlockTokens * bytesPerToken
	for len(s) > 0 {
		n := min(len(s), blockBytes-len(p.open))
		p.open, s = append(p.open, s[:n]...), s[n:]
		if len(p.open) == blockBytes {
			p.name, p.open = p.position(), p.open[:0]
			p.blocks = append(p.blocks, p.name)
		}
	}
}
