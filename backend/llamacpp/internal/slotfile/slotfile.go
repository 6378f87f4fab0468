// Package slotfile reads and writes llama-server's slot files, and cuts them into the blocks and snapshots
// that are stored. It knows no engine and no store.
//
// Invariant: the digests in keys.go name stored KV, and never change.
package slotfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"rekindle/backend/llamacpp/internal/prompt"
)

// A slot file has a head with the tokens, then the model's memory, and in newer builds the slot's
// checkpoints and a draft model's memory. It is little-endian. A file that does not fit this layout
// is kept whole, as a snapshot.
//
//	Head         u32 magic, u32 version, u32 n, n × i32 tokens. Newer builds wrap the tokens: -1, a version,
//	             their count, the tokens, the count of media chunks, each one's start, and each one's description.
//	Rows         A table, for the full-attention layers. A model with an index has a second one.
//	State        A table for the sliding layers, then the recurrent state: u32 1, i32 position, u32 0, u32 0,
//	             u32 layers, and tensors of i32 type, u64 size, bytes.
//	Checkpoints  "SCKP", u32 1, u32 count. Each has i64 tokens, i32 first and last position, and the state of
//	             the target, the draft and the speculator, each after its u64 size.
//	Draft        "SDFT", u32 1, the draft's rows and state, and the speculator's state, each after its u64 size.
//
// A table has:
//
//	Streams    u32 count; for each, u32 cells. One has cells, and the rest of the table follows it.
//	Cells      i32 position, u32 1, i32 sequence, in any order of position. With M-RoPE, x, y and in newer
//	           builds the token come before the sequence.
//	Layers     u32 V transposed, u32 layers; from version 4, two u32 rotations.
//	K, then V  For each layer: i32 type, u64 bytes a row, the rows. A transposed V has u32 element size and
//	           u32 width, then each element's run. Latent attention has no V.
//
// A stored block is 64 tokens' rows from every section, in order of position: M-RoPE cells first, then the
// rows, the index's, and the draft's.
// A stored snapshot is the three states, then their sizes and the next position as u64.

const (
	slotMagic       = 0x67677371
	checkpointMagic = 0x504b4353
	draftMagic      = 0x54464453
	blobMagic       = 0xaf143cd8 // it and a sequence begin each memory within those two appendices
	blobHeadBytes   = 8
	appendixVersion = 1
	packedMark      = 0xFFFFFFFF // newer builds wrap the tokens, and list the media after them
	maxTensorType   = 256
)

var errUnknownLayout = errors.New("the slot file's layout is not known")

// Versions are those of a slot file's format.
type Versions struct {
	Version uint32
	Packed  uint32 // of the tokens' wrapping; 0 for none
}

// File is a slot file that has been parsed. Its tensors are read when they are needed.
type File struct {
	Versions
	prompt.Prompt
	Size int64
	r    io.ReaderAt

	// A file whose layout is not known has none of these.
	target, draft *memory
	speculator    span
	checkpoints   []state
}

// memory is what one model holds for a slot.
type memory struct {
	rows      *table // of its full-attention layers; nil if it has none
	state     span   // of all other layers
	window    *table // within state
	recurrent bool
	tensors   []tensor // of its recurrent layers, within state
}

type tensor struct {
	kind uint32
	span
}

// beginsWithWindow reports whether the state is the window's table, and at most the recurrent layers after it.
func (m *memory) beginsWithWindow() bool {
	return m.window != nil && m.window.whole.at == m.state.at && (m.recurrent || m.window.whole == m.state)
}

func (m *memory) layout() *Layout {
	if m == nil || m.rows == nil {
		return nil
	}
	return &m.rows.Layout
}

// state is all but the rows, after so many tokens: a checkpoint, or the slot's live state.
type state struct {
	tokens                    int
	oldest, next              int // the first position that the engine's window then had, and the one after the last
	target, draft, speculator span
}

// Parse fails only if the head is unsound.
func Parse(r io.ReaderAt, size int64) (*File, error) {
	c := &cursor{r: r, end: size}
	if !c.takes(slotMagic) {
		return nil, errors.New("not a slot file")
	}
	f := &File{r: r, Size: size, Versions: Versions{Version: c.u32()}}
	words := c.bytes(4 * int64(c.u32()))
	if err := errors.Join(c.err, f.parseTokens(&cursor{r: bytes.NewReader(words), end: int64(len(words))})); err != nil {
		return nil, fmt.Errorf("the slot file's head is unsound: %w", err)
	}
	for _, s := range shapes {
		parsed, rest := *f, *c
		parsed.target = parsed.parseMemory(&rest, s)
		parsed.parseAppendices(&rest)
		if rest.require(rest.left() == 0 && len(f.Tokens) > 0) {
			return &parsed, nil
		}
	}
	return f, nil
}

func (f *File) parseTokens(c *cursor) error {
	size := c.left()
	if c.takes(packedMark) {
		f.Packed, size = c.u32(), 4*int64(c.u32())
		c.require(f.Packed != 0)
	}
	words := c.bytes(size)
	f.Tokens = make([]int32, len(words)/4)
	for i := range f.Tokens {
		f.Tokens[i] = int32(le.Uint32(words[4*i:]))
	}
	if f.Packed == 0 {
		return c.err
	}
	starts := c.bytes(4 * int64(c.u32()))
	f.Media = make([]prompt.Chunk, len(starts)/4)
	for i := range f.Media {
		f.Media[i] = prompt.Chunk{At: int(le.Uint32(starts[4*i:])), Description: c.bytes(int64(c.u32()))}
	}
	// A chunk has no token ids, and runs up to the next token or chunk.
	end := len(f.Tokens)
	for i := len(f.Media) - 1; i >= 0; i-- {
		m := &f.Media[i]
		for m.At+m.Tokens < end && f.Tokens[m.At+m.Tokens] < 0 {
			m.Tokens++
		}
		c.require(m.Tokens > 0)
		end = min(end, m.At)
	}
	return c.err
}

func (f *File) parseMemory(c *cursor, s shape) *memory {
	m := &memory{state: span{at: c.at}}
	for first := true; c.err == nil && (first || !atAppendix(*c)); first = false {
		if m.parseRecurrent(c) {
			continue
		}
		switch t := parseTable(c, f.Version, s); {
		case len(t.Sections) == 0: // the model has no layer of this kind
		case !first:
			m.window = t
		case c.require(c.err == nil && t.order(len(f.Tokens))):
			m.rows, m.state.at = t, c.at
		}
	}
	m.state.size = c.at - m.state.at
	if c.err == nil && s.NoV && m.rows != nil && m.window != nil && m.window.whole == m.state {
		m.window.order(len(f.Tokens)) // it may be an index
	}
	return m
}

func atAppendix(c cursor) bool {
	return c.left() == 0 || c.takes(checkpointMagic) || c.takes(draftMagic)
}

// parseRecurrent takes the state of recurrent layers, if that comes next: one cell, and then tensors.
func (m *memory) parseRecurrent(c *cursor) bool {
	ahead := *c
	cells, _, sequences, transposed, _ := ahead.u32(), ahead.u32(), ahead.u32(), ahead.u32(), ahead.u32()
	if ahead.err != nil || cells != 1 || sequences != 0 || transposed != 0 {
		return false
	}
	*c, m.recurrent = ahead, true
	for c.err == nil && !atAppendix(*c) {
		kind := c.u32()
		c.require(kind < maxTensorType)
		m.tensors = append(m.tensors, tensor{kind, c.skip(c.i64())})
	}
	return true
}

func (f *File) parseAppendices(c *cursor) {
	if c.takes(checkpointMagic) {
		c.require(c.u32() == appendixVersion)
		for left := c.u32(); left > 0 && c.err == nil; left-- {
			s := state{tokens: int(c.i64()), oldest: int(int32(c.u32())), next: int(int32(c.u32())) + 1}
			s.target, s.draft, s.speculator = skipBlob(c), skipBlob(c), c.skip(c.i64())
			if s.tokens > 0 && s.tokens <= len(f.Tokens) && s.target.size > 0 {
				f.checkpoints = append(f.checkpoints, s)
			}
		}
	}
	if c.takes(draftMagic) {
		c.require(c.u32() == appendixVersion)
		blob := skipBlob(c)
		f.speculator = c.skip(c.i64())
		for _, s := range shapes {
			within := c.over(blob)
			draft := f.parseMemory(within, s)
			if within.require(within.left() == 0) {
				f.draft = draft
				break
			}
		}
	}
}

// skipBlob passes over a memory within an appendix, and returns where that lies without its head.
func skipBlob(c *cursor) span {
	blob := c.skip(c.i64())
	if blob.size == 0 || !c.require(blob.size >= blobHeadBytes && c.over(blob).takes(blobMagic)) {
		return span{}
	}
	return span{blob.at + blobHeadBytes, blob.size - blobHeadBytes}
}

// live is the state after the last token.
func (f *File) live() state {
	s := state{tokens: len(f.Tokens), next: len(f.Tokens), target: f.target.state, speculator: f.speculator}
	if rows := f.target.rows; rows != nil {
		s.next = rows.position(rows.rowOf[s.tokens-1]) + 1
	}
	if f.draft != nil {
		s.draft = f.draft.state
	}
	return s
}
