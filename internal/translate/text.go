package translate

import (
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"rekindle/internal/jsontree"
)

// text is the inside of a JSON string, still escaped. Texts can be joined and written out without being decoded.
type text string

// textOf is empty for anything but a string.
func textOf(v value) text {
	if !v.IsString() {
		return ""
	}
	return text(v.Raw()[1 : len(v.Raw())-1])
}

func (t text) quoted() string { return `"` + string(t) + `"` }

// begins allows for white space before the mark, and for escapes within it: Go's and .NET's clients write < as \u003c.
func (t text) begins(mark string) bool {
	start := t[:min(len(t), 2*escapeBytes*len(mark))]
	return strings.HasPrefix(strings.TrimSpace(gjson.Parse(start.quoted()).Str), mark)
}

func (t text) clone() text { return text(strings.Clone(string(t))) }

// escape escapes only what JSON requires.
func escape(s string) text {
	var b strings.Builder
	done := 0
	for i := range len(s) {
		c := s[i]
		if c >= ' ' && c != '"' && c != '\\' {
			continue
		}
		if done == 0 {
			b.Grow(len(s) + len(s)/4 + 8)
		}
		b.WriteString(s[done:i])
		b.WriteString(escapes[c])
		done = i + 1
	}
	if done == 0 {
		return text(s)
	}
	b.WriteString(s[done:])
	return text(b.String())
}

var escapes = func() (table ['\\' + 1]string) {
	const digits = "0123456789abcdef"
	for c := range ' ' {
		table[c] = `\u00` + string(digits[c>>4]) + string(digits[c&15])
	}
	table['"'], table['\\'], table['\b'], table['\f'], table['\n'], table['\r'], table['\t'] = `\"`, `\\`, `\b`, `\f`, `\n`, `\r`, `\t`
	return table
}()

// appendCompact writes a value in one spelling, whatever the client's was, because some templates print a
// call's arguments as they come.
func appendCompact(out []byte, v value) []byte {
	raw := v.Raw()
	switch {
	case v.IsString():
		return append(append(append(out, '"'), escape(v.Text())...), '"')
	case v.IsObject(), v.IsArray():
		out = append(out, raw[0])
		start := len(out)
		for inner := range v.Children() {
			if len(out) > start {
				out = append(out, ',')
			}
			if v.IsObject() {
				out = append(append(append(out, '"'), escape(inner.Key())...), `":`...)
			}
			out = appendCompact(out, inner)
		}
		return append(out, raw[len(raw)-1])
	}
	return append(out, raw...)
}

// without returns an object with one member left out.
func without(object value, key string) string {
	var members []string
	for member := range object.Children() {
		if member.Key() != key {
			members = append(members, escape(member.Key()).quoted()+":"+member.Raw())
		}
	}
	return "{" + strings.Join(members, ",") + "}"
}

func number(n int64) string { return strconv.FormatInt(n, 10) }

// oneLine fits valid JSON into an event. Its strings hold no line ends, so any that it has are white space.
var oneLine = strings.NewReplacer("\n", " ", "\r", " ").Replace

func isObject(json string) bool {
	scanner := jsontree.NewScanner()
	defer scanner.Release()
	_, err := scanner.Scan([]byte(json))
	return err == nil
}

// objectOrString gives a call's arguments where an API wants an object. Those that are none go as the model wrote them, in a string.
func objectOrString(arguments string) string {
	switch {
	case arguments == "":
		return "{}"
	case isObject(arguments):
		return oneLine(strings.ToValidUTF8(arguments, "\uFFFD"))
	}
	return quote(arguments)
}
