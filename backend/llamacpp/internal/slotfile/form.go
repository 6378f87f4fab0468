package slotfile

import (
	"fmt"
	"reflect"
)

// Form is one way in which slots are stored. Each has a namespace of its own.
type Form struct {
	Fingerprint, Variant string
	Whole                bool // the file as it is, as one snapshot; the fields below are then unused

	Versions
	Rows, Draft *Layout // kept as blocks
	WithDraft   bool
	Stateful    bool // a prefix also needs a snapshot of the state at its end
	// CheckpointWindow is the window of a model whose restored state must come with a checkpoint.
	CheckpointWindow int
	WindowTable      *WindowTable
}

// TokenBytes is what a block holds for each token.
func (f Form) TokenBytes() int64 { return f.Rows.TokenBytes() + f.Draft.TokenBytes() }

// FileBytes is about the size of a file with so many tokens, and a snapshot of this size.
func (f Form) FileBytes(tokens int, snapshot int64) int64 {
	if f.CheckpointWindow > 0 {
		snapshot *= 2
	}
	return int64(tokens)*f.TokenBytes() + snapshot
}

// Fits reports whether a slot file can be stored in this form.
func (f Form) Fits(file *File) bool {
	matches := func(m *memory, l *Layout) bool { return m != nil && reflect.DeepEqual(m.layout(), l) }
	if f.Whole {
		return len(file.Media) == 0
	}
	file = file.readAs(f.Rows)
	return matches(file.target, f.Rows) && f.Stateful == (file.target.state.size > 0) && (!f.WithDraft || matches(file.draft, f.Draft))
}

// Structure is what a probe has learned of an engine's slot files.
type Structure struct {
	Versions
	Known       bool // their layout is
	Rows, Draft *Layout
	Stateful    bool   // they hold more than rows
	Variant     string // tells their rows and states from those of other set-ups with the same fingerprint
	DraftSum    string // the same for a draft model; "" without one that can be stored
	Sliding     bool
	Window      int  // of a sliding model; 0 where the engine does not reveal it
	Chunked     bool // the window does not slide, but begins anew each time it is full
	Checkpoints bool // they include the engine's checkpoints, and a slot can be rebuilt from each
	// WindowTable is set if the state begins with one.
	WindowTable *WindowTable `json:",omitempty"`
	// Unindexed is what earlier releases made of a model with an index, which they took for a window.
	Unindexed *Structure `json:",omitempty"`
}

// Structure is what the probe's file shows, given the window that was measured.
// Only the engine can confirm Checkpoints.
func (f *File) Structure(window int, chunked bool) Structure {
	s := f.structure(window, chunked)
	// The engine would have taken checkpoints of a window, or have shown its size.
	if window > 0 || len(f.checkpoints) > 0 || !f.target.mayHaveIndex() {
		return s
	}
	indexed := f.indexed().structure(0, false)
	indexed.Unindexed = &s
	return indexed
}

func (f *File) structure(window int, chunked bool) Structure {
	s := Structure{Versions: f.Versions}
	if f.target == nil {
		return s
	}
	s.Known, s.Rows, s.Stateful = true, f.target.layout(), f.target.state.size > 0
	s.Sliding, s.Window, s.Chunked = f.target.window != nil && !f.target.recurrent, window, chunked
	s.Variant, s.Checkpoints = f.variant(window, chunked), len(f.checkpoints) > 0 && s.Stateful
	if w := f.target.window; f.target.beginsWithWindow() {
		s.WindowTable = &WindowTable{w.shape, w.Streams}
	}
	// A draft's state can be kept only beside the target's.
	if f.draft != nil && (s.Stateful || f.draft.state.size == 0) {
		s.Draft, s.DraftSum = f.draft.layout(), f.draftSum()
	}
	return s
}

// Split is the form for rows as blocks and state as snapshots.
func (s Structure) Split(fingerprint string) Form {
	f := Form{Fingerprint: fingerprint, Variant: s.Variant, Versions: s.Versions, Rows: s.Rows, Stateful: s.Stateful, WindowTable: s.WindowTable}
	if s.Checkpoints {
		f.CheckpointWindow = s.Window
	}
	return f
}

// Forms lists those to save in, the best first. The last fits any text.
func (s Structure) Forms(fingerprint string) (forms []Form) {
	if split := s.Split(fingerprint); s.Known {
		if s.DraftSum != "" {
			withDraft := split
			withDraft.Variant, withDraft.Draft, withDraft.WithDraft = fmt.Sprintf("%s+draft-%.12s", split.Variant, s.DraftSum), s.Draft, true
			forms = append(forms, withDraft)
		}
		forms = append(forms, split)
	}
	return append(forms, Form{Fingerprint: fingerprint, Whole: true})
}

// Sizes foretell the size of a slot file, which the engine tells only after writing it.
type Sizes struct {
	Token       int64 // of the rows
	State       int64 // of one state, without its window
	WindowToken int64
}

// Sizes are those of this file's parts, on a model with these rows.
func (f *File) Sizes(rows *Layout) (s Sizes) {
	f = f.readAs(rows)
	if f.target == nil {
		return Sizes{Token: f.Size / int64(max(len(f.Tokens), 1))}
	}
	for _, m := range []*memory{f.target, f.draft} {
		if m == nil {
			continue
		}
		s.Token, s.State = s.Token+m.layout().TokenBytes(), s.State+m.state.size
		if w := m.window; w != nil {
			s.WindowToken, s.State = s.WindowToken+w.TokenBytes(), s.State-int64(w.count())*w.TokenBytes()
		}
	}
	return s
}

// StateBytes is the size of one state whose window has so many tokens.
func (s Sizes) StateBytes(window int) int64 { return s.State + int64(window)*s.WindowToken }
