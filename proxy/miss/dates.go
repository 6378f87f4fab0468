package miss

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/cespare/xxhash/v2"
)

// This file overlooks dates and times in any language. It has no list of months or weekdays: it finds
// the figures of a year or a clock, and takes the few words on either side for the rest of the date.

const (
	// dateReach is how many words from such figures a date may go on, as in "viernes, 1 de enero de 2027".
	dateReach = 5
	// units follow the figures of a date in Chinese, Japanese and Korean.
	units = "年月日号號時时点點分년월일시분"
	// numerals are the figures that Chinese and Japanese write as words.
	numerals = "〇零一二三四五六七八九十两"
)

// word is a run of letters, a run of digits, or one character of a script that has no spaces.
type word struct {
	text   string
	number bool
	after  string // the rest of the line
}

func wordsOf(line string) (words []word) {
	const (
		gap = iota
		letter
		digit
		character
	)
	start, previous, kind := 0, gap, gap
	for at, c := range line + " " {
		next := gap
		switch {
		case unicode.IsDigit(c):
			next = digit
		case c >= 0x2E80 && unicode.In(c, unicode.Han, unicode.Hiragana, unicode.Katakana):
			next = character
		case unicode.IsLetter(c) || unicode.IsMark(c) || c == '-' && kind == letter:
			next = letter
		}
		if next != kind || kind == character {
			// The ending of an ordinal, as in "1er", is no word of its own.
			if text := line[start:at]; kind != gap && (kind != letter || previous != digit || len(text) > 3) {
				words = append(words, word{text, kind == digit || kind == character && strings.Contains(numerals, text), line[at:]})
			}
			start, previous, kind = at, kind, next
		}
	}
	return words
}

// isMoment reports whether a number is a year, an hour on a clock, or has a unit of time.
func (w word) isMoment() bool {
	first, _ := utf8.DecodeRuneInString(w.text)
	after := strings.TrimLeft(w.after, " \u00a0\u202f")
	next, size := utf8.DecodeRuneInString(after)
	minute, _ := utf8.DecodeRuneInString(strings.TrimLeft(after[size:], " \u00a0\u202f"))
	switch length := utf8.RuneCountInString(w.text); {
	case !w.number:
		return false
	case length == 4:
		return first > unicode.MaxASCII || first <= '2'
	case length <= 2 && strings.ContainsRune(":：h", next):
		return unicode.IsDigit(minute)
	}
	return strings.ContainsRune(units, next)
}

// withoutDates hashes a line but for its numbers, and the words around its dates and times.
func (h *partHasher) withoutDates(line string) uint64 {
	if !strings.ContainsFunc(line, func(c rune) bool { return unicode.IsDigit(c) || c >= 0x2E80 && strings.ContainsRune(numerals, c) }) {
		return xxhash.Sum64String(line)
	}
	// A number may be written in several words, as twenty-one is in Chinese. It counts as one, so that a date's reach stays the same.
	var words []word
	for _, w := range wordsOf(line) {
		if last := len(words) - 1; last >= 0 && w.number && words[last].number && !words[last].isMoment() {
			h.dateBytes += len(words[last].text)
			words[last] = w
		} else {
			words = append(words, w)
		}
	}
	inDate := make([]bool, len(words))
	for i, w := range words {
		if w.isMoment() {
			h.dated = true
			for near := max(i-dateReach, 0); near < min(i+dateReach+1, len(words)); near++ {
				inDate[near] = true
			}
		}
	}
	var rest chain
	for i, w := range words {
		if !w.number && !inDate[i] {
			rest.add(xxhash.Sum64String(w.text))
			continue
		}
		// A counter in another script's figures, or with no space around it, is one that withoutVolatile cannot see.
		h.dated = h.dated || w.text[0] >= utf8.RuneSelf || w.after != "" && w.after[0] >= utf8.RuneSelf
		h.dateBytes += len(w.text)
	}
	return uint64(rest)
}

func (p *part) sameButForDates(other *part) bool { return p.undated != 0 && p.undated == other.undated }
