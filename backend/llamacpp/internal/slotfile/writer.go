package slotfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"os"

	"rekindle/backend/internal/memfile"
	"rekindle/backend/llamacpp/internal/prompt"
)

// A snapshot's payload is the target's state, the draft's and the speculator's,
// and then a trailer with their three sizes and the next position.
const trailerBytes = 4 * 8

// payload returns s, which lies in r, as a snapshot.
func (s state) payload(r io.ReaderAt) (size int64, _ io.Reader) {
	var trailer []byte
	for _, value := range []int64{s.target.size, s.draft.size, s.speculator.size, int64(s.next)} {
		trailer = le.AppendUint64(trailer, uint64(value))
	}
	return s.target.size + s.draft.size + s.speculator.size + trailerBytes,
		io.MultiReader(s.target.in(r), s.draft.in(r), s.speculator.in(r), bytes.NewReader(trailer))
}

// Writer builds a slot file. It first lays all of it out, and then scatters blocks into the gaps left for rows.
type Writer struct {
	file       *os.File
	at         int64
	err        error
	tokens     int
	tokenBytes int64
	planes     []planeWriter
	left       int    // tokens still to come
	memory     []byte // the whole file, if it is mapped
}

// NewWriter writes all but the rows of p. snapshot gives the state after p, if the form has any.
func NewWriter(file *os.File, f Form, p prompt.Prompt, snapshot func(io.Writer) error) (*Writer, error) {
	w := &Writer{file: file, tokens: len(p.Tokens), tokenBytes: f.TokenBytes(), left: len(p.Tokens)}
	w.head(f.Versions, p)
	w.table(f.Rows)
	var draftState, speculator []byte
	if f.Stateful {
		var s state
		s, draftState, speculator = w.state(f, snapshot)
		if f.CheckpointWindow > 0 {
			w.checkpoint(s, f.CheckpointWindow, draftState, speculator)
		}
	}
	if f.WithDraft {
		w.words(draftMagic, appendixVersion)
		w.blob(func() { w.table(f.Draft); w.write(draftState) })
		w.sized(speculator)
	}
	if w.err == nil {
		w.err = file.Truncate(w.at)
	}
	return w, w.err
}

func (w *Writer) write(b []byte) {
	if w.err == nil && len(b) > 0 {
		_, w.err = w.file.WriteAt(b, w.at)
	}
	w.at += int64(len(b))
}

func (w *Writer) words(words ...uint32) { w.write(appendWords(nil, words...)) }

func (w *Writer) sized(b []byte) { w.write(append(le.AppendUint64(nil, uint64(len(b))), b...)) }

// blob wraps what fill writes as a memory within an appendix.
func (w *Writer) blob(fill func()) {
	sizeAt := w.at
	w.words(0, 0, blobMagic, 0)
	fill()
	end := w.at
	w.at = sizeAt
	w.write(le.AppendUint64(nil, uint64(end-sizeAt-8)))
	w.at = end
}

func (w *Writer) head(v Versions, p prompt.Prompt) {
	var b []byte
	if v.Packed != 0 {
		b = appendWords(b, packedMark, v.Packed, uint32(len(p.Tokens)))
	}
	for _, token := range p.Tokens {
		b = le.AppendUint32(b, uint32(max(token, -1)))
	}
	if v.Packed != 0 {
		b = appendWords(b, uint32(len(p.Media)))
		for _, m := range p.Media {
			b = appendWords(b, uint32(m.At))
		}
		for _, m := range p.Media {
			b = append(appendWords(b, uint32(len(m.Description))), m.Description...)
		}
		b = append(b, make([]byte, -len(b)&3)...)
	}
	w.words(slotMagic, v.Version, uint32(len(b)/4))
	w.write(b)
}

func (w *Writer) table(l *Layout) {
	if l == nil {
		return
	}
	w.words(l.Streams, uint32(w.tokens))
	if l.CellExtra > 0 {
		w.plane(l.cellBytes())
	} else {
		cells := make([]byte, 0, plainCellBytes*w.tokens)
		for position := range uint32(w.tokens) {
			cells = appendWords(cells, position, 1, 0)
		}
		w.write(cells)
	}
	w.write(l.Head)
	for _, s := range l.Sections {
		w.write(s.Head)
		for range s.Planes {
			w.plane(s.RowBytes)
		}
	}
	// The other streams are empty. The engine moves ours to the slot's own.
	w.write(make([]byte, 4*(l.Streams-1)))
	w.table(l.Index)
}

func (w *Writer) plane(rowBytes int64) {
	const bufferBytes = 12 << 20 // for all planes
	bufferRows := min(int64(w.tokens), max(1, bufferBytes/w.tokenBytes))
	chunk := int64(1) << (bits.Len64(uint64(bufferRows*rowBytes)) - 1)
	w.planes = append(w.planes, planeWriter{w: w.file, at: w.at, rowBytes: rowBytes, chunk: chunk})
	w.at += rowBytes * int64(w.tokens)
}

// state streams a snapshot in, so that the target's part, which can be large, lands in its place. It reads the rest back.
func (w *Writer) state(f Form, snapshot func(io.Writer) error) (s state, draft, speculator []byte) {
	out := io.NewOffsetWriter(w.file, w.at)
	if w.err == nil {
		w.err = snapshot(out)
	}
	size, _ := out.Seek(0, io.SeekCurrent) // it only does sums
	if w.err == nil {
		size, w.err = f.WindowTable.restream(w.file, span{w.at, size}, f.Version)
	}
	c := &cursor{r: w.file, at: w.at, end: w.at + size - trailerBytes, err: w.err}
	trailer := c.over(span{c.end, trailerBytes})
	s.target, draft, speculator = c.skip(trailer.i64()), c.bytes(trailer.i64()), c.bytes(trailer.i64())
	s.tokens, s.next = w.tokens, int(trailer.i64())
	c.require(c.left() == 0)
	w.at, w.err = w.at+s.target.size, cmp.Or(c.err, trailer.err)
	return s, draft, speculator
}

// checkpoint repeats the state as a checkpoint. The engine takes a window that
// it has not computed itself for too short, unless a checkpoint vouches for it.
func (w *Writer) checkpoint(s state, window int, draft, speculator []byte) {
	// With these two positions it resumes exactly at the end, and not a token earlier with a row missing from the window.
	w.words(checkpointMagic, appendixVersion, 1, uint32(s.tokens), 0, uint32(max(0, s.next-window-1)), uint32(s.next))
	w.blob(func() {
		if w.err == nil {
			_, w.err = io.CopyBuffer(io.NewOffsetWriter(w.file, w.at), s.target.in(w.file), make([]byte, 1<<20))
		}
		w.at += s.target.size
	})
	if len(draft) == 0 {
		w.sized(nil)
	} else {
		w.blob(func() { w.write(draft) })
	}
	w.sized(speculator)
}

// MapFile lets blocks be read straight into the file, by way of Place, until unmap is called.
func (w *Writer) MapFile() (unmap func(), err error) {
	w.memory, unmap, err = memfile.Map(w.file, w.at)
	return unmap, err
}

// Place gives the stretches of the mapped file where the next block belongs. Rows that the file does not need go elsewhere.
func (w *Writer) Place(tokens int) [][]byte {
	used := min(tokens, w.left)
	parts, unwanted := make([][]byte, 0, len(w.planes)), make([]byte, int64(tokens-used)*w.tokenBytes)
	for i := range w.planes {
		p := &w.planes[i]
		end := p.at + int64(used)*p.rowBytes
		parts, p.at = append(parts, w.memory[p.at:end]), end
		if rest := int64(tokens-used) * p.rowBytes; rest > 0 {
			parts, unwanted = append(parts, unwanted[:rest]), unwanted[rest:]
		}
	}
	w.left -= used
	return parts
}

// Add writes the next block, or as much of it as the file still lacks.
func (w *Writer) Add(payload []byte, tokens int) error {
	if int64(len(payload)) != int64(tokens)*w.tokenBytes {
		return errors.New("a block does not fit the engine's layout")
	}
	used := min(tokens, w.left)
	for i := range w.planes {
		p := &w.planes[i]
		if err := p.write(payload[:int64(used)*p.rowBytes]); err != nil {
			return err
		}
		payload = payload[int64(tokens)*p.rowBytes:]
	}
	w.left -= used
	return nil
}

// Finish fails if blocks are missing.
func (w *Writer) Finish() error {
	if w.left != 0 && len(w.planes) > 0 {
		return fmt.Errorf("the blocks end %d tokens early", w.left)
	}
	for i := range w.planes {
		if err := w.planes[i].flush(); err != nil {
			return err
		}
	}
	return nil
}

// planeWriter buffers one plane. Its writes end on multiples of the buffer's size, a
// power of two: the page cache then takes them in large pages, at half the cost.
type planeWriter struct {
	w        io.WriterAt
	at       int64
	rowBytes int64
	chunk    int64 // the buffer's size
	buffer   []byte
}

func (p *planeWriter) write(b []byte) error {
	if p.buffer == nil {
		p.buffer = make([]byte, 0, p.chunk)
	}
	for len(b) > 0 {
		room := int(p.chunk - (p.at+int64(len(p.buffer)))%p.chunk)
		n := min(room, len(b))
		p.buffer, b = append(p.buffer, b[:n]...), b[n:]
		if n == room {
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
