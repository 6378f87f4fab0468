// Package sample builds small slot files by hand, for tests. It shares no code with the parser or the writer.
package sample

import (
	"encoding/binary"
	"slices"
)

// The engine's marks.
const (
	slotMagic       = 0x67677371
	blobMagic       = 0xaf143cd8
	CheckpointMagic = 0x504b4353
	draftMagic      = 0x54464453
)

// Slot has two layers. A row is its position and plane, so any mix-up shows.
type Slot struct {
	Positions                   []int // of the cells, in the file's order
	Newer, Transposed, InSecond bool
	Grid                        bool // its cells have a place within an image too
	KeysOnly                    bool // as with latent attention
}

// Words encodes 32-bit values.
func Words(words ...int) (b []byte) {
	for _, word := range words {
		b = binary.LittleEndian.AppendUint32(b, uint32(word))
	}
	return b
}

// Bytes is the whole file. Its tokens count up from 1000.
func (s Slot) Bytes() []byte {
	n := len(s.Positions)
	b := Words(slotMagic, 2, n)
	if s.Newer {
		b = Words(slotMagic, 4, n+4, -1, 1, n)
	}
	for i := range n {
		b = append(b, Words(1000+i)...)
	}
	if s.Newer {
		b = append(b, Words(0)...)
	}
	return append(b, s.Table()...)
}

// Table is the cells and their rows.
func (s Slot) Table() (b []byte) {
	put := func(words ...int) { b = append(b, Words(words...)...) }
	if put(2); s.InSecond {
		put(0)
	}
	put(len(s.Positions))
	for _, position := range s.Positions {
		if s.Grid { // every four cells share a position
			put(position/4*4, 1, position%2, position/2, 1000+position, 0)
		} else {
			put(position, 1, 0)
		}
	}
	if put(map[bool]int{true: 1}[s.Transposed], 2); s.Newer {
		put(64, 64)
	}
	for section := range 4 {
		if s.KeysOnly && section >= 2 {
			break
		}
		planes := 1
		if s.Transposed && section >= 2 {
			planes = 3
			put(1, 4, planes)
		} else {
			put(1, 4, 0)
		}
		for plane := range planes {
			for _, position := range s.Positions {
				put(position<<16 | section<<8 | plane)
			}
		}
	}
	if !s.InSecond {
		put(0)
	}
	return b
}

// recurrentState has one tensor, whose value is the count of tokens.
func recurrentState(tokens int) []byte { return Words(1, tokens-1, 0, 0, 2, 0, 4, 0, tokens) }

func blob(parts ...[]byte) []byte {
	memory := slices.Concat(parts...)
	return append(Words(len(memory)+8, 0, blobMagic, 0), memory...)
}

// HybridWithDraft is a file of n tokens, with a checkpoint at each of the others.
func HybridWithDraft(n int, checkpoints ...int) []byte {
	s, none := Slot{Positions: InOrder(n), Newer: true}, make([]byte, 8)
	file := append(s.Bytes(), recurrentState(n)...)
	if len(checkpoints) > 0 {
		file = append(file, Words(CheckpointMagic, 1, len(checkpoints))...)
	}
	for _, at := range checkpoints {
		file = slices.Concat(file, Words(at, 0, at-1, at-1), blob(recurrentState(at)), blob(recurrentState(at)), none)
	}
	return slices.Concat(file, Words(draftMagic, 1), blob(s.Table(), recurrentState(n)), none)
}

// InOrder is the positions from 0 up to n.
func InOrder(n int) []int {
	positions := make([]int, n)
	for i := range positions {
		positions[i] = i
	}
	return positions
}
