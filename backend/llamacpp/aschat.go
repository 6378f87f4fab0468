package llamacpp

import (
	"bytes"
	"encoding/json"
	"regexp"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
)

// asChat turns a request of another API into a chat request, as the engine does
// before it renders its template. Where it comes out differently, the
// prompt's tokens differ from there on, which costs reuse and nothing else.
func asChat(path string, body []byte) []byte {
	request := gjson.ParseBytes(body)
	var c conversation
	switch path {
	case pathMessages:
		c.fromMessages(request)
	case pathResponses:
		c.fromResponses(request)
	default:
		return body
	}
	chat := fields{"messages": c.messages}
	if c.tools != nil {
		chat["tools"] = c.tools
	}
	for _, option := range c.options {
		if value := request.Get(option); value.Exists() {
			chat[option] = raw(value)
		}
	}
	encoded, _ := json.Marshal(chat) // the request was valid JSON
	return encoded
}

type conversation struct {
	messages []*message
	tools    []tool
	options  []string
}

type message struct {
	Role       string     `json:"role"`
	Content    any        `json:"content,omitempty"`
	Reasoning  string     `json:"reasoning_content,omitempty"`
	ToolCalls  []toolCall `json:"tool_calls,omitempty"`
	ToolCallID string     `json:"tool_call_id,omitempty"`
}

type part struct {
	Type string `json:"type"`
	Text string `json:"text"`
}

type tool struct {
	Type     string `json:"type"`
	Function any    `json:"function"`
}

type toolCall struct {
	ID string `json:"id"`
	tool
}

func (m *message) addText(text string) { m.addPart(part{"text", text}) }

func (m *message) addPart(p part) {
	parts, _ := m.Content.([]part)
	m.Content = append(parts, p)
}

func (m *message) addCall(id, name, arguments string) {
	m.ToolCalls = append(m.ToolCalls, toolCall{id, tool{"function", fields{"name": name, "arguments": arguments}}})
}

// The engine blanks the changing checksum in Claude Code's billing line.
var billingChecksum = regexp.MustCompile(`^(x-anthropic-billing-header:.*?cch=).{5};`)

// joinText gives a string as it is, and the text blocks of an array run together.
func joinText(content gjson.Result, edit func(string) string) string {
	if content.Type == gjson.String {
		return edit(content.Str)
	}
	var text strings.Builder
	for _, block := range content.Get(`#(type=="text")#.text`).Array() {
		text.WriteString(edit(block.Str))
	}
	return text.String()
}

func (c *conversation) fromMessages(request gjson.Result) {
	c.options = []string{"chat_template_kwargs"}
	if system := request.Get("system"); system.Type != gjson.Null {
		text := joinText(system, func(s string) string { return billingChecksum.ReplaceAllString(s, "${1}fffff;") })
		c.messages = append(c.messages, &message{Role: "system", Content: text})
	}
	for _, m := range request.Get("messages").Array() {
		c.addBlocks(m.Get("role").Str, m.Get("content"))
	}
	for _, t := range request.Get("tools").Array() {
		schema := t.Get("input_schema")
		if !schema.Exists() {
			schema = gjson.Parse("{}")
		}
		c.tools = append(c.tools, tool{"function", fields{"name": t.Get("name").Str, "description": t.Get("description").Str, "parameters": raw(schema)}})
	}
}

func (c *conversation) addBlocks(role string, content gjson.Result) {
	m := &message{Role: role}
	var results []*message
	if content.Type == gjson.String {
		m.Content = content.Str
	}
	for _, block := range content.Array() {
		switch kind := block.Get("type").Str; kind {
		case "text":
			m.addText(block.Get("text").Str)
		case "image":
			m.addPart(part{Type: kind})
		case "thinking":
			m.Reasoning += block.Get("thinking").Str
		case "tool_use":
			m.addCall(block.Get("id").Str, block.Get("name").Str, compact(block.Get("input")))
		case "tool_result":
			text := joinText(block.Get("content"), func(s string) string { return s })
			results = append(results, &message{Role: "tool", ToolCallID: block.Get("tool_use_id").Str, Content: text})
		}
	}
	if m.Content == nil && (m.ToolCalls != nil || m.Reasoning != "") {
		m.Content = ""
	}
	if m.Content != nil {
		c.messages = append(c.messages, m)
	}
	c.messages = append(c.messages, results...)
}

func compact(value gjson.Result) string {
	var b bytes.Buffer
	if json.Compact(&b, []byte(value.Raw)) != nil {
		return "{}"
	}
	return b.String()
}

func (c *conversation) fromResponses(request gjson.Result) {
	c.options = []string{"chat_template_kwargs", "tool_choice", "parallel_tool_calls"}
	if instructions := request.Get("instructions"); instructions.Exists() {
		c.messages = append(c.messages, &message{Role: "system", Content: instructions.Str})
	}
	if input := request.Get("input"); input.Type == gjson.String {
		c.messages = append(c.messages, &message{Role: "user", Content: input.Str})
	} else {
		for _, item := range input.Array() {
			c.addItem(item)
		}
	}
	for _, t := range request.Get(`tools.#(type=="function")#`).Array() {
		function, _ := sjson.Delete(t.Raw, "type") // the path is valid
		c.tools = append(c.tools, tool{"function", json.RawMessage(function)})
	}
}

func (c *conversation) addItem(item gjson.Result) {
	switch kind, role := item.Get("type").Str, item.Get("role").Str; {
	case kind == "function_call":
		c.assistant().addCall(item.Get("call_id").Str, item.Get("name").Str, item.Get("arguments").Str)
	case kind == "reasoning":
		m := c.assistant()
		if m.Reasoning = item.Get("content.0.text").Str; m.Content == nil {
			m.Content = []part{}
		}
	case kind == "function_call_output":
		m := &message{Role: "tool", ToolCallID: item.Get("call_id").Str}
		m.addParts(item.Get("output"))
		c.messages = append(c.messages, m)
	case role == "assistant":
		c.assistant().addParts(item.Get("content"))
	default:
		m := &message{Role: role}
		m.addParts(item.Get("content"))
		c.messages = append(c.messages, m)
	}
}

// assistant returns the assistant's message that an item belongs to: consecutive ones are merged.
func (c *conversation) assistant() *message {
	if len(c.messages) == 0 || c.messages[len(c.messages)-1].Role != "assistant" {
		c.messages = append(c.messages, &message{Role: "assistant"})
	}
	return c.messages[len(c.messages)-1]
}

func (m *message) addParts(content gjson.Result) {
	if content.Type == gjson.String {
		m.addText(content.Str)
		return
	}
	for _, p := range content.Array() {
		if text := p.Get("text"); text.Exists() {
			m.addText(text.Str)
		} else {
			m.addPart(part{Type: p.Get("type").Str})
		}
	}
}
