package miss

import (
	"strings"

	"github.com/cespare/xxhash/v2"
)

// This file finds what tends to change in a system prompt that is otherwise the same: numbers, dates, ids and paths.

// withoutVolatile hashes a sentence but for those, and adds its paths to h.paths.
func (h *partHasher) withoutVolatile(sentence string) uint64 {
	var rest xxhash.Digest
	rest.Reset()
	dated := strings.ContainsAny(sentence, digits)
	for field := range strings.FieldsSeq(sentence) {
		if isPath(field) {
			h.paths.add(xxhash.Sum64String(field))
			h.masked += len(field)
			continue
		}
		for word := range strings.FieldsFuncSeq(field, betweenWords) {
			if isNumber(word) || dated && dateWords[word] {
				h.masked += len(word)
			} else {
				_, _ = rest.WriteString(word) // a Digest never fails
			}
		}
	}
	return rest.Sum64()
}

const digits = "0123456789"

// betweenWords leaves the hyphen, so that a UUID is one word even if a group of it has no digit.
func betweenWords(c rune) bool {
	return c < 0x80 && c != '-' && (c|0x20 < 'a' || c|0x20 > 'z') && (c < '0' || c > '9')
}

// isNumber takes figures, dates, times and hexadecimal ids, but no name that merely has a digit.
func isNumber(word string) bool {
	if !strings.ContainsAny(word, digits) {
		return false
	}
	for _, suffix := range []string{"st", "nd", "rd", "th", "am", "pm", "AM", "PM"} {
		word = strings.TrimSuffix(word, suffix)
	}
	return strings.Trim(word, digits+"abcdefABCDEF-TZ") == ""
}

// isPath takes what begins as a file's path does, whatever quotes or label stand before it.
func isPath(field string) bool {
	at := strings.IndexAny(field, `/\`)
	if at < 0 || at == len(field)-1 || strings.HasPrefix(field[at:], "//") || strings.HasSuffix(field[:at], "<") {
		return false
	}
	return at == 0 || betweenWords(rune(field[at-1]))
}

var dateWords = func() map[string]bool {
	words := map[string]bool{"AM": true, "PM": true}
	for name := range strings.FieldsSeq("Monday Tuesday Wednesday Thursday Friday Saturday Sunday " +
		"January February March April May June July August September October November December") {
		words[name], words[name[:3]] = true, true
	}
	return words
}()
