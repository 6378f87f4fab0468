package slotfile

import (
	"cmp"
	"io"
	"slices"
)

// An attention cache in a slot file is a table. It lists its cells, and then has
// one section for each layer's K and each layer's V, with a row for each cell.

const (
	plainCellBytes = 12 // position, 1, sequence
	maxLayers      = 4096
	maxStreams     = 4096
)

// shape is what a table does not say about itself.
type shape struct {
	// CellExtra is the bytes that a cell has beyond a plain one: a place within an image (M-RoPE), and in newer builds its token.
	CellExtra int64
	NoV       bool // latent attention keeps only K
}

var shapes = []shape{{0, false}, {0, true}, {12, false}, {8, false}, {12, true}, {8, true}}

func (s shape) cellBytes() int64 { return plainCellBytes + s.CellExtra }

// Layout is all that a table holds beside its cells and rows.
type Layout struct {
	shape
	Streams  uint32
	Head     []byte // between the cells and the first section
	Sections []section
	Index    *Layout `json:",omitempty"` // of a second table, whose rows follow these in a block
}

// section is one layer's K or V. A transposed V has a plane for each element of a row.
type section struct {
	Head     []byte
	RowBytes int64
	Planes   int64
}

// TokenBytes is what a block holds for each token. Plain cells follow from their positions, and are left out.
func (l *Layout) TokenBytes() (total int64) {
	if l == nil {
		return 0
	}
	if l.CellExtra > 0 {
		total = l.cellBytes()
	}
	for _, s := range l.Sections {
		total += s.RowBytes * s.Planes
	}
	return total + l.Index.TokenBytes()
}

type table struct {
	Layout
	r       io.ReaderAt
	whole   span
	cells   []byte
	cellsAt int64
	starts  []int64 // of each section's rows
	rowOf   []int   // by token: a shared cache scatters a slot's cells
	index   *table
}

func (t *table) count() int { return len(t.cells) / int(t.cellBytes()) }

func (t *table) cell(row int) []byte { return t.cells[int64(row)*t.cellBytes():][:t.cellBytes()] }

func (t *table) position(row int) int { return int(int32(le.Uint32(t.cell(row)))) }

func parseTable(c *cursor, version uint32, s shape) *table {
	at := c.at
	t := &table{Layout: Layout{shape: s, Streams: c.u32()}, r: c.r}
	c.require(t.Streams > 0 && t.Streams <= maxStreams)
	for i := uint32(0); i < t.Streams && c.err == nil; i++ {
		cells := int64(c.u32())
		if cells == 0 || !c.require(t.cells == nil) {
			continue
		}
		t.cellsAt = c.at
		t.cells = c.bytes(cells * s.cellBytes())
		for row := range t.count() {
			c.require(le.Uint32(t.cell(row)[4:]) == 1)
		}
		t.parseSections(c, version, cells)
	}
	t.whole = span{at, c.at - at}
	return t
}

func (t *table) parseSections(c *cursor, version uint32, cells int64) {
	headBytes := int64(8)
	if version >= 4 {
		headBytes = 16 // with the rotations of quantized K and V
	}
	t.Head = c.bytes(headBytes)
	if c.err != nil {
		return
	}
	transposed, layers := le.Uint32(t.Head) != 0, le.Uint32(t.Head[4:])
	sections := 2 * layers
	if t.NoV {
		sections = layers
	}
	c.require(layers <= maxLayers)
	for i := range sections {
		s := section{Head: c.bytes(12), Planes: 1}
		if c.err != nil {
			return
		}
		s.RowBytes = int64(le.Uint64(s.Head[4:]))
		if transposed && i >= layers {
			s.RowBytes, s.Planes = int64(le.Uint32(s.Head[4:])), int64(le.Uint32(s.Head[8:]))
		}
		if !c.require(s.RowBytes > 0 && s.Planes > 0 && s.RowBytes <= c.left()/cells/s.Planes) {
			return
		}
		t.Sections, t.starts = append(t.Sections, s), append(t.starts, c.skip(s.RowBytes*s.Planes*cells).at)
	}
}

// compare orders two rows. The cells of an image may share a position, and then differ in y and x.
func (t *table) compare(a, b int) int {
	if order := cmp.Compare(t.position(a), t.position(b)); order != 0 || t.CellExtra == 0 {
		return order
	}
	return cmp.Compare(le.Uint64(t.cell(a)[8:]), le.Uint64(t.cell(b)[8:]))
}

func (t *table) byPosition() []int {
	rows := make([]int, t.count())
	for row := range rows {
		rows[row] = row
	}
	slices.SortFunc(rows, t.compare)
	return rows
}

// order pairs each of the tokens with its row, and reports whether there is exactly one.
func (t *table) order(tokens int) bool {
	if t.count() != tokens {
		return false
	}
	rowOf := t.byPosition()
	for i, row := range rowOf {
		if i > 0 && t.compare(rowOf[i-1], row) == 0 || (i == 0 || t.CellExtra == 0) && t.position(row) != i {
			return false
		}
	}
	t.rowOf = rowOf
	return true
}

// appendBlock gathers the rows of the tokens from..to, plane after plane.
func (t *table) appendBlock(payload []byte, from, to int) ([]byte, error) {
	if t.CellExtra > 0 {
		for _, row := range t.rowOf[from:to] {
			payload = append(append(payload, t.cell(row)[:t.cellBytes()-4]...), 0, 0, 0, 0) // the engine ignores the sequence
		}
	}
	for i, s := range t.Sections {
		for plane := range s.Planes {
			for at := from; at < to; {
				run := 1
				for at+run < to && t.rowOf[at+run] == t.rowOf[at]+run {
					run++
				}
				filled, n := len(payload), run*int(s.RowBytes)
				payload = slices.Grow(payload, n)[:filled+n]
				if _, err := t.r.ReadAt(payload[filled:], t.starts[i]+(plane*int64(t.count())+int64(t.rowOf[at]))*s.RowBytes); err != nil {
					return nil, err
				}
				at += run
			}
		}
	}
	if t.index != nil {
		return t.index.appendBlock(payload, from, to)
	}
	return payload, nil
}
