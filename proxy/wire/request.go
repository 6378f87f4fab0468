package wire

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/cache"
	"rekindle/internal/jsontree"
)

// Limits of a request's JSON.
const (
	MaxDepth  = jsontree.MaxDepth
	MaxValues = jsontree.MaxValues
)

type value = jsontree.Value

var byteOrderMark = []byte("\uFEFF")

// unreadable tells the client why its body could not be scanned.
func unreadable(err error) Error {
	switch {
	case errors.Is(err, jsontree.ErrTooDeep):
		return Error{Status: http.StatusBadRequest, Code: "json_too_deep", Message: fmt.Sprintf("The body nests more than %d levels deep.", MaxDepth)}
	case errors.Is(err, jsontree.ErrTooMany):
		return Error{Status: http.StatusRequestEntityTooLarge, Code: "json_too_large", Message: fmt.Sprintf(
			"The body has more than %d JSON values. Send it in several requests.", MaxValues)}
	}
	return Error{Status: http.StatusBadRequest, Code: "invalid_json", Message: "The body is not a valid JSON object."}
}

// Request is what rekindle reads of an inference request.
type Request struct {
	Format  *Format
	Body    []byte
	Model   string
	Stream  bool
	Salt    string // a digest of cache_salt
	Hint    string // prompt_cache_key: for routing only
	NoStore bool
	NoReuse bool     // it has llama.cpp's cache_prompt: false
	Options []string // the name and JSON of each other field that shapes the prompt
	Parts   []Part
	Hashes  []cache.PrefixHash
	Prompts int      // how many a text completion has; 1 for every other request
	Turns   []uint64 // a hash up to the end of each part, which is the same for every model

	// Of Responses only.
	PreviousID string // previous_response_id
	Stored     bool   // the client may name this response later

	lacksUsage, hasStreamOptions bool
	contextBytes                 int
	expected                     expectation
	scanner                      *jsontree.Scanner // holds the parts' values
}

// Part is one piece of a prompt.
type Part struct {
	Kind  PartKind
	Index int              // of a message, in the request's own list
	End   cache.PrefixHash // the prompt up to and including this part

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
// JSON object: whether the fields make sense is for the engine to say. The request's Body is Unambiguous.
func (f *Format) Parse(body []byte, tenant string) (*Request, error) {
	body = bytes.TrimPrefix(body, byteOrderMark)
	s := jsontree.NewScanner()
	fields, err := s.Scan(body)
	if err != nil {
		s.Release()
		return nil, unreadable(err)
	}
	if text, changed := fields.Unambiguous(); changed {
		s.Release()
		return f.Parse([]byte(text), tenant)
	}
	r := &Request{
		Format: f, Body: body, Parts: f.parts(fields), scanner: s,
		// These outlive Release.
		Model:   strings.Clone(fields.Get("model").Text()),
		Hint:    strings.Clone(fields.Get("prompt_cache_key").Text()),
		Stream:  fields.Get("stream").IsTrue(),
		NoStore: strings.ReplaceAll(fields.Get("prompt_cache_retention").Text(), "-", "_") == "in_memory",
		NoReuse: fields.Get("cache_prompt").IsFalse(),
	}
	if f == Responses {
		r.PreviousID, r.Stored = strings.Clone(fields.Get("previous_response_id").Text()), fields.Get("store").Raw() != "false"
	}
	options := fields.Get("stream_options")
	r.hasStreamOptions = options != nil
	r.lacksUsage = r.Stream && f.usageOptional && (options.IsNull() || options.IsObject() && !options.Get("include_usage").IsTrue())
	r.Salt = saltOf(fields.Get("cache_salt").Text(), fields.Get("cache_salt").Raw())
	r.hash(tenant, fields)
	r.Prompts = f.countPrompts(fields.Get("prompt"))
	if f.native {
		r.readNative(fields)
	}
	return r, nil
}

// Unambiguous returns a body in which every JSON reader finds what an engine would: no key is repeated or needlessly
// escaped. A body that is so already, or is no JSON object, keeps its bytes.
func Unambiguous(body []byte) []byte {
	s := jsontree.NewScanner()
	defer s.Release()
	if fields, err := s.Scan(bytes.TrimPrefix(body, byteOrderMark)); err == nil {
		if text, changed := fields.Unambiguous(); changed {
			return []byte(text)
		}
	}
	return body
}

func isObject(body []byte) bool {
	return bytes.HasPrefix(bytes.TrimSpace(bytes.TrimPrefix(body, byteOrderMark)), []byte("{"))
}

// saltOf digests a cache_salt, given as its text, if it is a string, and as JSON.
func saltOf(text, raw string) string {
	if raw == "" || raw == "null" || raw == `""` {
		return ""
	}
	sum := sha256.Sum256([]byte(cmp.Or(text, raw)))
	return hex.EncodeToString(sum[:16])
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
	r.scanner.Release()
	r.Body, r.Options, r.scanner = nil, nil, nil
}

// LacksUsage reports whether the stream would end without token counts, and can be asked for them.
func (r *Request) LacksUsage() bool { return r.lacksUsage }

// AskUsage returns body, which is this request's, with usage asked for.
func (r *Request) AskUsage(body []byte) []byte {
	if r.hasStreamOptions {
		return edited(sjson.SetBytes(body, "stream_options.include_usage", true)).or(body)
	}
	return jsontree.Append(body, jsontree.Field{Key: "stream_options", Value: map[string]bool{"include_usage": true}})
}

// WithModel returns body with another model name.
func WithModel(body []byte, model string) []byte {
	return edited(sjson.SetBytes(body, "model", model)).or(body)
}

// WithAlias returns a reply or an event in which the model, wherever the API names it, is called alias.
func WithAlias(data []byte, alias string) []byte {
	for _, path := range []string{"model", "response.model", "message.model"} {
		if gjson.GetBytes(data, path).Type == gjson.String {
			return edited(sjson.SetBytes(data, path, alias)).or(data)
		}
	}
	return data
}

// ModelOf reads the model of a request that is not parsed otherwise.
func ModelOf(body []byte) string { return fieldOf(body, "model").Str }

// SaltOf is Request.Salt for a request that is not parsed otherwise.
func SaltOf(body []byte) string {
	salt := fieldOf(body, "cache_salt")
	return saltOf(salt.Str, salt.Raw)
}

func fieldOf(body []byte, name string) gjson.Result {
	if !isObject(body) {
		return gjson.Result{}
	}
	return gjson.GetBytes(body, name)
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
		if tools := body.Get(name); tools.IsArray() && len(tools) > 1 {
			parts = append(parts, Part{Kind: Tools, value: tools})
		}
	}
	return parts
}

func appendSystem(parts []Part, system value) []Part {
	if system.IsNull() {
		return parts
	}
	return append(parts, Part{Kind: System, value: system})
}

func appendMessages(parts []Part, messages value) []Part {
	if !messages.IsArray() && !messages.IsNull() {
		return append(parts, Part{Kind: Message, value: messages})
	}
	first := len(parts)
	for message := range messages.Children() {
		parts = append(parts, Part{Kind: Message, Index: len(parts) - first, value: message})
	}
	return parts
}
