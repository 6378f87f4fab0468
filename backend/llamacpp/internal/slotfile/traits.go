package slotfile

import (
	"fmt"
	"slices"
	"strings"

	"rekindle/backend/llamacpp/internal/digest"
	"rekindle/cache"
)

// The texts made here go into the fingerprints of stored KV. Unlike those of keys.go, they have no value that the engine computed.

// Traits are all about a file that must agree for its blocks and snapshots to go into another engine's. They leave
// out what a Writer makes anew: the head, the number of streams, and how a build describes the rows.
func (f *File) Traits(s Structure) map[string]string {
	traits := map[string]string{}
	if f = f.readAs(s.Rows); f.target == nil {
		return traits
	}
	m := f.target
	var types []string
	rest, layout := m.state.size, ""
	for _, t := range m.tables() {
		layout += fmt.Sprintf("{%d %t", t.CellExtra, t.NoV)
		for _, s := range t.Sections {
			kind := s.tensorType()
			types, layout = append(types, kind.name), layout+fmt.Sprint(" ", s.RowBytes*s.Planes*kind.values/kind.bytes)
		}
		if le.Uint32(t.Head) != 0 && !t.NoV {
			traits["flash attention"] = "off" // which transposes V
		}
	}
	if m.window != nil { // a snapshot has that table as this build wrote it
		traits["slot format"] = fmt.Sprint(f.Version)
	}
	if m.beginsWithWindow() {
		rest -= m.window.whole.size
	}
	for _, t := range m.tensors {
		layout += fmt.Sprint(" ", t.kind, t.size)
	}
	traits["KV layout"] = cache.DigestMark + digest.Of(layout, fmt.Sprint(m.rows != nil, rest))
	if types = slices.Compact(types); len(types) > 0 {
		if len(types) == 4 && slices.Equal(types[:2], types[2:]) { // two tables alike
			types = types[:2]
		}
		traits["KV type"] = strings.Join(types, "/")
	}
	if s.Window > 0 {
		traits["window"] = fmt.Sprint(s.Window)
	}
	if s.Chunked {
		traits["window"] += " in chunks"
	}
	return traits
}

// Portable is s with variants that do not depend on rounding. They are for a fingerprint that covers the
// file's Traits. draft names the draft model, whose KV only decides how many of its guesses are accepted.
func (f *File) Portable(s Structure, draft string) Structure {
	if s.Variant != "" {
		s.Variant = "split"
	}
	if s.DraftSum != "" {
		s.DraftSum = digest.Of(draft, f.readAs(s.Rows).draft.outline())
	}
	if s.Unindexed != nil {
		unindexed := f.Portable(*s.Unindexed, draft)
		unindexed.Variant, s.Unindexed = "unindexed", &unindexed
	}
	return s
}

// outline covers the shape of a memory.
func (m *memory) outline() string {
	text := fmt.Sprint(m.state.size)
	for _, t := range m.tables() {
		text += fmt.Sprintf("{%d %t %x %s}", t.CellExtra, t.NoV, t.Head, t.sections("{%x %x %x}"))
	}
	return text
}

// tables lists those that the memory has: its rows, their index, and its window.
func (m *memory) tables() []*table {
	tables := []*table{m.rows, nil, m.window}
	if m.rows != nil {
		tables[1] = m.rows.index
	}
	return slices.DeleteFunc(tables, func(t *table) bool { return t == nil })
}
