package llamacpp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
)

// A slot file is little-endian: magic, version, the tokens, then the KV cache.
// That of a plain attention model lists its cells, and then has one section for
// each layer's K and each layer's V, with a row for each cell. docs/llamacpp.md
// has the details. Any other cache is kept whole, as a snapshot.

const (
	slotMagic   = 0x67677371
	draftMagic  = 0x54464453 // of a draft model's state, which may follow and is not needed
	packedMark  = 0xFFFFFFFF // newer builds wrap the tokens: mark, version, count, tokens, media count
	packedExtra = 4
	cellBytes   = 12
	maxLayers   = 4096
	maxStreams  = 4096
)

var (
	le = binary.LittleEndian

	errNotRows = errors.New("the cache is not one row a token")
)

// layout is all that a slot file holds beside its tokens and rows.
type layout struct {
	Version  uint32
	Packed   uint32 // the version of the tokens' wrapping; 0 for none
	Streams  uint32
	Head     []byte // between the cells and the first section
	Sections []section
}

// section is one layer's K or V. A transposed V has a plane for each element of a row.
type section struct {
	Head     []byte
	RowBytes int64
	Planes   int64
}

func (l *layout) tokenBytes() (total int64) {
	for _, s := range l.Sections {
		total += s.RowBytes * s.Planes
	}
	return total
}

// slotFile is a parsed file. Without a layout it is opaque.
type slotFile struct {
	r      io.ReaderAt
	size   int64
	tokens []int32

	layout *layout
	cells  int64
	rowOf  []int32 // by position: a shared cache scatters a slot's cells
	starts []int64 // of each section's rows
}

// cursor reads a file from the front. After an error it returns zeros.
type cursor struct {
	r        io.ReaderAt
	at, size int64
	err      error
}

func (c *cursor) skip(n int64) {
	if c.err == nil && (n < 0 || n > c.size-c.at) {
		c.err = io.ErrUnexpectedEOF
	}
	if c.err == nil {
		c.at += n
	}
}

func (c *cursor) bytes(n int64) []byte {
	from := c.at
	if c.skip(n); c.err != nil || n == 0 {
		return nil
	}
	b := make([]byte, n)
	if _, c.err = c.r.ReadAt(b, from); c.err != nil {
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

func parseSlotFile(r io.ReaderAt, size int64) (*slotFile, error) {
	c := &cursor{r: r, size: size}
	if c.u32() != slotMagic {
		return nil, errors.New("not a slot file")
	}
	f, l := &slotFile{r: r, size: size}, &layout{Version: c.u32()}
	words := c.bytes(4 * int64(c.u32()))
	if len(words) >= 4*packedExtra && le.Uint32(words) == packedMark {
		if l.Packed = le.Uint32(words[4:]); int64(le.Uint32(words[8:])) != int64(len(words)/4-packedExtra) {
			return nil, errors.New("the slot holds images or audio")
		}
		words = words[12 : len(words)-4]
	}
	if c.err != nil {
		return nil, fmt.Errorf("the slot file is cut short: %w", c.err)
	}
	f.tokens = make([]int32, len(words)/4)
	for i := range f.tokens {
		f.tokens[i] = int32(le.Uint32(words[4*i:]))
	}
	if f.parseRows(c, l) == nil {
		f.layout = l
	}
	return f, nil
}

func (f *slotFile) parseRows(c *cursor, l *layout) error {
	if l.Streams = c.u32(); l.Streams > maxStreams {
		return errNotRows
	}
	for range l.Streams {
		cells := int64(c.u32())
		if cells == 0 {
			continue
		}
		if f.cells != 0 || cells != int64(len(f.tokens)) {
			return errNotRows
		}
		f.cells = cells
		if err := f.parseCells(c); err != nil {
			return err
		}
		if err := f.parseSections(c, l); err != nil {
			return err
		}
	}
	if f.cells == 0 || (c.at != c.size && c.u32() != draftMagic) {
		return errNotRows
	}
	return c.err
}

func (f *slotFile) parseCells(c *cursor) error {
	cells := c.bytes(cellBytes * f.cells)
	f.rowOf = slices.Repeat([]int32{-1}, len(cells)/cellBytes)
	for row := range f.rowOf {
		cell := cells[cellBytes*row:]
		position := int64(le.Uint32(cell))
		if position >= f.cells || f.rowOf[position] >= 0 || le.Uint32(cell[4:]) != 1 {
			return errNotRows
		}
		f.rowOf[position] = int32(row)
	}
	return c.err
}

func (f *slotFile) parseSections(c *cursor, l *layout) error {
	headBytes := int64(8)
	if l.Version >= 4 {
		headBytes = 16 // with the rotations of quantized K and V
	}
	if l.Head = c.bytes(headBytes); c.err != nil {
		return c.err
	}
	transposed, layers := le.Uint32(l.Head) != 0, le.Uint32(l.Head[4:])
	if layers == 0 || layers > maxLayers {
		return errNotRows
	}
	for i := range 2 * layers {
		if i == layers && c.size-c.at <= 4*int64(l.Streams) {
			break // latent attention keeps no V
		}
		s := section{Head: c.bytes(12), Planes: 1}
		if c.err != nil {
			return c.err
		}
		if s.RowBytes = int64(le.Uint64(s.Head[4:])); transposed && i >= layers {
			s.RowBytes, s.Planes = int64(le.Uint32(s.Head[4:])), int64(le.Uint32(s.Head[8:]))
		}
		if s.RowBytes <= 0 || s.Planes == 0 || s.RowBytes > c.size/f.cells/s.Planes {
			return errNotRows
		}
		l.Sections, f.starts = append(l.Sections, s), append(f.starts, c.at)
		c.skip(s.RowBytes * s.Planes * f.cells)
	}
	return c.err
}

// block gathers the rows of the positions from..to, plane after plane.
func (f *slotFile) block(from, to int) ([]byte, error) {
	payload := make([]byte, int64(to-from)*f.layout.tokenBytes())
	rest := payload
	for i, s := range f.layout.Sections {
		for plane := range s.Planes {
			for at := from; at < to; {
				run := 1
				for at+run < to && f.rowOf[at+run] == f.rowOf[at]+int32(run) {
					run++
				}
				n := int64(run) * s.RowBytes
				if _, err := f.r.ReadAt(rest[:n], f.starts[i]+(plane*f.cells+int64(f.rowOf[at]))*s.RowBytes); err != nil {
					return nil, err
				}
				rest, at = rest[n:], at+run
			}
		}
	}
	return payload, nil
}
