package slotfile

import (
	"encoding/binary"
	"io"
)

var le = binary.LittleEndian

// span is a stretch of a file.
type span struct{ at, size int64 }

func (s span) in(r io.ReaderAt) io.Reader { return io.NewSectionReader(r, s.at, s.size) }

// cursor reads a stretch of a file from the front. After an error it returns zeros.
type cursor struct {
	r       io.ReaderAt
	at, end int64
	err     error
}

func (c *cursor) over(s span) *cursor { return &cursor{r: c.r, at: s.at, end: s.at + s.size} }

func (c *cursor) left() int64 { return c.end - c.at }

// require fails the cursor unless the file is as expected, and reports whether it is still sound.
func (c *cursor) require(ok bool) bool {
	if c.err == nil && !ok {
		c.err = errUnknownLayout
	}
	return c.err == nil
}

func (c *cursor) skip(n int64) span {
	if c.err == nil && (n < 0 || n > c.left()) {
		c.err = io.ErrUnexpectedEOF
	}
	if c.err != nil {
		return span{}
	}
	c.at += n
	return span{c.at - n, n}
}

func (c *cursor) bytes(n int64) []byte {
	s := c.skip(n)
	if s.size == 0 {
		return nil
	}
	b := make([]byte, n)
	_, c.err = c.r.ReadAt(b, s.at)
	if c.err != nil {
		return nil
	}
	return b
}

func (c *cursor) u32() uint32 {
	if b := c.bytes(4); b != nil {
		return le.Uint32(b)
	}
	return 0
}

func (c *cursor) i64() int64 { return int64(c.u32()) | int64(c.u32())<<32 }

// takes passes over word if that comes next.
func (c *cursor) takes(word uint32) bool {
	ahead := *c
	if ahead.u32() != word || ahead.err != nil {
		return false
	}
	*c = ahead
	return true
}

func appendWords(b []byte, words ...uint32) []byte {
	for _, word := range words {
		b = le.AppendUint32(b, word)
	}
	return b
}
