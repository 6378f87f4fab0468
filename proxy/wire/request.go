package wire

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/http"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/cache"
)

// MaxDepth bounds the nesting of a request's JSON.
const MaxDepth = 256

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

	streamOptions gjson.Result
}

// Part is one piece of a prompt.
type Part struct {
	Kind  PartKind
	Index int // of a message, in the request's own list
	Value gjson.Result
	End   cache.Cut // the prompt up to and including this part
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
	if tooDeep(body) {
		return nil, Error{http.StatusBadRequest, "json_too_deep", fmt.Sprintf("The body nests more than %d levels deep.", MaxDepth)}
	}
	root := gjson.Parse(view(body))
	if !root.IsObject() || !gjson.ValidBytes(body) {
		return nil, Error{http.StatusBadRequest, "invalid_json", "The body is not a valid JSON object."}
	}
	fields := membersOf(root, make(object, 0, 12))
	r := &Request{
		Format: f, Body: body, Parts: f.parts(fields),
		// These outlive the request, and must not keep its body alive.
		Model:         strings.Clone(fields.get("model").Str),
		Hint:          strings.Clone(fields.get("prompt_cache_key").Str),
		Stream:        fields.get("stream").Type == gjson.True,
		NoStore:       strings.ReplaceAll(fields.get("prompt_cache_retention").Str, "-", "_") == "in_memory",
		streamOptions: fields.get("stream_options"),
	}
	if salt := fields.get("cache_salt").String(); salt != "" {
		sum := sha256.Sum256([]byte(salt))
		r.Salt = hex.EncodeToString(sum[:16])
	}
	r.hash(tenant, fields)
	return r, nil
}

func tooDeep(body []byte) bool {
	if bytes.Count(body, []byte("["))+bytes.Count(body, []byte("{")) <= MaxDepth {
		return false
	}
	depth, inString := 0, false
	for i := 0; i < len(body) && depth <= MaxDepth; i++ {
		switch c := body[i]; {
		case c == '\\':
			i++
		case c == '"':
			inString = !inString
		case inString:
		case c == '[' || c == '{':
			depth++
		case c == ']' || c == '}':
			depth--
		}
	}
	return depth > MaxDepth
}

// LacksUsage reports whether the stream would end without token counts, and can be asked for them.
func (r *Request) LacksUsage() bool {
	options := r.streamOptions
	return r.Stream && r.Format.usageOptional &&
		(options.Type == gjson.Null || options.IsObject() && options.Get("include_usage").Type != gjson.True)
}

// AskUsage returns body, which is this request's, with usage asked for.
func (r *Request) AskUsage(body []byte) []byte {
	if r.streamOptions.Exists() || len(r.Parts) == 0 {
		return edited(sjson.SetBytes(body, "stream_options.include_usage", true)).or(body)
	}
	// The usual case needs no second pass over a long prompt.
	const field = `,"stream_options":{"include_usage":true}}`
	end := bytes.LastIndexByte(body, '}')
	return append(append(make([]byte, 0, end+len(field)), body[:end]...), field...)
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

func toolsPart(body object) []Part {
	var parts []Part
	for _, name := range []string{"tools", "functions"} {
		if tools := body.get(name); tools.IsArray() && tools.Get("0").Exists() {
			parts = append(parts, Part{Kind: Tools, Value: tools})
		}
	}
	return parts
}

func appendSystem(parts []Part, system gjson.Result) []Part {
	if system.Type == gjson.Null {
		return parts
	}
	return append(parts, Part{Kind: System, Value: system})
}

func appendMessages(parts []Part, messages gjson.Result) []Part {
	index := 0
	messages.ForEach(func(_, message gjson.Result) bool {
		parts = append(parts, Part{Kind: Message, Index: index, Value: message})
		index++
		return true
	})
	return parts
}
