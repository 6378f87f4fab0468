package translate

import "slices"

// chat is a chat completions request.
type chat struct {
	messages []message
	tools    []string          // JSON
	toolAt   map[text]int      // by name
	fields   map[string]string // the JSON of the other fields
	order    []string          // of those
}

type message struct {
	role      text
	parts     []part
	joined    bool // the content goes out as one string
	separator text // between the parts, if so
	reasoning []text
	calls     []call
	callID    text // of a tool's result
}

type part struct {
	kind partKind
	text text // or an image's URL
}

type partKind uint8

const (
	textPart partKind = iota
	imagePart
)

var partShapes = [...]struct{ before, after string }{
	textPart:  {`{"type":"text","text":"`, `"}`},
	imagePart: {`{"type":"image_url","image_url":{"url":"`, `"}}`},
}

type call struct{ id, name, arguments text }

func (m *message) add(kind partKind, t text) { m.parts = append(m.parts, part{kind, t}) }

func (m *message) onlyText() bool {
	return !slices.ContainsFunc(m.parts, func(p part) bool { return p.kind != textPart })
}

func plainMessage(role, content text) message {
	return message{role: role, parts: []part{{textPart, content}}, joined: true}
}

func (c *chat) set(key, json string) {
	if c.fields[key] == "" {
		c.order = append(c.order, key)
	}
	c.fields[key] = json
}

// setFrom leaves a null out: mlx-lm refuses one where it expects a number.
func (c *chat) setFrom(key string, v value) {
	if !v.IsNull() {
		c.set(key, v.Raw())
	}
}

// addTool leaves a tool that is defined again in its place.
func (c *chat) addTool(name, description text, parameters string) {
	at, known := c.toolAt[name]
	if !known {
		at, c.tools = len(c.tools), append(c.tools, "")
		c.toolAt[name] = at
	}
	c.tools[at] = `{"type":"function","function":{"name":"` + string(name) + `","description":"` + string(description) +
		`","parameters":` + parameters + `}}`
}

// buffer builds JSON from pieces that are JSON already.
type buffer []byte

func (b *buffer) put(pieces ...string) {
	for _, piece := range pieces {
		*b = append(*b, piece...)
	}
}

// comma goes before each element or member but the first.
func (b *buffer) comma() {
	if last := (*b)[len(*b)-1]; last != '[' && last != '{' {
		*b = append(*b, ',')
	}
}

func (c *chat) encode(sizeHint int) []byte {
	b := append(make(buffer, 0, sizeHint+sizeHint/8+256), '{')
	for _, key := range c.order {
		b.comma()
		b.put(`"`, string(escape(key)), `":`, c.fields[key])
	}
	if len(c.tools) > 0 {
		b.comma()
		b.put(`"tools":[`)
		for _, tool := range c.tools {
			b.comma()
			b.put(tool)
		}
		b.put("]")
	}
	b.comma()
	b.put(`"messages":[`)
	for i := range c.messages {
		b.comma()
		c.messages[i].encode(&b)
	}
	b.put("]")
	return append(b, '}')
}

func (m *message) encode(b *buffer) {
	b.put(`{"role":"`, string(m.role), `"`)
	if m.role == "tool" {
		b.put(`,"tool_call_id":"`, string(m.callID), `"`)
	}
	m.encodeContent(b)
	if len(m.reasoning) > 0 {
		b.put(`,"reasoning_content":"`)
		for _, thought := range m.reasoning {
			b.put(string(thought))
		}
		b.put(`"`)
	}
	if len(m.calls) > 0 {
		b.put(`,"tool_calls":[`)
		for _, c := range m.calls {
			b.comma()
			b.put(`{"id":"`, string(c.id), `","type":"function","function":{"name":"`, string(c.name), `","arguments":"`, string(c.arguments), `"}}`)
		}
		b.put("]")
	}
	b.put("}")
}

func (m *message) encodeContent(b *buffer) {
	if m.joined || len(m.parts) == 0 {
		b.put(`,"content":"`)
		for i, p := range m.parts {
			if i > 0 {
				b.put(string(m.separator))
			}
			b.put(string(p.text))
		}
		b.put(`"`)
		return
	}
	b.put(`,"content":[`)
	for _, p := range m.parts {
		b.comma()
		b.put(partShapes[p.kind].before, string(p.text), partShapes[p.kind].after)
	}
	b.put("]")
}

// portable rewrites messages into the form that every server and template takes: one system message,
// which comes first; no two messages in a row from the user or the assistant; nothing between calls and
// their results; texts as plain strings; and images only from the user.
func portable(messages []message) []message {
	out := make([]message, 0, len(messages))
	add := func(m message) {
		last := len(out) - 1
		switch {
		case m.role == "tool" && last > 0 && out[last].role == "user" && (out[last-1].role == "tool" || len(out[last-1].calls) > 0):
			out = slices.Insert(out, last, m)
		case last < 0 || m.role == "tool" || out[last].role != m.role:
			out = append(out, m)
		default:
			out[last].parts = append(out[last].parts, m.parts...)
			out[last].reasoning = append(out[last].reasoning, m.reasoning...)
			out[last].calls = append(out[last].calls, m.calls...)
		}
	}
	for _, m := range messages {
		var images []part // of a tool's result
		m.parts = slices.DeleteFunc(m.parts, func(p part) bool {
			moved := m.role == "tool" && p.kind == imagePart
			if moved {
				images = append(images, p)
			}
			return moved || p.text == ""
		})
		if m.role == "system" || m.role == "developer" {
			// Moving a later one to the front would change the start of the prompt.
			m.role = "user"
			if len(out) == 0 || out[len(out)-1].role == "system" {
				m.role = "system"
			}
		}
		if m.role != "system" || len(m.parts) > 0 {
			add(m)
		}
		if len(images) > 0 {
			add(message{role: "user", parts: images})
		}
	}
	for i := range out {
		m := &out[i]
		m.joined = m.onlyText()
		if m.role != "assistant" { // the assistant's parts are pieces of what it wrote
			m.separator = `\n\n`
		}
	}
	return out
}
