package jsontree

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
)

// Field is a member of an object. Its Key needs no escaping, and its Value is anything that json.Marshal takes.
type Field struct {
	Key   string
	Value any
}

// Append returns a copy of an object with these fields at its end, in place of any of the same names. All else keeps
// its bytes. Engines take the last of a repeated key, so the fields hold whatever the object has. What is no object stays as it is.
func Append(object []byte, fields ...Field) []byte {
	if trimmed := bytes.TrimSpace(object); !bytes.HasPrefix(trimmed, []byte("{")) || !bytes.HasSuffix(trimmed, []byte("}")) {
		return object
	}
	var tail []byte
	for _, f := range fields {
		name := `"` + f.Key + `"`
		// Searching for the name is much quicker than reading a long prompt.
		if bytes.Contains(object, []byte(name)) && gjson.GetBytes(object, f.Key).Exists() {
			if without, err := sjson.DeleteBytes(object, f.Key); err == nil {
				object = without
			}
		}
		value, err := json.Marshal(f.Value)
		if err != nil {
			value = []byte("null")
		}
		tail = append(append(tail, ","+name+":"...), value...)
	}
	front := object[:bytes.LastIndexByte(object, '}')]
	if len(tail) > 0 && len(bytes.TrimSpace(front)) == 1 {
		tail = tail[1:]
	}
	return slices.Concat(front, tail, []byte("}"))
}

// Unambiguous returns v's text with no key repeated in any object, and no plain key spelled with escapes, so that every
// JSON reader sees the same in it. A repeated key keeps its first place and its last value, as it does in the engines'
// parsers. changed is false if the text was so already.
func (v Value) Unambiguous() (text string, changed bool) {
	if !v.isAmbiguous() {
		return v.Raw(), false
	}
	var out strings.Builder
	out.Grow(len(v.Raw()))
	v.writeUnambiguous(&out)
	return out.String(), true
}

func (v Value) isAmbiguous() bool {
	var keys []string
	for i := range v {
		object := v[i : i+int(v[i].size)]
		if !object.IsObject() {
			continue
		}
		keys = keys[:0]
		from := 0
		for member := range object.Children() {
			at := member.OffsetIn(object.Raw())
			if strings.Contains(object.Raw()[from:at], `\`) && isPlainKey(member.Key()) {
				return true
			}
			keys, from = append(keys, member.Key()), at+len(member.Raw())
		}
		if slices.Sort(keys); len(slices.Compact(keys)) < len(keys) {
			return true
		}
	}
	return false
}

// isPlainKey reports whether a key could be the name of an API's field.
func isPlainKey(key string) bool {
	return !strings.ContainsFunc(key, func(c rune) bool {
		return c != '_' && (c < '0' || c > '9') && (c|0x20 < 'a' || c|0x20 > 'z')
	})
}

func (v Value) writeUnambiguous(out *strings.Builder) {
	if !v.IsObject() && !v.IsArray() {
		out.WriteString(v.Raw())
		return
	}
	whole, last := v.Raw(), map[string]Value{}
	for member := range v.Children() {
		last[member.Key()] = member
	}
	out.WriteByte(whole[0])
	from, comma := 1, ""
	for child := range v.Children() {
		at := child.OffsetIn(whole)
		name := strings.Trim(whole[from:at], ", \t\r\n") // with its colon; an array's element has none
		from = at + len(child.Raw())
		if v.IsObject() {
			key := child.Key()
			if child = last[key]; child == nil {
				continue
			}
			if delete(last, key); isPlainKey(key) {
				name = `"` + key + `":`
			}
		}
		out.WriteString(comma + name)
		child.writeUnambiguous(out)
		comma = ","
	}
	out.WriteByte(whole[len(whole)-1])
}
