package wire

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/cache"
)

// Request is what rekindle reads of an inference request.
type Request struct {
	Format  *Format
	Body    []byte
	Model   string
	Stream  bool
	Salt    string // a digest of cache_salt
	Hint    string // prompt_cache_key: for routing only
	NoStore bool
	Options []string // the name and JSON of each other field that shapes the prompt
	Parts   []Part
	Cuts    []cache.Cut

	lacksUsage, hasStreamOptions bool
	scanner                      *scanner // holds the parts' values
}

// Part is one piece of a prompt.
type Part struct {
	Kind  PartKind
	Index int       // of a message, in the request's own list
	End   cache.Cut // the prompt up to and including this part

	value value
}

// PartKind says what a Part is.
type PartKind string

// The kinds of part. System is the system prompt of an API that keeps it outside the messages.
const (
	Tools   PartKind = "tools"
	System  PartKind = "system"
	Message PartKind = "message"
)

// Parse reads and hashes a request, and keeps body. It refuses only what is no
// JSON object: whether the fields make sense is for the engine to say.
func (f *Format) Parse(body []byte, tenant string) (*Request, error) {
	body = bytes.TrimPrefix(body, []byte("\uFEFF"))
	s := scanners.Get().(*scanner)
	fields, err := s.scan(body)
	if err != nil {
		s.release()
		return nil, err
	}
	r := &Request{
		Format: f, Body: body, Parts: f.parts(fields), scanner: s,
		// These outlive Release.
		Model:   strings.Clone(fields.get("model").text()),
		Hint:    strings.Clone(fields.get("prompt_cache_key").text()),
		Stream:  fields.get("stream").isTrue(),
		NoStore: strings.ReplaceAll(fields.get("prompt_cache_retention").text(), "-", "_") == "in_memory",
	}
	options := fields.get("stream_options")
	r.hasStreamOptions = options != nil
	r.lacksUsage = r.Stream && f.usageOptional && (options.isNull() || options.isObject() && !options.get("include_usage").isTrue())
	if salt := fields.get("cache_salt"); !salt.isNull() && salt.raw() != `""` {
		sum := sha256.Sum256([]byte(cmp.Or(salt.text(), salt.raw())))
		r.Salt = hex.EncodeToString(sum[:16])
	}
	r.hash(tenant, fields)
	return r, nil
}

// Release lets go of the request's text, which a long stream would otherwise keep
// in memory. Body and Options are then empty, and the parts have nothing to walk.
func (r *Request) Release() {
	if r.scanner == nil {
		return
	}
	for i := range r.Parts {
		r.Parts[i].value = nil
	}
	r.scanner.release()
	r.Body, r.Options, r.scanner = nil, nil, nil
}

// LacksUsage reports whether the stream would end without token counts, and can be asked for them.
func (r *Request) LacksUsage() bool { return r.lacksUsage }

// AskUsage returns body, which is this request's, with usage asked for. room gives the memory for that.
func (r *Request) AskUsage(body []byte, room func(size int) []byte) []byte {
	if r.hasStreamOptions || len(r.Parts) == 0 {
		return edited(sjson.SetBytes(body, "stream_options.include_usage", true)).or(body)
	}
	// The usual case needs no second pass over a long prompt.
	const field = `,"stream_options":{"include_usage":true}}`
	end := bytes.LastIndexByte(body, '}')
	return append(append(room(end+len(field)), body[:end]...), field...)
}

// WithModel returns body with another model name.
func WithModel(body []byte, model string) []byte {
	return edited(sjson.SetBytes(body, "model", model)).or(body)
}

// ModelOf reads the model of a request that is not parsed otherwise.
func ModelOf(body []byte) string {
	if !bytes.HasPrefix(bytes.TrimSpace(body), []byte("{")) {
		return ""
	}
	return gjson.GetBytes(body, "model").Str
}

// edit is the result of an sjson call, or nil if that failed.
type edit []byte

func edited(b []byte, err error) edit {
	if err != nil {
		return nil
	}
	return b
}

func (e edit) or(original []byte) []byte {
	if e == nil {
		return original
	}
	return e
}

func toolsPart(body value) []Part {
	var parts []Part
	for _, name := range []string{"tools", "functions"} {
		if tools := body.get(name); tools.isArray() && len(tools) > 1 {
			parts = append(parts, Part{Kind: Tools, value: tools})
		}
	}
	return parts
}

func appendSystem(parts []Part, system value) []Part {
	if system.isNull() {
		return parts
	}
	return append(parts, Part{Kind: System, value: system})
}

func appendMessages(parts []Part, messages value) []Part {
	if !messages.isArray() && !messages.isNull() {
		return append(parts, Part{Kind: Message, value: messages})
	}
	first := len(parts)
	for message := range messages.children() {
		parts = append(parts, Part{Kind: Message, Index: len(parts) - first, value: message})
	}
	return parts
}
