package identity

import (
	"encoding/json"
	"reflect"
	"slices"
	"sync"
	"time"

	"rekindle/cache/internal/history"
)

// spareEntries is how many models the table keeps beyond those that are in use.
const spareEntries = 8

// entry is stored as one note.
type entry struct {
	Model
	Seen time.Time `json:"seen"` // when an engine was last found to have it, or it was imported
}

// Table has the models whose KV a store may hold. It is safe for concurrent use. Callers must not change the models that it returns.
type Table struct {
	notes         history.Notes
	holds, served func(fingerprint string) bool

	mu      sync.Mutex
	entries []entry // the one seen last comes first
}

// Open reads the table from its notes. holds reports whether the store has KV under a fingerprint, and served whether a backend can use that.
func Open(notes history.Notes, holds, served func(fingerprint string) bool) *Table {
	t := &Table{notes: notes, holds: holds, served: served}
	for _, note := range notes.All() {
		var e entry
		if json.Unmarshal(note, &e) == nil && len(e.Fingerprints) > 0 {
			t.entries = append(t.entries, e)
		}
	}
	slices.SortFunc(t.entries, func(a, b entry) int { return b.Seen.Compare(a.Seen) })
	return t
}

// Enter returns the table's model that m fits, which is made if there is none. An engine's own model
// brings its label and its aliases; those of a foreign one are places in another store.
func (t *Table) Enter(m Model, foreign bool) Model {
	t.mu.Lock()
	defer t.mu.Unlock()
	if foreign {
		m.Aliases = nil
	}
	at := slices.IndexFunc(t.entries, func(e entry) bool { return e.Fits(m) })
	switch {
	case at >= 0 && foreign:
		m = t.entries[at].Model
	case at >= 0:
		known := t.entries[at]
		m.Probe, m.Fingerprints, m.Aliases = known.Probe, known.Fingerprints, slices.Clone(m.Aliases)
		for _, a := range known.Aliases {
			if !slices.Contains(m.Aliases, a) && t.holds(a.Fingerprint) {
				m.Aliases = append(m.Aliases, a)
			}
		}
	case m.Known:
		m.Fingerprints = m.derived()
		if t.has(m.Fingerprint()) {
			m.Fingerprints = m.derived(m.Probe)
		}
	}
	if at >= 0 && reflect.DeepEqual(m, t.entries[at].Model) && at == 0 && time.Since(t.entries[at].Seen) < time.Hour {
		return m
	}
	t.put(entry{m, time.Now()})
	return m
}

func (t *Table) has(fingerprint string) bool {
	return slices.ContainsFunc(t.entries, func(e entry) bool { return e.Fingerprint() == fingerprint })
}

// put makes e the latest entry, and drops the oldest of those that nothing refers to.
func (t *Table) put(e entry) {
	kept, spare := []entry{e}, 0
	for _, other := range t.entries {
		if other.Fingerprint() == e.Fingerprint() {
			continue
		}
		if !t.served(other.Fingerprint()) && !slices.ContainsFunc(other.StoredUnder(), t.holds) {
			if spare++; spare > spareEntries {
				t.notes.DeleteNote(other.Fingerprint())
				continue
			}
		}
		kept = append(kept, other)
	}
	t.entries = kept
	note, _ := json.Marshal(e) // plain data
	t.notes.SetNote(e.Fingerprint(), note)
}

// All lists the models, the one seen last first.
func (t *Table) All() (models []Model) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.entries {
		models = append(models, e.Model)
	}
	return models
}

// Of returns the model whose KV lies under a fingerprint.
func (t *Table) Of(fingerprint string) (Model, bool) {
	models := t.All()
	at := slices.IndexFunc(models, func(m Model) bool { return slices.Contains(m.Fingerprints, fingerprint) })
	if at < 0 {
		at = slices.IndexFunc(models, func(m Model) bool { return slices.Contains(m.StoredUnder(), fingerprint) })
	}
	if at < 0 {
		return Model{}, false
	}
	return models[at], true
}
