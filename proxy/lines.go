package proxy

import (
	"bytes"
	"io"
	"slices"
)

// lineSplitter reads a stream in runs of whole lines.
type lineSplitter struct {
	r      io.Reader
	buffer []byte
	taken  int
	err    error
}

// next waits for at least one line. The last, unfinished one comes by itself,
// and then the error. The result is valid until the next call.
func (s *lineSplitter) next() ([]byte, error) {
	s.buffer, s.taken = s.buffer[:copy(s.buffer, s.buffer[s.taken:])], 0
	for s.err == nil && len(s.buffer) < maxHeld {
		s.buffer = slices.Grow(s.buffer, 1<<10)
		held := len(s.buffer)
		var n int
		n, s.err = s.r.Read(s.buffer[held:cap(s.buffer)])
		s.buffer = s.buffer[:held+n]
		if end := bytes.LastIndexByte(s.buffer[held:], '\n'); end >= 0 {
			s.taken = held + end + 1
			return s.buffer[:s.taken], nil
		}
	}
	s.taken = len(s.buffer)
	if s.taken > 0 {
		return s.buffer, nil
	}
	return nil, s.err
}
