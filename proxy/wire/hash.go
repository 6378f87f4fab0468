package wire

import (
	"slices"
	"strings"

	"rekindle/cache"
)

// The hash follows what a chat template would see, not how the JSON was spelled:
// white space, escapes, the order of a message's fields, null fields and a text
// given as a string or as one block all leave it unchanged. The order of keys in
// a tool's schema does count, because templates print it as it came.
//
// Whatever else an engine might read is hashed: a field is left out only in the shapes that are known to be harmless.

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
		switch {
		case r.Format.native:
			c.Mark(p.value.Key())
			hashNative(c, p.value)
		case p.Kind == Tools:
			hashValue(c, p.value, "")
		case p.value.IsObject():
			hashBlock(c, p.value, isItem(p.value))
		default:
			hashContent(c, p.value)
		}
		p.End, r.Turns[i] = c.EndPart(), c.endTurn()
	}
	r.Hashes = c.Hashes()
}

// hashContent takes a block of content, a list of blocks or a string.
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
		hashBlock(c, content, false)
	default:
		hashValue(c, content, "")
	}
}

// hashBlock takes a message or a block of content.
func hashBlock(c *hasher, block value, skipID bool) {
	if isPlainText(block) {
		c.Text(block.Get("text").Text())
		return
	}
	if role := block.Get("role").Text(); role != "" {
		c.Mark(role)
	}
	members := block.Sorted(make([]value, 0, 6))
	for i, member := range members {
		switch key := member.Key(); {
		case i+1 < len(members) && members[i+1].Key() == key: // engines take the last
		case member.IsNull(), isAnnotation(member), key == "role" && member.IsString(), key == "type" && member.Text() == "message":
		case key == "id" && skipID:
		case key == "content", key == "tool_calls", key == "function":
			hashContent(c, member)
		default:
			c.Mark(key)
			hashValue(c, member, key)
		}
	}
}

// isPlainText reports whether a block is a text and nothing more, so that it is the same as a string.
func isPlainText(block value) bool {
	if kind := block.Get("type").Text(); kind != "text" && kind != "input_text" && kind != "output_text" {
		return false
	}
	for member := range block.Children() {
		switch member.Key() {
		case "type", "annotations", "citations", "logprobs", "parsed", "parsed_output", "id", "index": // what clients send back of a reply
		default:
			if isText := member.Key() == "text" && member.IsString(); !isText && !member.IsNull() && !isAnnotation(member) {
				return false
			}
		}
	}
	return true
}

// isAnnotation reports whether a member is a cache breakpoint or an item's status, and not a namesake in a schema or a tool's input.
func isAnnotation(member value) bool {
	switch member.Key() {
	case "cache_control":
		return member.IsNull() || member.IsObject() && (len(member) == 1 || member.Get("type").Text() == "ephemeral")
	case "status":
		return slices.Contains([]string{"completed", "in_progress", "incomplete"}, member.Text())
	}
	return false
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
			if inner.Key() != "cache_control" || !isAnnotation(inner) {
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
