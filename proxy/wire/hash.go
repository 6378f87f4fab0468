package wire

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"rekindle/cache"
)

// The hash follows what a chat template would see, not how the JSON was spelled:
// white space, escapes, the order of a message's fields, null fields and a text
// given as a string or as one block all leave it unchanged. The order of keys in
// a tool's schema does count, because templates print it as it came.

// mediaWeight stands in for an image's length, which says nothing of its tokens.
var mediaWeight = strings.Repeat(" ", 1024)

func (r *Request) hash(tenant string, fields object) {
	c := cache.NewCutter(tenant, r.Salt, r.Model)
	for _, name := range r.Format.options {
		if option := fields.get(name); option.Type != gjson.Null {
			c.Mark(name)
			hashValue(c, option, "")
			r.Options = append(r.Options, name, option.Raw)
		}
	}
	for i := range r.Parts {
		p := &r.Parts[i]
		if p.Kind == Tools {
			hashValue(c, p.Value, "")
		} else {
			hashContent(c, p.Value)
		}
		p.End = c.Cut()
	}
	r.Cuts = c.Cuts()
}

// hashContent takes a message, a block of content, a list of blocks or a string.
func hashContent(c *cache.Cutter, value gjson.Result) {
	switch {
	case value.IsArray():
		first := true
		value.ForEach(func(_, block gjson.Result) bool {
			if !first {
				c.Mark(",")
			}
			first = false
			hashContent(c, block)
			return true
		})
	case value.IsObject():
		hashBlock(c, membersOf(value, make(object, 0, 6)))
	default:
		hashValue(c, value, "")
	}
}

func hashBlock(c *cache.Cutter, block object) {
	kind := block.get("type").Str
	if kind == "text" || kind == "input_text" || kind == "output_text" {
		c.Text(block.get("text").Str)
		return
	}
	if role := block.get("role").Str; role != "" {
		c.Mark(role)
	}
	slices.SortStableFunc(block, func(a, b member) int { return strings.Compare(a.key, b.key) })
	for _, m := range block {
		switch {
		case m.value.Type == gjson.Null, m.key == "role", m.key == "cache_control", m.key == "status", m.key == "type" && kind == "message":
		case m.key == "content", m.key == "tool_calls", m.key == "function":
			hashContent(c, m.value)
		default:
			c.Mark(m.key)
			hashValue(c, m.value, m.key)
		}
	}
}

func hashValue(c *cache.Cutter, value gjson.Result, key string) {
	switch value.Type {
	case gjson.String:
		if len(value.Str) > len(mediaWeight) && (key == "data" || key != "" && strings.HasPrefix(value.Str, "data:")) {
			c.Mark(value.Str)
			c.Text(mediaWeight)
		} else {
			c.Text(value.Str)
		}
	case gjson.JSON:
		c.Mark(value.Raw[:1])
		value.ForEach(func(key, inner gjson.Result) bool {
			if key.Str != "cache_control" {
				c.Text(key.Str)
				c.Mark(":")
				hashValue(c, inner, key.Str)
			}
			return true
		})
		c.Mark("}")
	default:
		c.Text(value.Raw)
	}
}
