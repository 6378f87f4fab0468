package llamacpp

import (
	"errors"
	"fmt"
	"io"
	"math/bits"
)

// slotWriter scatters blocks into a new slot file.
type slotWriter struct {
	layout *layout
	planes []planeWriter
	left   int // tokens still to come
}

func newSlotWriter(w io.WriterAt, l *layout, tokens []int32) (*slotWriter, error) {
	const bufferBytes = 12 << 20 // for all planes
	sw := &slotWriter{layout: l, left: len(tokens)}
	bufferRows := min(int64(len(tokens)), max(1, bufferBytes/l.tokenBytes()))
	pending, at := l.front(tokens), int64(0)
	for _, s := range l.Sections {
		pending = append(pending, s.Head...)
		if _, err := w.WriteAt(pending, at); err != nil {
			return nil, err
		}
		pending, at = nil, at+int64(len(pending))
		chunk := 1 << (bits.Len64(uint64(bufferRows*s.RowBytes)) - 1)
		for range s.Planes {
			sw.planes = append(sw.planes, planeWriter{w, at, make([]byte, 0, chunk)})
			at += s.RowBytes * int64(len(tokens))
		}
	}
	// The other streams are empty. The engine moves ours to the slot's own.
	_, err := w.WriteAt(make([]byte, 4*(l.Streams-1)), at)
	return sw, err
}

// front is a file up to its first section.
func (l *layout) front(tokens []int32) []byte {
	n := uint32(len(tokens))
	b := make([]byte, 0, 64+(4+cellBytes)*len(tokens))
	put := func(words ...uint32) {
		for _, word := range words {
			b = le.AppendUint32(b, word)
		}
	}
	put(slotMagic, l.Version)
	if l.Packed != 0 {
		put(n+packedExtra, packedMark, l.Packed)
	}
	put(n)
	for _, token := range tokens {
		put(uint32(token))
	}
	if l.Packed != 0 {
		put(0)
	}
	put(l.Streams, n)
	for position := range n {
		put(position, 1, 0)
	}
	return append(b, l.Head...)
}

// add writes the next block, or as much of it as the file still lacks.
func (sw *slotWriter) add(payload []byte, tokens int) error {
	if int64(len(payload)) != int64(tokens)*sw.layout.tokenBytes() {
		return errors.New("a block does not fit the engine's layout")
	}
	used, planes := min(tokens, sw.left), sw.planes
	for _, s := range sw.layout.Sections {
		for range s.Planes {
			if err := planes[0].write(payload[:int64(used)*s.RowBytes]); err != nil {
				return err
			}
			planes, payload = planes[1:], payload[int64(tokens)*s.RowBytes:]
		}
	}
	sw.left -= used
	return nil
}

func (sw *slotWriter) finish() error {
	if sw.left != 0 {
		return fmt.Errorf("the blocks end %d tokens early", sw.left)
	}
	for i := range sw.planes {
		if err := sw.planes[i].flush(); err != nil {
			return err
		}
	}
	return nil
}

// planeWriter buffers one plane. Its writes end on multiples of the buffer's size, a
// power of two: the page cache then takes them in large pages, at half the cost.
type planeWriter struct {
	w      io.WriterAt
	at     int64
	buffer []byte
}

func (p *planeWriter) write(b []byte) error {
	for chunk := int64(cap(p.buffer)); len(b) > 0; {
		room := int(chunk - (p.at+int64(len(p.buffer)))%chunk)
		n := min(room, len(b))
		if p.buffer, b = append(p.buffer, b[:n]...), b[n:]; n == room {
			if err := p.flush(); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *planeWriter) flush() error {
	if len(p.buffer) == 0 {
		return nil
	}
	_, err := p.w.WriteAt(p.buffer, p.at)
	p.at, p.buffer = p.at+int64(len(p.buffer)), p.buffer[:0]
	return err
}
