package translate

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
)

func (c *conversion) fromMessages() {
	r := c.request
	c.messagesOptions()
	c.messagesSystem()
	for tool := range c.list(r, "tools").Children() {
		c.messagesTool(tool)
	}
	if r.Get("messages").IsNull() {
		c.refuse(r, "messages", "an array is required.")
	}
	for m := range c.list(r, "messages").Children() {
		c.messagesMessage(m)
	}
	c.messagesToolChoice(r.Get("tool_choice"))
	// The reply is to go on from an assistant's text that ends the request.
	if n := len(c.messages); n > 0 && c.messages[n-1].role == "assistant" && len(c.messages[n-1].calls) == 0 {
		c.set("continue_final_message", "true")
		c.set("add_generation_prompt", "false")
	}
}

// messagesFields are the top-level fields of Messages that chat lacks, or has in another form.
var messagesFields = []string{
	"system", "stop_sequences", "thinking", "output_config", "output_format", "metadata", "context_management",
	"cache_control", "service_tier", "inference_geo", "speed", "mcp_servers", "container",
}

func (c *conversion) messagesOptions() {
	r := c.request
	if effort := r.Get("output_config").Get("effort"); effort.Text() != "" {
		c.setFrom("reasoning_effort", effort)
	}
	c.refuseAny("mcp_servers", "container")
	c.copyExtensions(messagesFields)
	c.copyFields("max_tokens")
	c.setFrom("stop", c.list(r, "stop_sequences"))
	switch r.Get("thinking").Get("type").Text() {
	case "enabled":
		c.enableThinking("true")
		if c.ThinkingBudget != "" {
			c.setFrom(c.ThinkingBudget, r.Get("thinking").Get("budget_tokens"))
		}
	case "disabled":
		c.enableThinking("false")
	}
	format := r.Get("output_config").Get("format")
	if format.IsNull() {
		format = r.Get("output_format")
	}
	if schema := format.Get("schema"); schema.IsObject() {
		c.set("response_format", `{"type":"json_schema","json_schema":{"name":"output","schema":`+schema.Raw()+`,"strict":true}}`)
	} else if !format.IsNull() {
		c.refuse(format, "schema", "an object is required.")
	}
}

// enableThinking sets the switch that reasoning models' templates have, unless the client has set it.
func (c *conversion) enableThinking(on string) {
	switch own := c.request.Get("chat_template_kwargs"); {
	case len(own) <= 1:
		c.set("chat_template_kwargs", `{"enable_thinking":`+on+`}`)
	case own.IsObject() && own.Get("enable_thinking") == nil:
		c.set("chat_template_kwargs", `{"enable_thinking":`+on+`,`+own.Raw()[1:])
	}
}

func (c *conversion) messagesSystem() {
	system, m := c.request.Get("system"), message{role: "system", joined: true}
	switch {
	case system.IsNull():
		return
	case system.IsString():
		m.add(textPart, c.unbilled(system))
	default:
		for block := range c.list(c.request, "system").Children() {
			if block.Get("type").Text() != "text" {
				c.refuseType(block, "text")
				continue
			}
			c.need(block, "text")
			m.add(textPart, c.unbilled(block.Get("text")))
		}
	}
	c.messages = append(c.messages, m)
}

// Claude Code opens its system prompt with a billing line, which changes from one request to the next.
const billingHeader = "x-anthropic-billing-header:"

var billingLine = regexp.MustCompile(`^` + billingHeader + `(?:[ \t]*\w+=[^;\n]*;?)*\s*`)

// unbilled drops the billing line of a text.
func (c *conversion) unbilled(v value) text {
	s := v.Text()
	if !strings.HasPrefix(s, billingHeader) {
		return textOf(v)
	}
	return escape(s[len(billingLine.FindString(s)):])
}

func (c *conversion) messagesTool(tool value) {
	if kind := tool.Get("type").Text(); kind != "" && kind != "custom" {
		c.refuseType(tool, "a tool with an input_schema")
	}
	c.addTool(c.need(tool, "name"), textOf(tool.Get("description")), cmp.Or(tool.Get("input_schema").Raw(), "{}"))
}

func (c *conversion) messagesToolChoice(choice value) {
	kind := choice.Get("type").Text()
	switch {
	case choice.IsNull(), len(c.tools) == 0 && (kind == "auto" || kind == "none"):
		return // servers refuse a choice among no tools
	case kind == "auto", kind == "none":
		c.setFrom("tool_choice", choice.Get("type"))
	case kind == "any":
		c.set("tool_choice", `"required"`)
	case kind == "tool":
		c.chooseTool(c.need(choice, "name"))
	default:
		c.refuseType(choice, "auto, any, tool or none")
	}
	if choice.Get("disable_parallel_tool_use").IsTrue() {
		c.set("parallel_tool_calls", "false")
	}
}

func (c *conversion) chooseTool(name text) {
	if c.NoNamedTool {
		c.set("tool_choice", `"required"`)
		return
	}
	c.set("tool_choice", `{"type":"function","function":{"name":`+name.quoted()+`}}`)
}

func (c *conversion) messagesMessage(from value) {
	role, content := from.Get("role").Text(), from.Get("content")
	if role != "user" && role != "assistant" && role != "system" {
		c.refuse(from, "role", "must be user, assistant or system.")
	}
	switch {
	case content.IsArray():
		c.messagesBlocks(escape(role), content)
	case content.IsString():
		c.messages = append(c.messages, plainMessage(text(role), textOf(content)))
	default:
		c.refuse(from, "content", "a string or an array of blocks is required.")
	}
}

func (c *conversion) messagesBlocks(role text, blocks value) {
	m, start := message{role: role}, len(c.messages)
	for block := range blocks.Children() {
		switch kind := block.Get("type").Text(); kind {
		case "thinking":
			if thought := c.need(block, "thinking"); thought != "" {
				m.reasoning = append(m.reasoning, thought)
			}
		case "redacted_thinking": // only its maker can read it
		case "tool_use":
			if role != "assistant" {
				c.refuse(block, "type", "only the assistant's messages can hold tool_use.")
			}
			m.calls = append(m.calls, call{c.need(block, "id"), c.need(block, "name"), c.toolInput(block.Get("input"))})
		case "tool_result":
			c.messages = append(c.messages, c.toolResult(block))
		case "tool_addition", "tool_removal":
			c.toolChange(&m, block.Get("tool"), kind == "tool_addition")
		default:
			c.messagesPart(&m, block)
		}
	}
	if len(m.parts)+len(m.calls)+len(m.reasoning) == 0 {
		return
	}
	// Results have to follow their calls at once.
	if role == "assistant" {
		c.messages = slices.Insert(c.messages, start, m)
	} else {
		c.messages = append(c.messages, m)
	}
}

func (c *conversion) toolInput(input value) text {
	switch {
	case input.IsNull():
		return "{}"
	case !input.IsObject():
		return invalidArguments(input)
	}
	return escape(string(appendCompact(make([]byte, 0, len(input.Raw())), input)))
}

// invalidArguments wraps arguments that the model once wrote and that are no JSON object.
// Engines parse those of earlier calls, and would refuse the conversation from there on.
func invalidArguments(arguments value) text {
	return escape(`{"invalid_json":` + string(appendCompact(nil, arguments)) + "}")
}

func (c *conversion) toolResult(block value) message {
	m, content := message{role: "tool", callID: c.need(block, "tool_use_id")}, block.Get("content")
	if block.Get("is_error").IsTrue() {
		m.add(textPart, "Error:")
	}
	if content.IsString() {
		m.add(textPart, textOf(content))
	} else {
		for inner := range c.list(block, "content").Children() {
			switch inner.Get("type").Text() {
			case "tool_reference":
				m.add(textPart, toolNotice(c.need(inner, "tool_name"), true))
			default:
				c.messagesPart(&m, inner)
			}
		}
	}
	m.joined = m.onlyText()
	return m
}

// toolChange tells the model of a tool that came or went in mid-conversation.
func (c *conversion) toolChange(m *message, tool value, added bool) {
	switch kind := tool.Get("type").Text(); {
	case kind == "tool_reference":
		m.add(textPart, toolNotice(c.need(tool, "name"), added))
	case kind == "tool_definition" && tool.Get("definition") != nil:
		c.messagesTool(tool.Get("definition"))
		m.add(textPart, toolNotice(textOf(tool.Get("definition").Get("name")), added))
	default:
		c.refuseType(tool, "tool_reference or tool_definition")
	}
}

func toolNotice(name text, available bool) text {
	if available {
		return "The tool " + name + " is now available."
	}
	return "The tool " + name + " is no longer available."
}

// messagesPart adds a block of content: a text, an image or a document.
func (c *conversion) messagesPart(m *message, block value) {
	kind, source := block.Get("type").Text(), block.Get("source")
	switch from := source.Get("type").Text(); {
	case kind == "text":
		m.add(textPart, c.need(block, "text"))
	case kind == "image" && from == "base64":
		m.add(imagePart, "data:"+cmp.Or(textOf(source.Get("media_type")), "image/jpeg")+";base64,"+c.need(source, "data"))
	case kind == "image" && from == "url":
		m.add(imagePart, c.need(source, "url"))
	case kind == "image":
		c.refuse(block, "source", "an image must be given as base64 or by its url.")
	case kind == "document" && from == "text":
		m.add(textPart, textOf(block.Get("title")))
		m.add(textPart, textOf(block.Get("context")))
		m.add(textPart, c.need(source, "data"))
	case kind == "document":
		c.refuse(block, "source", "this engine has only chat completions, which take a document only as plain text. Send its text, or its pages as images.")
	default:
		c.refuseType(block, "text, image, document, thinking, tool_use or tool_result")
	}
}
