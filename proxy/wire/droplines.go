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

	// moment matches a number, a date, a time, a time zone, or an id in hexadecimal.
	moment = regexp.MustCompile(`^(?:(?i:(?:utc|gmt)?[-+:/.,_a-ftz]*\d[-+:/.,_\da-ftz]*(?:st|nd|rd|th|am|pm)?)|(?:Africa|America|Asia|Atlantic|Australia|Etc|Europe|Indian|Pacific|US)/\S+)$`)

	months = strings.Fields("january february march april may june july august september october november december jan feb mar apr jun jul aug sep sept oct nov dec")

	timeWords = wordSet("monday tuesday wednesday thursday friday saturday sunday mon tue wed thu fri sat sun " + strings.Join(months, " ") + " " +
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
		at := slices.IndexFunc(s.DropLines, func(label string) bool { return hasLabel(line, strings.TrimLeft(label, " \t")) })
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

// hasLabel reports whether a line begins with a label, and not with a longer word: "Dates must be…" has no "Date".
func hasLabel(line, label string) bool {
	line = strings.TrimLeft(line, " \t")
	return begins(line, label) && (len(line) == len(label) || !isASCIILetter(label[len(label)-1]) || !isASCIILetter(line[len(label)]))
}

func isASCIILetter(c byte) bool { return 'a' <= c|0x20 && c|0x20 <= 'z' }

// continuesValue reports whether a word that follows a value is more of it, and not the start of an instruction such
// as "/no_think" or "3 sentences at most". last is the word before it, in lower case, and after is the text that follows.
func continuesValue(last, gap, word, after string) bool {
	next, lower := nextWord.FindStringSubmatch(after), strings.ToLower(word)
	startsPhrase := next != nil && next[1] == " " && !timeWords[strings.ToLower(next[2])] && !joiningWords[strings.ToLower(next[2])] && !moment.MatchString(next[2])
	switch {
	case strings.HasSuffix(gap, " /"):
		return false
	case startsPhrase && lower == "may":
		return false
	case startsPhrase && len(word) <= 3 && strings.Trim(word, "0123456789") == "":
		return slices.Contains(months, last)
	}
	return timeWords[lower] || moment.MatchString(word)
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
		case found && !joiningWords[lower] && !continuesValue(last, gap, word, unread[len(m[0]):]):
			return rest[len(closers.FindString(rest)):], true
		case strings.ContainsAny(word, `0123456789/\`) || strings.ContainsAny(gap, `/\`) && !strings.Contains(gap, "<") || timeWords[lower]:
			if names == 0 {
				rest, found = unread[len(m[0]):], true
			} else if names++; strings.HasSuffix(gap, " /") {
				return text, false
			}
		case names == 0 && joiningWords[lower]:
		case names > 0 && 'a' <= word[0] && word[0] <= 'z': // a name of several words has capitals
			return text, false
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
