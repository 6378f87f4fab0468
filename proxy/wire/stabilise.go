package wire

import (
	"bytes"
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"rekindle/internal/jsontree"
)

// billingHeader begins a line that Claude Code puts first in its system prompt, and changes.
const billingHeader = "x-anthropic-billing-header:"

// billingFields matches that line as far as it is made of whole fields. It holds nothing that JSON escapes.
var billingFields = regexp.MustCompile(`^` + billingHeader + `(?: *\w+=[\w.:/+=-]*;)+ *`)

// mayHaveBillingHeader spares most bodies a second scan. It allows for a header in capitals.
func mayHaveBillingHeader(body []byte) bool {
	return bytes.Contains(body, []byte(billingHeader)) || bytes.Contains(body, []byte("X-A"))
}

// Stabilisers edit a prompt so that its start stays the same from one request
// to the next. The zero value edits nothing.
type Stabilisers struct {
	DropBillingHeader bool     `toml:"drop_billing_header"`
	DropLines         []string `toml:"drop_lines"` // the beginnings of lines of the system prompt
	SortTools         bool     `toml:"sort_tools"`
}

// counting lists the routes that count a prompt's tokens, which must see the prompt that would be run.
var counting = map[string]*Format{
	"/v1/messages/count_tokens": Messages, "/v1/responses/input_tokens": Responses, "/v1/chat/completions/input_tokens": Chat,
}

// splice replaces one JSON value of a body.
type splice struct {
	value value
	with  string
}

// Apply returns the body of a request to path, stabilised. All other bytes stay
// as they are, and so does a body that is not valid JSON.
func (s Stabilisers) Apply(path string, body []byte) []byte {
	if !s.SortTools && len(s.DropLines) == 0 && (!s.DropBillingHeader || !mayHaveBillingHeader(body)) {
		return body
	}
	return spliced(path, body, s.splices)
}

func (s Stabilisers) splices(f *Format, parts []Part) (splices []splice) {
	for _, p := range parts {
		var change splice
		switch {
		case p.Kind == Tools && s.SortTools:
			change = splice{p.value, sortedTools(p.value)}
		case p.Kind == System:
			change = splice{p.value, s.content(p.value)}
		case f == Completions && p.value.IsString():
			change = splice{p.value, s.text(p.value.Raw(), true)}
		case p.Kind == Message && roleOf(p.value) == SystemRole:
			change = splice{p.value.Get("content"), s.content(p.value.Get("content"))}
		}
		if change.with != change.value.Raw() {
			splices = append(splices, change)
		}
	}
	return splices
}

// spliced returns the body of a request to path, with the changes that choose makes to its prompt's parts.
func spliced(path string, body []byte, choose func(*Format, []Part) []splice) []byte {
	f := counting[path]
	if i := slices.IndexFunc(Formats, func(f *Format) bool { return f.Path == path }); i >= 0 {
		f = Formats[i]
	}
	text := bytes.TrimLeft(bytes.TrimPrefix(body, []byte("\uFEFF")), " \t\r\n")
	if f == nil {
		return body
	}
	scanner := jsontree.NewScanner()
	defer scanner.Release()
	fields, err := scanner.Scan(text)
	if err != nil {
		return body
	}
	splices := choose(f, f.parts(fields))
	if splices == nil {
		return body
	}
	slices.SortFunc(splices, func(a, b splice) int { return a.value.OffsetIn(view(text)) - b.value.OffsetIn(view(text)) })
	out, done := make([]byte, 0, len(text)), 0
	for _, change := range splices {
		at := change.value.OffsetIn(view(text))
		out = append(append(out, text[done:at]...), change.with...)
		done = at + len(change.value.Raw())
	}
	return append(out, text[done:]...)
}

func sortedTools(list value) string {
	type tool struct{ name, raw string }
	var tools []tool
	for t := range list.Children() {
		name := cmp.Or(t.Get("name").Text(), t.Get("function").Get("name").Text(), t.Get("custom").Get("name").Text(), t.Get("type").Text())
		tools = append(tools, tool{name, t.Raw()})
	}
	order := func(a, b tool) int { return cmp.Or(cmp.Compare(a.name, b.name), cmp.Compare(a.raw, b.raw)) }
	if slices.IsSortedFunc(tools, order) {
		return list.Raw()
	}
	slices.SortFunc(tools, order)
	raws := make([]string, len(tools))
	for i, t := range tools {
		raws[i] = t.raw
	}
	return "[" + strings.Join(raws, ",") + "]"
}

// content drops lines from a string or a list of blocks. A block that they emptied goes too, as some engines refuse one.
func (s Stabilisers) content(content value) string {
	if content.IsString() {
		return s.text(content.Raw(), false)
	}
	if !content.IsArray() {
		return content.Raw()
	}
	var kept []string
	changed := false
	for block := range content.Children() {
		raw := block.Raw()
		if text := block.Get("text"); text.IsString() {
			if edited := s.text(text.Raw(), false); edited != text.Raw() {
				changed = true
				if edited == `""` {
					continue
				}
				at := text.OffsetIn(raw)
				raw = raw[:at] + edited + raw[at+len(text.Raw()):]
			}
		}
		kept = append(kept, raw)
	}
	switch {
	case !changed:
		return content.Raw()
	case kept == nil:
		return `""`
	}
	return "[" + strings.Join(kept, ",") + "]"
}

// text drops lines from a JSON string without re-encoding the others. With
// leading, it stops at the first line that stays: the rest is the user's text.
func (s Stabilisers) text(quoted string, leading bool) string {
	var out strings.Builder
	out.WriteByte('"')
	rest := quoted[1 : len(quoted)-1]
	for rest != "" {
		line := rest[:escapedLineEnd(rest)]
		decoded := gjson.Parse(`"` + line + `"`).Str
		if fields := billingFields.FindString(line); s.DropBillingHeader && fields != "" && strings.TrimSpace(decoded[min(len(fields), len(decoded)):]) != "" {
			rest = rest[len(fields):] // a client has joined its blocks, so the prompt begins on this very line
			continue
		}
		kept := s.withoutLabels(decoded)
		if kept != "" && kept != decoded {
			rest = rest[escapedLength(line, len(decoded)-len(kept)):]
			continue
		}
		if kept != "" && (!s.DropBillingHeader || !IsBillingHeader(decoded)) {
			if leading {
				break
			}
			out.WriteString(line)
		}
		rest = rest[len(line):]
	}
	return out.String() + rest + `"`
}

// escapedLineEnd is the length of the first line within a JSON string, with its line feed.
func escapedLineEnd(s string) int {
	for i := 0; i < len(s); i++ {
		if s[i] != '\\' {
			continue
		}
		for _, feed := range []string{`\n`, `\u000a`, `\u000A`} {
			if strings.HasPrefix(s[i:], feed) {
				return i + len(feed)
			}
		}
		i++
	}
	return len(s)
}

// IsBillingHeader reports whether DropBillingHeader would drop a line.
func IsBillingHeader(line string) bool { return begins(line, billingHeader) }

// begins ignores indentation and letter case.
func begins(line, start string) bool {
	line = strings.TrimLeft(line, " \t")
	return start != "" && len(line) >= len(start) && strings.EqualFold(line[:len(start)], start)
}
