package llamacpp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache"
)

// learnStructure studies the probe's slot file, and tries on an empty slot what the file cannot show.
func (r *run) learnStructure(ctx context.Context, at int, h *handover) (s structure, err error) {
	s.versions = h.versions
	if h.target == nil {
		return s, nil
	}
	s.Known, s.Rows, s.Stateful = true, h.target.layout(), h.target.state.size > 0
	s.Sliding = h.target.window != nil && !h.target.recurrent
	if h.target.window != nil {
		if s.Window, s.Chunked, err = r.measureWindow(ctx, at, h); err != nil {
			return s, err
		}
	}
	if !h.plainRows() {
		s.Variant = fmt.Sprintf("split-%.12s", digest(h.target.summary(), fmt.Sprint(s.Window, s.Chunked)))
	}
	// A draft's state can be kept only beside the target's.
	if h.draft != nil && (s.Stateful || h.draft.state.size == 0) {
		s.Draft, s.DraftSum = h.draft.layout(), digest(h.draft.summary())
	}
	if len(h.checkpoints) > 0 && s.Stateful {
		s.Checkpoints = true
		if s.Checkpoints, err = r.rebuildsFromCheckpoint(ctx, at, h, s); err != nil {
			return s, err
		}
	}
	_, err = r.erase(ctx, at)
	return s, err
}

// plainRows reports whether the file is of the one kind that every release has cut into blocks.
func (f *slotFile) plainRows() bool {
	l := f.target.layout()
	return l != nil && l.CellExtra == 0 && f.target.state.size == 0 && len(f.checkpoints) == 0 && (!l.NoV || f.draft == nil)
}

// summary covers the shape of a memory and the values of its rows.
func (m *memory) summary() string {
	text := fmt.Sprint(m.state.size)
	if m.window != nil {
		text += fmt.Sprint(m.window.layout)
	}
	if m.rows != nil {
		rows, _ := m.rows.appendBlock(nil, 0, m.rows.count()) // a failure gives another sum, and so a miss
		text += fmt.Sprintf("%x %x %x", m.rows.Head, m.rows.Sections, xxhash.Sum64(rows))
	}
	return text
}

// rebuildsFromCheckpoint reports whether the rows and a checkpoint make a slot that the engine resumes from.
func (r *run) rebuildsFromCheckpoint(ctx context.Context, at int, h *handover, s structure) (bool, error) {
	h.storeAs(s.split(""), cache.Chain{Tokens: h.tokens}, true)
	src := h.source(h.first(len(h.tokens) - 1))
	if src.tokens == 0 {
		return false, nil
	}
	if err := r.loadFrom(ctx, at, src); refused(err) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	reply, err := r.server.prefill(ctx, at, h.tokens, true)
	return int(reply.Get("timings.cache_n").Int()) == src.tokens, err
}

// measureWindow finds a sliding window without computing as many tokens. The engine saves only
// the cells within the window, so it is given the probe's cells spread out, and asked to save them.
func (r *run) measureWindow(ctx context.Context, at int, h *handover) (window int, chunked bool, err error) {
	const (
		lastPosition = 1<<20 - 1 // the end of a chunk, for a model that has those
		widest       = 1 << 18
	)
	cells := h.target.window.count()
	if cells < len(h.tokens) || cells < 3 {
		return cells, false, nil
	}
	// Cells up to inside positions before the last are within the window, and those from outside on are not.
	inside, outside := 0, widest
	for outside-inside > 1 {
		step := (outside - inside + cells - 2) / (cells - 1)
		kept, err := r.cellsKept(ctx, at, h, func(i int) int { return lastPosition - min(i, 1)*inside - i*step })
		if err != nil || kept == 0 || kept == cells {
			return 0, false, err // older builds save all the cells that they have
		}
		inside, outside = inside+(kept-1)*step, min(outside, inside+kept*step)
	}
	kept, err := r.cellsKept(ctx, at, h, func(i int) int { return lastPosition + 1 - i })
	return outside, kept == 1, err
}

// cellsKept restores the probe's file with the window's cells at other positions, and counts those that a save keeps.
func (r *run) cellsKept(ctx context.Context, at int, h *handover, position func(fromLast int) int) (int, error) {
	w := h.target.window
	err := r.loadFrom(ctx, at, source{tokens: len(h.tokens), write: func(_ context.Context, file *os.File) error {
		_, err := io.Copy(file, span{0, h.target.state.at + h.target.state.size}.in(h.file))
		for row := range w.count() {
			_, failed := file.WriteAt(appendWords(nil, uint32(position(w.count()-1-row))), w.cellsAt+int64(row)*w.cellBytes())
			err = errors.Join(err, failed)
		}
		return err
	}})
	if refused(err) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	saved, err := r.copyTokens(ctx, at, len(h.tokens))
	if err != nil {
		return 0, err
	}
	defer saved.close()
	if saved.target == nil || saved.target.window == nil {
		return 0, nil
	}
	return saved.target.window.count(), nil
}

// hasOtherWindow reports whether a whole slot file was saved under another window than this run's.
// Earlier releases stored both under one fingerprint.
func (s structure) hasOtherWindow(f *slotFile) bool {
	if s.Window == 0 || f.target == nil || f.target.window == nil {
		return false
	}
	want := min(len(f.tokens), s.Window)
	if s.Chunked {
		want = (len(f.tokens)-1)%s.Window + 1
	}
	return f.target.window.count() != want
}
