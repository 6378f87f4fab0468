package translate

import "strings"

func (c *conversion) fromResponses() {
	r := c.request
	c.responsesOptions()
	if instructions := r.Get("instructions"); instructions != nil {
		if !instructions.IsNull() {
			c.need(r, "instructions")
		}
		c.messages = append(c.messages, plainMessage("system", textOf(instructions)))
	}
	c.responsesTools(c.list(r, "tools"), "")
	switch input := r.Get("input"); {
	case input.IsString():
		c.messages = append(c.messages, plainMessage("user", textOf(input)))
	case input.IsArray():
		for item := range input.Children() {
			c.responsesItem(item)
		}
	default:
		c.refuse(r, "input", "a string or an array of items is required.")
	}
	c.responsesToolChoice(r.Get("tool_choice"))
}

// responsesFields are the top-level fields of Responses that chat lacks, or has in another form.
var responsesFields = []string{
	"input", "instructions", "max_output_tokens", "max_tool_calls", "parallel_tool_calls", "reasoning", "text", "include", "store",
	"metadata", "client_metadata", "truncation", "top_logprobs", "service_tier", "safety_identifier", "context_management",
	"conversation", "prompt", "previous_response_id", "background",
}

func (c *conversion) responsesOptions() {
	r := c.request
	c.refuseAny("conversation", "prompt", "previous_response_id", "background")
	c.copyExtensions(responsesFields)
	c.setFrom("max_tokens", r.Get("max_output_tokens"))
	c.setFrom("reasoning_effort", r.Get("reasoning").Get("effort"))
	switch format := r.Get("text").Get("format"); format.Get("type").Text() {
	case "", "text":
	case "json_object":
		c.setFrom("response_format", format)
	case "json_schema":
		c.set("response_format", `{"type":"json_schema","json_schema":`+without(format, "type")+"}")
	default:
		c.refuseType(format, "text, json_object or json_schema")
	}
}

func (c *conversion) responsesItem(item value) {
	kind := item.Get("type").Text()
	switch {
	case kind == "" || kind == "message":
		c.responsesMessage(item)
	case kind == "reasoning":
		c.reasoningItem(item)
	case kind == "function_call":
		c.need(item, "arguments")
		c.addCall(item, c.need(item, "name"), c.callArguments(item.Get("arguments")))
	case kind == "function_call_output", kind == "custom_tool_call_output":
		output := item.Get("output")
		m := message{role: "tool", callID: c.need(item, "call_id"), joined: output.IsString()}
		c.responsesParts(&m, item, "output")
		c.messages = append(c.messages, m)
	case kind == "custom_tool_call":
		c.need(item, "input")
		c.addCall(item, c.need(item, "name"), escape(`{"input":`+escape(item.Get("input").Text()).quoted()+"}"))
	case kind == "tool_search_call":
		c.addCall(item, searchName, c.toolInput(item.Get("arguments")))
	case kind == "tool_search_output":
		c.searchResult(item)
	case kind == "additional_tools":
		c.responsesTools(c.list(item, "tools"), "")
	default:
		c.refuseType(item, "message, reasoning, function_call, custom_tool_call or the output of such a call")
	}
}

// assistant returns the assistant's message that an item belongs to. Items in a row are one message.
func (c *conversion) assistant() *message {
	if n := len(c.messages); n == 0 || c.messages[n-1].role != "assistant" {
		c.messages = append(c.messages, message{role: "assistant"})
	}
	return &c.messages[len(c.messages)-1]
}

func (c *conversion) responsesMessage(item value) {
	switch role := item.Get("role").Text(); role {
	case "assistant":
		c.responsesParts(c.assistant(), item, "content")
	case "user", "system", "developer":
		m := message{role: text(role)}
		c.responsesParts(&m, item, "content")
		c.messages = append(c.messages, m)
	default:
		c.refuse(item, "role", "must be user, assistant, system or developer.")
	}
}

func (c *conversion) responsesParts(m *message, item value, key string) {
	content := item.Get(key)
	if content.IsString() {
		m.add(textPart, textOf(content))
		return
	}
	if !content.IsArray() {
		c.refuse(item, key, "a string or an array of parts is required.")
		return
	}
	for p := range content.Children() {
		switch kind := p.Get("type").Text(); {
		case kind == "input_text", kind == "output_text", kind == "text":
			m.add(textPart, c.need(p, "text"))
		case kind == "refusal":
			m.add(textPart, c.need(p, "refusal"))
		case kind == "input_image":
			m.add(imagePart, c.need(p, "image_url"))
		default:
			c.refuseType(p, "input_text, input_image, output_text or refusal")
		}
	}
}

// reasoningItem takes the reasoning's text, or else its summary. Only its maker can read encrypted_content.
func (c *conversion) reasoningItem(item value) {
	var thoughts []text
	for _, key := range []string{"content", "summary"} {
		for p := range c.list(item, key).Children() {
			thoughts = append(thoughts, c.need(p, "text"))
		}
		if len(thoughts) > 0 {
			break
		}
	}
	if len(thoughts) == 0 {
		return
	}
	m := c.assistant()
	m.reasoning = append(m.reasoning, thoughts...)
}

func (c *conversion) addCall(item value, name, arguments text) {
	name = qualified(textOf(item.Get("namespace")), name)
	m := c.assistant()
	m.calls = append(m.calls, call{c.need(item, "call_id"), name, arguments})
}

func (c *conversion) callArguments(arguments value) text {
	switch {
	case isObject(arguments.Text()):
		return textOf(arguments)
	case strings.TrimSpace(arguments.Text()) == "":
		return "{}"
	}
	return invalidArguments(arguments)
}
