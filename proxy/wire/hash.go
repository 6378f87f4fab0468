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
	c := &hasher{PrefixHasher: cache.NewPrefixHasher(tenant, r.Salt, r.Model)}
	for _, name := range r.Format.options {
		if option := fields.Get(name); !option.IsNull() {
			c.Mark(name)
			hashValue(c, option, "")
			r.Options = append(r.Options, name, option.Raw())
		}
	}
	c.beginTurns(tenant, r.Salt)
	r.Turns = make([]uint64, len(r.Parts))
	for i := range r.Parts {
		p := &r.Parts[i]
		if p.Kind == Tools {
			hashValue(c, p.value, "")
		} else {
			hashContent(c, p.value)
		}
		p.End, r.Turns[i] = c.EndPart(), c.endTurn()
	}
	r.Cuts = c.Hashes()
}

// hashContent takes a message, a block of content, a list of blocks or a string.
func hashContent(c *hasher, content value) {
	switch {
	case content.IsArray():
		first := true
		for block := range content.Children() {
			if !first {
				c.Mark(",")
			}
			first = false
			hashContent(c, block)
		}
	case content.IsObject():
		hashBlock(c, content)
	default:
		hashValue(c, content, "")
	}
}

func hashBlock(c *hasher, block value) {
	kind := block.Get("type").Text()
	if kind == "text" || kind == "input_text" || kind == "output_text" {
		c.Text(block.Get("text").Text())
		return
	}
	if role := block.Get("role").Text(); role != "" {
		c.Mark(role)
	}
	for _, member := range block.Sorted(make([]value, 0, 6)) {
		switch key := member.Key(); {
		case member.IsNull(), key == "role", key == "cache_control", key == "status", key == "type" && kind == "message":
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
	return block.Get("role").Text() != "" || block.Get("call_id").Text() != "" || block.Get("type").Text() == "reasoning"
}

func hashValue(c *hasher, v value, key string) {
	switch text := v.Text(); {
	case len(text) > len(mediaWeight) && (key == "data" || key != "" && strings.HasPrefix(text, "data:")):
		c.Mark(text)
		c.Text(mediaWeight)
	case v.IsString():
		c.Text(text)
	case v.IsObject(), v.IsArray():
		c.Mark(v.Raw()[:1])
		for inner := range v.Children() {
			if inner.Key() != "cache_control" {
				c.Text(inner.Key())
				c.Mark(":")
				hashValue(c, inner, inner.Key())
			}
		}
		c.Mark("}")
	default:
		c.Text(v.Raw())
	}
}
