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
		c.readEntries(input, c.responsesItem)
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
	c.setReplyLimit("max_output_tokens")
	c.setEffort(r.Get("reasoning").Get("effort"))
	if c.OwnRoute && r.Get("truncation").Text() == "auto" {
		c.refuseAny("truncation")
	}
	if c.OwnRoute && strings.Contains(r.Get("include").Raw(), "logprobs") {
		c.refuseAny("include")
	}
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
	case isReference(item):
		c.lostItem(item)
	case kind == "" || kind == "message":
		c.responsesMessage(item)
	case kind == "reasoning":
		c.reasoningItem(item)
	case kind == "function_call":
		c.need(item, "arguments")
		c.addCall(item, c.need(item, "name"), c.callArguments(item.Get("arguments")))
	case kind == "function_call_output", kind == "custom_tool_call_output":
		m := message{role: "tool", callID: c.need(item, "call_id")}
		c.responsesParts(&m, item, "output")
		c.messages = append(c.messages, m)
	case kind == "custom_tool_call":
		c.need(item, "input")
		c.addCall(item, c.need(item, "name"), escape(`{"input":`+escape(item.Get("input").Text()).quoted()+"}"))
	case kind == "agent_message": // a task or a report from another of Codex's agents
		m := message{role: "user"}
		c.responsesParts(&m, item, "content")
		c.messages = append(c.messages, m)
	case kind == "tool_search_call" && !item.Get("call_id").IsString(): // the API's maker ran it
		c.note(c.assistant(), "a hosted search for tools")
	case kind == "tool_search_call":
		c.addCall(item, searchName, c.toolInput(item.Get("arguments")))
	case kind == "tool_search_output" && item.Get("call_id").IsString():
		c.searchResult(item)
	case kind == "tool_search_output", kind == "additional_tools":
		c.responsesTools(c.list(item, "tools"), "")
	default:
		c.foreignItem(item, kind)
	}
}

// foreignItem leaves out what another provider did or wrote for itself, such as a hosted search or a compaction.
func (c *conversion) foreignItem(item value, kind string) {
	m := message{role: "user"}
	if strings.HasSuffix(kind, "_call") {
		m.role = "assistant"
	}
	if strings.Contains(kind, "compaction") && !strings.HasSuffix(kind, "_trigger") { // it is history, even where it comes last
		c.note(&m, "another provider's summary of the conversation so far")
	} else {
		c.leaveOutType(&m, item, "message, reasoning, function_call, custom_tool_call or the output of such a call")
	}
	c.messages = append(c.messages, m)
}

// lostItem leaves out a reference that Resolve found no item for.
func (c *conversion) lostItem(item value) {
	m := message{role: "assistant"}
	c.leaveOut(&m, item, "id", "an earlier item that is no longer kept", `Send the item itself, as SDKs do with "store": false.`)
	if !strings.HasPrefix(item.Get("id").Text(), itemPrefixes[reasoningBlock]) { // most templates drop old reasoning anyway
		c.messages = append(c.messages, m)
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
		case kind == "input_image" && p.Get("image_url").IsString():
			c.addImage(m, p, "image_url", textOf(p.Get("image_url")))
		case kind == "input_image":
			c.leaveOut(m, p, "image_url", "an uploaded image", "Give it as an image_url.")
		case kind == "encrypted_content":
			c.encryptedPart(m, c.need(p, kind))
		case kind == "input_file":
			c.leaveOutFile(m, p, "type")
		default:
			c.leaveOutType(m, p, "input_text, input_image, output_text or refusal")
		}
	}
}

// encryptedPart takes what one of Codex's agents wrote for another. Only OpenAI encrypts that, as a Fernet token; other models' words are plain.
func (c *conversion) encryptedPart(m *message, content text) {
	if content.begins("gAAAAA") {
		c.note(m, "another provider's encrypted text")
		return
	}
	m.add(textPart, content)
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
