// Package translate turns Anthropic's Messages and OpenAI's Responses into chat
// completions, and their replies back, as plain functions on JSON and events.
//
// Invariants:
//
//   - A message's translation depends on nothing that follows it, so the prompt of one turn begins that of the next.
//   - Texts and tool schemas are copied as they were written, with their keys in order.
//   - What chat cannot express is refused by name, unless real clients send it with every request.
package translate

import (
	"fmt"

	"rekindle/internal/jsontree"
)

// Options choose the chat request that a translation gives. The zero value suits any chat server.
type Options struct {
	// LlamaCpp gives the prompt that llama-server's own conversion gives. Messages stay in
	// their places and parts, and nothing is refused: the engine is the judge of the request.
	LlamaCpp bool

	// The rest say which generation of llama.cpp that is.

	ToolResultImages bool // a Messages tool result keeps its images
	ReasoningEffort  bool // reasoning.effort of Responses reaches the template
	OutputEffort     bool // so does output_config.effort of Messages
	DeferredTools    bool // so do defer_loading and tool_reference
	TextFormat       bool // text.format becomes response_format
	ExtraParams      bool // the fields of extra_params override the request's
}

// LlamaCppGenerations has the options for each known generation of llama.cpp: build 11669, later ones, and build 9222.
var LlamaCppGenerations = []Options{
	{LlamaCpp: true, ToolResultImages: true, ReasoningEffort: true},
	{LlamaCpp: true, ToolResultImages: true, ReasoningEffort: true, OutputEffort: true, DeferredTools: true, TextFormat: true, ExtraParams: true},
	{LlamaCpp: true},
}

// MessagesToChat translates the body of a Messages request.
func MessagesToChat(body []byte, o Options) ([]byte, error) {
	return toChat(body, o, (*conversion).fromMessages)
}

// ResponsesToChat translates the body of a Responses request.
func ResponsesToChat(body []byte, o Options) ([]byte, error) {
	return toChat(body, o, (*conversion).fromResponses)
}

// Messages translates a Messages request for any chat server, and returns what will translate its reply.
func Messages(body []byte) (chat []byte, reply *Reply, err error) {
	chat, err = toChat(body, Options{}, func(c *conversion) {
		c.fromMessages()
		reply = newReply(newMessagesWriter(c))
	})
	return chat, reply, err
}

// Stored says how a response stands to those that its caller keeps.
type Stored struct {
	PreviousID string // of the response whose items the caller has put before the request's own
	Kept       bool   // the caller will keep this one
}

// Responses is like Messages, for a Responses request.
func Responses(body []byte, s Stored) (chat []byte, reply *Reply, err error) {
	chat, err = toChat(body, Options{}, func(c *conversion) {
		c.fromResponses()
		reply = newReply(newResponsesWriter(c, s))
	})
	return chat, reply, err
}

// FieldError is a part of a request that chat cannot express.
type FieldError struct {
	Field  string // such as "messages[0].content[1].type"
	Reason string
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
}

func toChat(body []byte, o Options, read func(*conversion)) ([]byte, error) {
	c := &conversion{Options: o, chat: chat{toolAt: map[text]int{}, fields: map[string]string{}}, aliases: map[string]alias{}}
	scanner := jsontree.NewScanner()
	defer scanner.Release()
	var err error
	c.request, err = scanner.Scan(body)
	if err != nil {
		return nil, err
	}
	read(c)
	if c.refusal != nil {
		return nil, c.refusal
	}
	if c.ExtraParams && c.request.Get("extra_params").IsObject() {
		c.copyAll(c.request.Get("extra_params"))
	}
	if !c.LlamaCpp {
		c.messages = portable(c.messages)
	}
	return c.encode(len(body)), nil
}

// refuse notes the first fault of a request: in the field key of v, or in v itself if key is empty.
func (c *conversion) refuse(v value, key, reason string, args ...any) {
	if c.refusal != nil || c.LlamaCpp {
		return
	}
	field := c.request.PathTo(v)
	if field != "" && key != "" {
		field += "."
	}
	c.refusal = &FieldError{field + key, fmt.Sprintf(reason, args...)}
}

// refuseType refuses a block, item or tool for its type.
func (c *conversion) refuseType(v value, known string) {
	c.refuse(v, "type", "%.60q cannot be given to this engine, which has only chat completions. Use %s, or leave it out.", v.Get("type").Text(), known)
}

// refuseAny refuses the fields of the request that ask for something that only the API's maker hosts.
func (c *conversion) refuseAny(keys ...string) {
	for _, key := range keys {
		if v := c.request.Get(key); len(v) > 1 || v.Text() != "" || v.IsTrue() {
			c.refuse(c.request, key, "this engine has only chat completions, which cannot express it. Leave it out.")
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

func (c *conversion) copyFields(keys ...string) {
	for _, key := range keys {
		c.setFrom(key, c.request.Get(key))
	}
}

func (c *conversion) copyAll(object value) {
	for member := range object.Children() {
		c.set(member.Key(), member.Raw())
	}
}
