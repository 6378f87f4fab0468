// Package jsontree reads a request's JSON once, into a tree that refers to the
// original text, so that values can be hashed or copied without being re-encoded.
package jsontree

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"math/bits"
	"slices"
	"strings"
	"sync"
	"unicode/utf16"
	"unicode/utf8"
	"unsafe"
)

// Limits of a request's JSON.
const (
	MaxDepth  = 256
	MaxValues = 1 << 22
)

// Why a text cannot be scanned.
var (
	ErrInvalid = errors.New("not a valid JSON object")
	ErrTooDeep = errors.New("JSON nested too deep")
	ErrTooMany = errors.New("too many JSON values")
)

// Scanner validates, indexes and unescapes JSON in one pass. A prompt lies four
// levels down, and a reader that goes by paths would cross it once for each.
type Scanner struct {
	in    []byte
	at    int
	nodes []node
	texts []byte // of the strings that have escapes
}

const usualNodes = 1 << 16

// MostValues bounds the values within some JSON without reading it: each follows a comma or an opening bracket.
func MostValues(text []byte) int {
	return bytes.Count(text, []byte(",")) + bytes.Count(text, []byte("[")) + bytes.Count(text, []byte("{"))
}

var scanners = sync.Pool{New: func() any { return new(Scanner) }}

// NewScanner returns a scanner, which is to be released.
func NewScanner() *Scanner { return scanners.Get().(*Scanner) }

// Release ends the life of the scanned value. Only a scanner of a usual size is worth keeping.
func (s *Scanner) Release() {
	if len(s.in) <= 4<<20 && len(s.nodes) <= usualNodes {
		clear(s.nodes)
		s.in = nil
		scanners.Put(s)
	}
}

// Scan returns body's object, which is valid until the next scan and refers to body.
func (s *Scanner) Scan(body []byte) (Value, error) {
	s.in, s.at, s.nodes, s.texts = body, 0, s.nodes[:0], s.texts[:0]
	if s.peek() != '{' {
		return nil, ErrInvalid
	}
	if err := s.value("", 1); err != nil {
		return nil, err
	}
	if s.peek(); s.at < len(body) {
		return nil, ErrInvalid
	}
	return s.nodes, nil
}

// peek skips white space and returns the next byte, or 0.
func (s *Scanner) peek() byte {
	for ; s.at < len(s.in); s.at++ {
		if c := s.in[s.at]; c != ' ' && c != '\n' && c != '\t' && c != '\r' {
			return c
		}
	}
	return 0
}

// take consumes the next byte if it is one of those given.
func (s *Scanner) take(oneOf string) bool {
	found := s.at < len(s.in) && strings.IndexByte(oneOf, s.in[s.at]) >= 0
	if found {
		s.at++
	}
	return found
}

func (s *Scanner) takeMark(c byte) bool {
	found := s.peek() == c
	if found {
		s.at++
	}
	return found
}

func (s *Scanner) value(key string, depth int) error {
	first, index := s.peek(), len(s.nodes)
	if index == MaxValues {
		return ErrTooMany
	}
	if index == usualNodes {
		// Growing by degrees would leave four times the tree behind as garbage.
		s.nodes = slices.Grow(s.nodes, min(MostValues(s.in[s.at:])+1, MaxValues-index))
	}
	s.nodes = append(s.nodes, node{})
	start, text, ok := s.at, "", true
	switch first {
	case '{', '[':
		if err := s.children(first, depth); err != nil {
			return err
		}
	case '"':
		text, ok = s.string()
	default:
		ok = s.word("true") || s.word("false") || s.word("null") || s.number()
	}
	if !ok {
		return ErrInvalid
	}
	s.nodes[index] = node{key: key, raw: view(s.in[start:s.at]), text: text, size: int32(len(s.nodes) - index)}
	return nil
}

func (s *Scanner) children(opening byte, depth int) error {
	if depth > MaxDepth {
		return ErrTooDeep
	}
	s.at++
	closing := opening + ('}' - '{') // as far as ']' is from '['
	for first := true; !s.takeMark(closing); first = false {
		key, ok := "", first || s.takeMark(',')
		if ok && opening == '{' {
			key, ok = s.string()
			ok = ok && s.takeMark(':')
		}
		if !ok {
			return ErrInvalid
		}
		if err := s.value(key, depth+1); err != nil {
			return err
		}
	}
	return nil
}

func (s *Scanner) word(w string) bool {
	found := strings.HasPrefix(view(s.in[s.at:]), w)
	if found {
		s.at += len(w)
	}
	return found
}

func (s *Scanner) number() bool {
	if s.take("-"); !s.take("0") && !s.digits() || s.take(".") && !s.digits() {
		return false
	}
	if s.take("eE") {
		s.take("+-")
		return s.digits()
	}
	return true
}

func (s *Scanner) digits() bool {
	start := s.at
	for s.at < len(s.in) && s.in[s.at]-'0' <= 9 {
		s.at++
	}
	return s.at > start
}

func (s *Scanner) string() (text string, ok bool) {
	if !s.takeMark('"') {
		return "", false
	}
	start := s.at
	s.at += plainPrefix(s.in[start:])
	if s.take(`"`) {
		return view(s.in[start : s.at-1]), true
	}
	// No text is longer than its spelling, so this is room for all the rest.
	if room := len(s.in) - start; cap(s.texts)-len(s.texts) < room {
		s.texts = make([]byte, 0, room)
	}
	out := s.texts[len(s.texts):cap(s.texts)]
	plain := copy(out, s.in[start:s.at])
	read, written := unescape(out[plain:], s.in[s.at:])
	s.at, s.texts = s.at+read, s.texts[:len(s.texts)+plain+written]
	return view(out[:plain+written]), s.take(`"`)
}

// specials has a top bit set in the first of eight bytes that is a quote, a
// backslash or a control character, and in none before it.
func specials(w uint64) uint64 {
	const ones, tops = 0x0101010101010101, 0x8080808080808080
	// Flipping bit 1 takes the quote, 0x22, to 0x20: next to the control characters.
	return (((w ^ ones*0x02) - ones*0x21) | ((w ^ ones*'\\') - ones)) &^ w & tops
}

func isSpecial(c byte) bool { return c == '"' || c == '\\' || c < ' ' }

func plainPrefix(in []byte) (n int) {
	for ; n+8 <= len(in); n += 8 {
		if found := specials(binary.LittleEndian.Uint64(in[n : n+8])); found != 0 {
			return n + bits.TrailingZeros64(found)/8
		}
	}
	for n < len(in) && !isSpecial(in[n]) {
		n++
	}
	return n
}

var escaped = [256]byte{'"': '"', '\\': '\\', '/': '/', 'b': '\b', 'f': '\f', 'n': '\n', 'r': '\r', 't': '\t'}

// unescape stops at a quote, or at what no string may hold. out is at least as long as in.
func unescape(out, in []byte) (read, written int) {
	for {
		n := copyPlain(out[written:], in[read:])
		read, written = read+n, written+n
		if read+1 >= len(in) || in[read] != '\\' {
			return read, written
		}
		if c := escaped[in[read+1]]; c != 0 {
			out[written] = c
			read, written = read+2, written+1
			continue
		}
		r, size := escapedRune(in[read:])
		if size == 0 {
			return read, written
		}
		read, written = read+size, written+utf8.EncodeRune(out[written:], r)
	}
}

// copyPlain is plainPrefix and copy at once, which suits runs as short as a line. It may write beyond its count.
func copyPlain(out, in []byte) (n int) {
	out = out[:len(in)]
	for ; n+16 <= len(in); n += 16 {
		words := (*[16]byte)(in[n:])
		*(*[16]byte)(out[n:]) = *words
		low, high := specials(binary.LittleEndian.Uint64(words[:8])), specials(binary.LittleEndian.Uint64(words[8:]))
		if low|high != 0 {
			// The second word counts only if the first has none, and so 64 zeros: no branch to mispredict.
			zeros := bits.TrailingZeros64(low)
			return n + (zeros+zeros/64*bits.TrailingZeros64(high))/8
		}
	}
	return n + copy(out[n:], in[n:n+plainPrefix(in[n:])])
}

// escapedRune reads \uXXXX, or a surrogate pair of them. The size of anything else is 0.
func escapedRune(in []byte) (r rune, size int) {
	r, ok := codeUnit(in)
	if !ok {
		return 0, 0
	}
	if utf16.IsSurrogate(r) {
		low, ok := codeUnit(in[6:])
		if pair := utf16.DecodeRune(r, low); ok && pair != utf8.RuneError {
			return pair, 12
		}
	}
	return r, 6
}

func codeUnit(in []byte) (rune, bool) {
	var unit [2]byte
	if len(in) < 6 || in[0] != '\\' || in[1] != 'u' {
		return 0, false
	}
	_, err := hex.Decode(unit[:], in[2:6])
	return rune(binary.BigEndian.Uint16(unit[:])), err == nil
}

// view reads bytes as a string without copying.
func view(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }
