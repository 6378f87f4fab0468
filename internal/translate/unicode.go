package translate

import (
	"bytes"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// This file deals with characters that have been cut in two. JSON writes those beyond U+FFFF as a pair of escapes.

const escapeBytes = len(`\u0000`)

// The halves of such a pair, by the third digit of their escape.
const (
	firstHalf  = "89abAB"
	secondHalf = "cdefCDEF"
)

func beginsWithHalf[T string | []byte](s T, half string) bool {
	return len(s) >= escapeBytes && s[0] == '\\' && s[1] == 'u' && s[2]|0x20 == 'd' && strings.IndexByte(half, s[3]) >= 0
}

// beginsEscape reports whether the backslash at s[at] is not itself escaped.
func beginsEscape[T string | []byte](s T, at int) bool {
	before := 0
	for before < at && s[at-1-before] == '\\' {
		before++
	}
	return before%2 == 0
}

// mendHalves replaces each half that stands alone in JSON with U+FFFD, in place. A client that
// cuts a tool's output short leaves one, and engines then refuse every later turn as bad JSON.
func mendHalves(json []byte) {
	for at := 0; ; {
		found := bytes.Index(json[at:], []byte(`\u`))
		if found < 0 {
			return
		}
		at += found
		switch rest := json[at:]; {
		case !beginsEscape(json, at):
		case beginsWithHalf(rest, firstHalf) && beginsWithHalf(rest[escapeBytes:], secondHalf):
			at += escapeBytes
		case beginsWithHalf(rest, firstHalf+secondHalf):
			copy(rest, `\ufffd`)
		}
		at += 2
	}
}

// joiner decodes the pieces of one text of a stream. It holds back a character whose rest is still to come.
type joiner struct{ held string }

// next takes a JSON string. Any other value is returned as it was written, and null as nothing.
func (j *joiner) next(piece gjson.Result) string {
	if piece.Type != gjson.String {
		return piece.String()
	}
	raw := j.held + piece.Raw[1:len(piece.Raw)-1]
	end := len(raw)
	if at := end - escapeBytes; at >= 0 && beginsWithHalf(raw[at:], firstHalf) && beginsEscape(raw, at) {
		end = at
	}
	for at := len(raw) - 1; at >= max(len(raw)-utf8.UTFMax+1, 0); at-- {
		if utf8.RuneStart(raw[at]) && !utf8.FullRuneInString(raw[at:]) {
			end = at
		}
	}
	if j.held == "" && end == len(raw) {
		return piece.Str
	}
	j.held = raw[end:]
	return gjson.Parse(`"` + raw[:end] + `"`).Str
}

// rest is what stands for a character that never became whole.
func (j *joiner) rest() string {
	if j.held == "" {
		return ""
	}
	j.held = ""
	return "\uFFFD"
}
