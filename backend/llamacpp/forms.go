package llamacpp

import (
	"fmt"
	"reflect"

	"rekindle/cache"
)

// form is one way in which slots are stored. Each has a namespace of its own.
type form struct {
	fingerprint, variant string
	whole                bool // the file as it is, as one snapshot; the fields below are then unused

	versions
	rows, draft *layout // kept as blocks
	withDraft   bool
	stateful    bool // a prefix also needs a snapshot of the state at its end
	// checkpointWindow is the window of a model whose restored state must come with a checkpoint.
	checkpointWindow int
}

func (f form) tokenBytes() int64 { return f.rows.tokenBytes() + f.draft.tokenBytes() }

// fits reports whether a slot file can be stored in this form.
func (f form) fits(file *slotFile) bool {
	matches := func(m *memory, l *layout) bool { return m != nil && reflect.DeepEqual(m.layout(), l) }
	if f.whole {
		return len(file.media) == 0
	}
	return matches(file.target, f.rows) && f.stateful == (file.target.state.size > 0) && (!f.withDraft || matches(file.draft, f.draft))
}

// structure is what the probe has learned of the engine's slot files.
type structure struct {
	versions
	Known       bool // their layout is
	Rows, Draft *layout
	Stateful    bool   // they hold more than rows
	Variant     string // tells their rows and states from those of other set-ups with the same fingerprint
	DraftSum    string // the same for a draft model; "" without one that can be stored
	Sliding     bool
	Window      int  // of a sliding model; 0 where the engine does not reveal it
	Chunked     bool // the window does not slide, but begins anew each time it is full
	Checkpoints bool // they include the engine's checkpoints, and a slot can be rebuilt from each
}

// split is the form for rows as blocks and state as snapshots.
func (s structure) split(fingerprint string) form {
	f := form{fingerprint: fingerprint, variant: s.Variant, versions: s.versions, rows: s.Rows, stateful: s.Stateful}
	if s.Checkpoints {
		f.checkpointWindow = s.Window
	}
	return f
}

// forms lists those to save in, the best first, and those to restore from.
func (p profile) forms() (saved, restored []form) {
	if split := p.split(p.Fingerprint); p.Known {
		if p.DraftSum != "" {
			withDraft := split
			withDraft.variant, withDraft.draft, withDraft.withDraft = fmt.Sprintf("%s+draft-%.12s", split.variant, p.DraftSum), p.Draft, true
			saved = append(saved, withDraft)
		}
		saved = append(saved, split)
	}
	// Earlier releases kept every slot whole that was more than plain rows.
	saved = append(saved, form{fingerprint: p.Fingerprint, whole: true})
	restored = saved
	if p.Earlier != "" {
		restored = append(restored, form{fingerprint: p.Earlier, whole: true})
		if p.Known {
			restored = append(restored, p.split(p.Earlier))
		}
	}
	return saved, restored
}

func (r *run) namespace(f form, s scope) cache.Namespace {
	return cache.Namespace{Fingerprint: f.fingerprint, Tenant: s.Tenant, Salt: s.Salt, Label: r.props.alias}.WithVariant(f.variant + s.Variant)
}
