package translate

import (
	"regexp"

	"github.com/tidwall/gjson"
)

// customInput is a custom tool's text, out of the arguments of the function that stood for it.
// Arguments of any other shape go as the model wrote them.
func customInput(arguments string) string {
	if input := gjson.Get(arguments, "input"); input.Type == gjson.String && isObject(arguments) {
		return input.Str
	}
	return arguments
}

// inputReader decodes that text while the arguments are still arriving.
type inputReader struct {
	read int // how much of the arguments has been decoded
}

var inputOpening = regexp.MustCompile(`^\s{0,32}\{\s{0,32}"input"\s{0,32}:\s{0,32}"`)

// next takes the arguments so far, and returns the text that is new in them.
func (r *inputReader) next(arguments string) string {
	if r.read == 0 {
		r.read = len(inputOpening.FindString(arguments))
	}
	if r.read == 0 {
		return ""
	}
	start := r.read
	for r.read < len(arguments) && arguments[r.read] != '"' {
		size := escapeSize(arguments[r.read:])
		if r.read+size > len(arguments) {
			break
		}
		r.read += size
	}
	return gjson.Parse(`"` + arguments[start:r.read] + `"`).Str
}

// escapeSize is the length of what begins s: a byte, an escape, or the two escapes of a surrogate pair.
func escapeSize(s string) int {
	switch {
	case s[0] != '\\':
		return 1
	case len(s) < 2 || s[1] != 'u':
		return 2
	case beginsWithHalf(s, firstHalf):
		return 2 * escapeBytes
	}
	return escapeBytes
}
