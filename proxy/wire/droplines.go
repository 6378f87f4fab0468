package wire

import (
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// A line that drop_lines names is a label and a value, such as a time, an id or a path. Many prompts go on with
// instructions on the same line, so only the label and the value are dropped. Where it is unclear, a word stays.

// maxNameWords is the length of the longest value that is made of plain words, as in "Location: New York".
const maxNameWords = 3

var (
	// nextWord matches what stands before a word, and the word. Paths, times and names with digits are one word each.
	nextWord = regexp.MustCompile(`^([^\pL\pN]*)((?:[0-9A-Za-z]|\p{Latin})+(?:(?:[:/\\_+@'-]+\.?[0-9A-Za-z]|[.,][0-9a-z])[0-9A-Za-z]*)*|[年月日时時分秒]|[\pL\pN]+)`)
	// closers matches the punctuation that ends a value.
	closers = regexp.MustCompile(`^(?:[)\]"'` + "`" + `*/]|[.,;!|。，；])*[ \t|]*`)

	timeWords = wordSet("monday tuesday wednesday thursday friday saturday sunday mon tue wed thu fri sat sun " +
		"january february march april may june july august september october november december jan feb mar apr jun jul aug sep sept oct nov dec " +
		"am pm a.m p.m utc gmt z cet cest eet eest bst est edt cst cdt mst mdt pst pdt ist jst kst aest aedt 年 月 日 时 時 分 秒")
	// joiningWords are dropped only if a value follows them.
	joiningWords = wordSet("s id is now at on of the and date time today")
)

func wordSet(words string) map[string]bool {
	set := map[string]bool{}
	for word := range strings.FieldsSeq(words) {
		set[word] = true
	}
	return set
}

// withoutLabels returns what DropLines leaves of a line: all of it, its end, or nothing.
func (s Stabilisers) withoutLabels(line string) string {
	for {
		at := slices.IndexFunc(s.DropLines, func(label string) bool { return begins(line, strings.TrimLeft(label, " \t")) })
		if at < 0 {
			return line
		}
		rest, found := afterValue(strings.TrimLeft(line, " \t")[len(strings.TrimLeft(s.DropLines[at], " \t")):])
		switch {
		case !strings.ContainsFunc(rest, func(c rune) bool { return unicode.IsLetter(c) || unicode.IsNumber(c) }):
			return ""
		case !found:
			return line
		}
		line = rest
	}
}

// afterValue skips the value that text begins with.
func afterValue(text string) (rest string, found bool) {
	const sentenceEnds, clauseEnds = ".;!?|。；", ".;!?|。；,，"
	rest = text
	unread, last, names, isShort := text, "", 0, true
	for {
		m := nextWord.FindStringSubmatch(unread)
		if m == nil {
			break
		}
		gap, word := m[1], m[2]
		if last == "a.m" || last == "p.m" {
			gap = strings.TrimPrefix(gap, ".")
		}
		if found && strings.ContainsAny(gap, sentenceEnds) || names > 0 && strings.ContainsAny(gap, clauseEnds) {
			break
		}
		switch lower := strings.ToLower(word); {
		case strings.ContainsAny(word, `0123456789/\`) || strings.ContainsAny(gap, `/\`) && !strings.Contains(gap, "<") || timeWords[lower]:
			if names == 0 {
				rest, found = unread[len(m[0]):], true
			} else {
				names++
			}
		case names == 0 && joiningWords[lower]:
		case found:
			return rest[len(closers.FindString(rest)):], true
		default:
			// A script without spaces has a whole sentence in one such word.
			names, isShort = names+1, word[0] < utf8.RuneSelf || utf8.RuneCountInString(word) <= 4
		}
		if names > maxNameWords || !isShort {
			return text, false
		}
		unread, last = unread[len(m[0]):], strings.ToLower(word)
	}
	if !found {
		rest = unread
	}
	return rest[len(closers.FindString(rest)):], true
}

// escapedLength is how many bytes of a JSON string's text stand for the first n of its value.
func escapedLength(escaped string, n int) (length int) {
	for n > 0 && length < len(escaped) {
		if escape := oneEscape.FindString(escaped[length:]); escape != "" {
			length, n = length+len(escape), n-len(gjson.Parse(`"`+escape+`"`).Str)
		} else {
			length, n = length+1, n-1
		}
	}
	return length
}

var oneEscape = regexp.MustCompile(`^\\(?:u[dD][89a-fA-F]..(?:\\u....)?|u....|.)`)
