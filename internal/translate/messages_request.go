package translate

import (
	"cmp"
	"slices"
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
	c.readEntries(c.list(r, "messages"), c.messagesMessage)
	c.messagesToolChoice(r.Get("tool_choice"))
	// The reply is to go on from an assistant's text that ends the request.
	if n := len(c.messages); n > 0 && c.messages[n-1].role == "assistant" && len(c.messages[n-1].calls) == 0 {
		c.set("continue_final_message", "true")
		c.set("add_generation_prompt", "false")
	}
}

// messagesFields are the top-level fields of Messages that chat lacks, or has in another form.
var messagesFields = []string{
	"system", "max_tokens", "stop_sequences", "thinking", "output_config", "output_format", "metadata", "context_management",
	"cache_control", "service_tier", "inference_geo", "speed", "mcp_servers", "container",
}

func (c *conversion) messagesOptions() {
	r := c.request
	c.setEffort(r.Get("output_config").Get("effort"))
	c.refuseAny("mcp_servers", "container")
	c.copyExtensions(messagesFields)
	c.setReplyLimit("max_tokens")
	c.setFrom("stop", c.list(r, "stop_sequences"))
	switch r.Get("thinking").Get("type").Text() {
	case "enabled":
		c.enableThinking("true")
		if c.ThinkingBudget != "" {
			c.setFrom(c.ThinkingBudget, r.Get("thinking").Get("budget_tokens"))
		}
	case "adaptive":
		c.enableThinking("true")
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
	system, m := c.request.Get("system"), message{role: "system"}
	switch {
	case system.IsNull():
		return
	case system.IsString():
		m.add(textPart, textOf(system))
	default:
		for block := range c.list(c.request, "system").Children() {
			if block.Get("type").Text() != "text" {
				c.refuseType(block, "text")
				continue
			}
			m.add(textPart, c.need(block, "text"))
		}
	}
	c.messages = append(c.messages, m)
}

func (c *conversion) messagesTool(tool value) {
	if kind := tool.Get("type").Text(); kind != "" && kind != "custom" && tool.Get("input_schema") == nil {
		c.hostedTool(tool, "a tool with an input_schema")
		return
	}
	c.addTool(c.need(tool, "name"), textOf(tool.Get("description")), cmp.Or(tool.Get("input_schema").Raw(), noParameters))
}

func (c *conversion) messagesToolChoice(choice value) {
	kind := choice.Get("type").Text()
	switch {
	case choice.IsNull(), len(c.tools) == 0 && (kind == "auto" || kind == "none"):
		return // servers refuse a choice among no tools
	case kind == "auto", kind == "none":
		c.setFrom("tool_choice", choice.Get("type"))
	case len(c.tools) == 0 && c.leftOut > 0 && (kind == "any" || kind == "tool"):
		c.refuse(choice, "", noToolToCall)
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
	m.besideResults = len(c.messages) > start
	if len(m.parts)+len(m.calls)+len(m.reasoning) == 0 {
		return
	}
	if role == "assistant" { // results follow their calls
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
	m := message{role: "tool", callID: c.need(block, "tool_use_id")}
	if block.Get("is_error").IsTrue() {
		m.add(textPart, "Error:")
	}
	c.messagesContent(&m, block)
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
		c.leaveOutType(m, tool, "tool_reference or tool_definition")
	}
}

func toolNotice(name text, available bool) text {
	if available {
		return "The tool " + name + " is now available."
	}
	return "The tool " + name + " is no longer available."
}

// messagesPart adds a block of content.
func (c *conversion) messagesPart(m *message, block value) {
	kind, source := block.Get("type").Text(), block.Get("source")
	switch from := source.Get("type").Text(); {
	case kind == "text":
		m.add(textPart, c.need(block, "text"))
	case kind == "image" && from == "base64":
		c.addImage(m, block, "source", "data:"+cmp.Or(textOf(source.Get("media_type")), "image/jpeg")+";base64,"+c.need(source, "data"))
	case kind == "image" && from == "url":
		c.addImage(m, block, "source", c.need(source, "url"))
	case kind == "image":
		c.leaveOut(m, block, "source", "an uploaded image", "Send it as base64 or by its url.")
	case kind == "document" && (from == "text" || from == "content"):
		m.add(textPart, textOf(block.Get("title")))
		m.add(textPart, textOf(block.Get("context")))
		if from == "text" {
			m.add(textPart, c.need(source, "data"))
		}
		c.messagesContent(m, source)
	case kind == "document":
		c.leaveOutFile(m, block, "source")
	case kind == "search_result":
		m.add(textPart, textOf(block.Get("title")))
		m.add(textPart, textOf(source))
		c.messagesContent(m, block)
	case kind == "compaction" && block.Get("content").IsString(): // a summary of the conversation before it
		c.messagesContent(m, block)
	case kind == "tool_reference":
		m.add(textPart, toolNotice(c.need(block, "tool_name"), true))
	default:
		c.leaveOutType(m, block, "text, image, document, thinking, tool_use or tool_result")
	}
}

// messagesContent adds what a block holds within it: a string, or more blocks.
func (c *conversion) messagesContent(m *message, block value) {
	if content := block.Get("content"); content.IsString() {
		m.add(textPart, textOf(content))
		return
	}
	for inner := range c.list(block, "content").Children() {
		c.messagesPart(m, inner)
	}
}
