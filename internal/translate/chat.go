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
	reasoning []text
	calls     []call
	callID    text // of a tool's result
	// besideResults marks the rest of a message that held tools' results.
	besideResults bool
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
	return message{role: role, parts: []part{{textPart, content}}}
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
	if m.onlyText() {
		b.put(`,"content":"`)
		for i, p := range m.parts {
			if i > 0 && !m.isAssistant() { // the assistant's parts are pieces of what it wrote
				b.put(`\n\n`)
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
