package slotfile

import (
	"cmp"
	"errors"
	"io"
	"os"
	"slices"
)

// WindowTable is how an engine wants the table at the start of a state. Its streams follow -np.
type WindowTable struct {
	shape
	Streams uint32
}

// restream rewrites the snapshot that lies in a file, if an engine with other streams saved it. It returns its size then.
func (w *WindowTable) restream(file *os.File, snapshot span, version uint32) (size int64, err error) {
	c := (&cursor{r: file}).over(snapshot)
	if ahead := *c; w == nil || ahead.takes(w.Streams) {
		return snapshot.size, nil
	}
	t := parseTable(c, version, w.shape)
	if !c.require(t.count() > 0 && c.left() >= trailerBytes) {
		return 0, c.err
	}
	// The streams that are empty have one word each, before and after the one with the cells.
	stream := c.over(span{t.cellsAt - 4, t.whole.size - 4*int64(t.Streams)})
	anew := slices.Concat(appendWords(nil, w.Streams), stream.bytes(stream.left()), make([]byte, 4*(w.Streams-1)), c.bytes(c.left()))
	if err := cmp.Or(c.err, stream.err); err != nil {
		return 0, err
	}
	targetSize := anew[len(anew)-trailerBytes:]
	le.PutUint64(targetSize, le.Uint64(targetSize)+uint64(len(anew))-uint64(snapshot.size))
	_, err = file.WriteAt(anew, snapshot.at)
	return int64(len(anew)), err
}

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

// Refuses reports whether a whole slot file was saved by another build, with other streams or under another window.
// The first release stored two windows under one fingerprint.
func (s Structure) Refuses(f *File) bool {
	if f.Versions != s.Versions || s.Rows != nil && f.target.layout() != nil && f.target.layout().Streams != s.Rows.Streams {
		return true
	}
	if s.Window == 0 || f.WindowCells() == 0 {
		return false
	}
	want := min(len(f.Tokens), s.Window)
	if s.Chunked {
		want = (len(f.Tokens)-1)%s.Window + 1
	}
	return f.WindowCells() != want
}
