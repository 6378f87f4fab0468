package slotfile

import (
	"errors"
	"io"
	"os"
)

// WindowCells is how many cells the file's sliding window has.
func (f *File) WindowCells() int {
	if f.target == nil || f.target.window == nil {
		return 0
	}
	return f.target.window.count()
}

// WriteWithWindowAt writes the file without its appendices, and with the window's cells at other positions.
func (f *File) WriteWithWindowAt(file *os.File, position func(fromLast int) int) error {
	w := f.target.window
	_, err := io.Copy(file, span{0, f.target.state.at + f.target.state.size}.in(f.r))
	for row := range w.count() {
		_, failed := file.WriteAt(appendWords(nil, uint32(position(w.count()-1-row))), w.cellsAt+int64(row)*w.cellBytes())
		err = errors.Join(err, failed)
	}
	return err
}

// CheckpointTokens lists how many tokens each of the engine's checkpoints stands after.
func (f *File) CheckpointTokens() (tokens []int) {
	for _, s := range f.checkpoints {
		tokens = append(tokens, s.tokens)
	}
	return tokens
}

// LastWindow is the positions that the engine's window held at its last checkpoint: from oldest, up to next.
func (f *File) LastWindow() (oldest, next int) {
	if len(f.checkpoints) == 0 {
		return 0, 0
	}
	last := f.checkpoints[len(f.checkpoints)-1]
	return last.oldest, last.next
}

// HasOtherWindow reports whether a whole slot file was saved under another window than this structure's.
// The first release stored both under one fingerprint.
func (s Structure) HasOtherWindow(f *File) bool {
	if s.Window == 0 || f.WindowCells() == 0 {
		return false
	}
	want := min(len(f.Tokens), s.Window)
	if s.Chunked {
		want = (len(f.Tokens)-1)%s.Window + 1
	}
	return f.WindowCells() != want
}
