package slotfile

import (
	"fmt"
	"strings"

	"github.com/cespare/xxhash/v2"

	"rekindle/backend/llamacpp/internal/digest"
)

// The texts made here go into the keys of stored KV. Each field is spelled out,
// so that no change to a type can change them. A test pins them.

// Probed is the part of a fingerprint that comes from the probe's file.
func (f *File) Probed() (string, error) {
	if !f.plainRows() {
		return fmt.Sprint("snapshot", f.Size), nil
	}
	return f.target.rows.summary()
}

// plainRows reports whether the file is of the one kind that every release has cut into blocks.
func (f *File) plainRows() bool {
	l := f.target.layout()
	return l != nil && l.Index == nil && l.CellExtra == 0 && f.target.state.size == 0 && len(f.checkpoints) == 0 && (!l.NoV || f.draft == nil)
}

func (f *File) variant(window int, chunked bool) string {
	if f.plainRows() {
		return ""
	}
	return fmt.Sprintf("split-%.12s", digest.Of(f.target.summary(), fmt.Sprint(window, chunked)))
}

func (f *File) draftSum() string { return digest.Of(f.draft.summary()) }

// summary covers the shape of a memory and the values of its rows.
func (m *memory) summary() string {
	text := fmt.Sprint(m.state.size)
	if w := m.window; w != nil {
		text += fmt.Sprintf("{{%d %t} %d %d %s}", w.CellExtra, w.NoV, w.Streams, w.Head, w.sections("{%d %d %d}"))
	}
	if m.rows != nil {
		rows, _ := m.rows.summary() // a failure gives another sum, and so a miss
		text += rows
	}
	return text
}

// summary leaves out the number of streams, which follows -np and is rewritten on every restore.
func (t *table) summary() (string, error) {
	rows, err := t.appendBlock(nil, 0, t.count())
	return fmt.Sprintf("%x %s %x", t.Head, t.sections("{%x %x %x}"), xxhash.Sum64(rows)), err
}

func (l *Layout) sections(format string) string {
	var each []string
	for _, s := range l.Sections {
		each = append(each, fmt.Sprintf(format, s.Head, s.RowBytes, s.Planes))
	}
	return "[" + strings.Join(each, " ") + "]"
}
