package wire

import (
	"strings"

	"rekindle/cache"
)

// The hash follows what a chat template would see, not how the JSON was spelled:
// white space, escapes, the order of a message's fields, null fields and a text
// given as a string or as one block all leave it unchanged. The order of keys in
// a tool's schema does count, because templates print it as it came.

// mediaWeight stands in for an image's length, which says nothing of its tokens.
var mediaWeight = strings.Repeat(" ", 1024)

func (r *Request) hash(tenant string, fields value) {
	c := cache.NewCutter(tenant, r.Salt, r.Model)
	for _, name := range r.Format.options {
		if option := fields.get(name); !option.isNull() {
			c.Mark(name)
			hashValue(c, option, "")
			r.Options = append(r.Options, name, option.raw())
		}
	}
	for i := range r.Parts {
		p := &r.Parts[i]
		if p.Kind == Tools {
			hashValue(c, p.value, "")
		} else {
			hashContent(c, p.value)
		}
		p.End = c.Cut()
	}
	r.Cuts = c.Cuts()
}

// hashContent takes a message, a block of content, a list of blocks or a string.
func hashContent(c *cache.Cutter, content value) {
	switch {
	case content.isArray():
		first := true
		for block := range content.children() {
			if !first {
				c.Mark(",")
			}
			first = false
			hashContent(c, block)
		}
	case content.isObject():
		hashBlock(c, content)
	default:
		hashValue(c, content, "")
	}
}

func hashBlock(c *cache.Cutter, block value) {
	kind := block.get("type").text()
	if kind == "text" || kind == "input_text" || kind == "output_text" {
		c.Text(block.get("text").text())
		return
	}
	if role := block.get("role").text(); role != "" {
		c.Mark(role)
	}
	for _, member := range block.sorted(make([]value, 0, 6)) {
		switch key := member.key(); {
		case member.isNull(), key == "role", key == "cache_control", key == "status", key == "type" && kind == "message":
		case key == "id" && isItem(block):
		case key == "content", key == "tool_calls", key == "function":
			hashContent(c, member)
		default:
			c.Mark(key)
			hashValue(c, member, key)
		}
	}
}

// isItem reports whether a block is an item of a conversation, whose id no template prints. Codex makes new ones for each session.
func isItem(block value) bool {
	return block.get("role").text() != "" || block.get("call_id").text() != "" || block.get("type").text() == "reasoning"
}

func hashValue(c *cache.Cutter, v value, key string) {
	switch text := v.text(); {
	case len(text) > len(mediaWeight) && (key == "data" || key != "" && strings.HasPrefix(text, "data:")):
		c.Mark(text)
		c.Text(mediaWeight)
	case v.isString():
		c.Text(text)
	case v.isObject(), v.isArray():
		c.Mark(v.raw()[:1])
		for inner := range v.children() {
			if inner.key() != "cache_control" {
				c.Text(inner.key())
				c.Mark(":")
				hashValue(c, inner, inner.key())
			}
		}
		c.Mark("}")
	default:
		c.Text(v.raw())
	}
}
