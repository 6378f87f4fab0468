// Package translate turns Anthropic's Messages and OpenAI's Responses into chat
// completions, and their replies back, as plain functions on JSON and events.
//
// Invariants:
//
//   - A turn's translation depends on no later turn, so the prompt of one turn begins that of the next.
//   - Texts and tool schemas are copied as they were written, with their keys in order.
//   - What chat cannot express is refused by name, unless real clients send it with every request or it is
//     in the conversation's history, where a note takes its place.
package translate

import (
	"fmt"
	"slices"
	"strings"

	"rekindle/internal/jsontree"
)

// Options describe the chat server that a request is translated for. The zero value suits any.
type Options struct {
	// Extensions hands on the top-level fields that the API does not define, as the engine's own route would read them.
	Extensions bool
	// ThinkingBudget names the field that limits the reasoning's tokens, if the server has one.
	ThinkingBudget string
	// NoNamedTool says that the server ignores a tool_choice that names a tool, so that "required" comes closest.
	NoNamedTool bool
	// SkipHostedTools leaves out the tools that only the API's maker can run, where they would be refused.
	SkipHostedTools bool
	// OwnRoute refuses the settings that chat would ignore, because the caller can give the request to the server's own route.
	OwnRoute bool
	// NoReplyLimit leaves out the limit on the reply's tokens, because the server's own is lower.
	NoReplyLimit bool
	// Counted says that the caller probes for silent features, so that the chat may use one that few servers have.
	Counted bool
	// Lacks reports whether the server is known to lack a feature. It may be nil.
	Lacks func(Feature) bool
	// Refused reports whether the client has been given a FieldError with this among its Digests. It is nil if nobody remembers those.
	Refused func(digest uint64) bool
}

// Chat is a translated request.
type Chat struct {
	Body    []byte
	Reply   *Reply    // translates its reply
	LeftOut int       // how many parts of the request the model is not given
	Uses    []Feature // in the order of their first use

	weights string
	images  map[Feature]text
}

// Messages translates a Messages request.
func Messages(body []byte, o Options) (*Chat, error) {
	return toChat(body, o, func(c *conversion) writer {
		c.fromMessages()
		return newMessagesWriter(c)
	})
}

// Stored says how a response stands to those that its caller keeps.
type Stored struct {
	PreviousID string // of the response whose items the caller has put before the request's own
	Kept       bool   // the caller will keep this one
}

// Responses translates a Responses request.
func Responses(body []byte, o Options, s Stored) (*Chat, error) {
	return toChat(body, o, func(c *conversion) writer {
		c.fromResponses()
		return newResponsesWriter(c, s)
	})
}

// FieldError is a part of a request that chat cannot express.
type FieldError struct {
	Field  string // such as "messages[0].content[1].type"
	Reason string
	// Digests are those of the refused attachments and of their message, for Options.Refused.
	Digests []uint64
}

// InConversation reports whether the fault is in a message or an item, and not in the tools or the settings.
func (e *FieldError) InConversation() bool {
	return strings.HasPrefix(e.Field, "messages") || strings.HasPrefix(e.Field, "input")
}

func (e *FieldError) Error() string { return e.Field + ": " + e.Reason }

type value = jsontree.Value

// conversion is one request on its way to chat. Its strings refer to the request's text.
type conversion struct {
	Options
	chat
	request value
	refusal *FieldError
	// aliases are the tools that chat knows under another name or in another form, by that name.
	aliases map[string]alias

	inEntries     bool      // it is the conversation that is being read, and not the request's own tools
	unanswered    bool      // the model has not answered the entry that is being read
	newest        *newEntry // the entry that is being read, if it is in the request's newest part
	leftOut       int
	uses, general []Feature // the second has no single images
	images        map[Feature]text
	imageCount    int
}

func toChat(body []byte, o Options, read func(*conversion) writer) (*Chat, error) {
	c := &conversion{
		Options: o, chat: chat{toolAt: map[text]int{}, fields: map[string]string{}}, aliases: map[string]alias{}, images: map[Feature]text{},
	}
	scanner := jsontree.NewScanner()
	defer scanner.Release()
	var err error
	c.request, err = scanner.Scan(body)
	if err != nil {
		return nil, err
	}
	to := read(c)
	if c.refusal != nil {
		return nil, c.refusal
	}
	c.arrange()
	encoded := c.encode(len(body))
	mendHalves(encoded)
	return &Chat{Body: encoded, Reply: newReply(to), LeftOut: c.leftOut, Uses: c.uses, weights: c.weightsFields(), images: c.images}, nil
}

// refuse notes the first fault of a request: in the field key of v, or in v itself if key is empty.
func (c *conversion) refuse(v value, key, reason string, args ...any) {
	if c.refusal != nil {
		return
	}
	field := c.request.PathTo(v)
	if field != "" && key != "" {
		field += "."
	}
	c.refusal = &FieldError{Field: field + key, Reason: fmt.Sprintf(reason, args...)}
}

// refuseType refuses a tool or a setting for its type.
func (c *conversion) refuseType(v value, known string) {
	c.refuse(v, "type", "%.60q cannot be given to this engine, which is spoken to in chat completions. Use %s, or leave it out.", v.Get("type").Text(), known)
}

// refuseAny refuses the fields of the request that ask for something that only the API's maker hosts.
func (c *conversion) refuseAny(keys ...string) {
	for _, key := range keys {
		if v := c.request.Get(key); len(v) > 1 || v.Text() != "" || v.IsTrue() {
			c.refuse(c.request, key, "this engine is spoken to in chat completions, which cannot express it. Leave it out.")
		}
	}
}

// need returns a string field that must be there.
func (c *conversion) need(v value, key string) text {
	field := v.Get(key)
	if !field.IsString() {
		c.refuse(v, key, "a string is required.")
	}
	return textOf(field)
}

// list returns an array field, or nil if there is none.
func (c *conversion) list(v value, key string) value {
	field := v.Get(key)
	if field.IsArray() {
		return field
	}
	if !field.IsNull() {
		c.refuse(v, key, "an array is required.")
	}
	return nil
}

// sharedFields mean the same beside any API: sampling, and the extensions of local engines.
var sharedFields = []string{
	"model", "stream", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias", "ignore_eos",
	"presence_penalty", "frequency_penalty", "repetition_penalty", "chat_template_kwargs",
	"cache_salt", "prompt_cache_key", "prompt_cache_retention", "adapters", "lora", "draft_model", "num_draft_tokens",
}

func (c *conversion) setReplyLimit(key string) {
	if !c.NoReplyLimit {
		c.setFrom("max_tokens", c.request.Get(key))
	}
}

func (c *conversion) copyFields(keys ...string) {
	for _, key := range keys {
		c.setFrom(key, c.request.Get(key))
	}
}

// chatFields are not handed on as extensions: only the translation sets them, or the proxy has acted on the request's own.
var chatFields = []string{
	"messages", "tools", "functions", "tool_choice", "stream_options", "n", "extra_params", "model", "stream", "cache_salt", "prompt_cache_retention",
}

// copyExtensions hands on the request's fields, but for those that its API defines. llama.cpp also reads them from extra_params.
func (c *conversion) copyExtensions(defined []string) {
	c.copyFields(sharedFields...)
	if !c.Extensions {
		return
	}
	for _, object := range []value{c.request, c.request.Get("extra_params")} {
		if !object.IsObject() {
			continue
		}
		for member := range object.Children() {
			if key := member.Key(); !slices.Contains(defined, key) && !slices.Contains(chatFields, key) {
				c.setFrom(key, member)
			}
		}
	}
}
