package slotfile

// DeepSeek V3.2 and GLM-5 choose the tokens that they attend to by an index: a second table, with a key for every
// token. In a file it stands where a sliding window would, and a window that is not yet full looks the same. So a file
// is parsed as if it were a window, and the probe decides.

// mayHaveIndex reports whether all of the state is one table of keys with a row for each token.
func (m *memory) mayHaveIndex() bool {
	return m != nil && m.window != nil && m.window.rowOf != nil
}

// indexed is the memory with its second table among the rows, if it can be read so.
func (m *memory) indexed() *memory {
	if !m.mayHaveIndex() {
		return m
	}
	rows := *m.rows
	rows.index, rows.Index = m.window, &m.window.Layout
	return &memory{rows: &rows}
}

// indexed is the file with each second table among the rows.
func (f *File) indexed() *File {
	view := *f
	view.target, view.draft = f.target.indexed(), f.draft.indexed()
	return &view
}

// readAs is the file as a model with these rows means it.
func (f *File) readAs(rows *Layout) *File {
	if rows == nil || rows.Index == nil {
		return f
	}
	return f.indexed()
}
