package identity

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"time"

	"rekindle/cache/internal/history"
)

// spareEntries is how many models the table keeps beyond those that are in use.
const spareEntries = 8

// seenEvery is how often the time is written of a model that an engine goes on having.
const seenEvery = time.Hour

// entry is stored as one note.
type entry struct {
	Model
	Seen time.Time `json:"seen"` // when an engine last had it, or it was imported

	running bool // an engine has had it since the table was opened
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

// Enter returns the table's model that an engine's fits, which is made if there is none.
func (t *Table) Enter(m Model) Model {
	t.mu.Lock()
	defer t.mu.Unlock()
	at := t.fitting(m)
	if at < 0 {
		return t.put(entry{t.named(m), time.Now(), true})
	}
	known := t.entries[at]
	m.Probe, m.Fingerprints, m.Aliases = known.Probe, known.Fingerprints, slices.Clone(m.Aliases)
	for _, a := range known.Aliases {
		if !slices.Contains(m.Aliases, a) && t.holds(a.Fingerprint) {
			m.Aliases = append(m.Aliases, a)
		}
	}
	if known.running && reflect.DeepEqual(m, known.Model) && t.served(m.Fingerprint()) {
		return m
	}
	return t.put(entry{m, time.Now(), true})
}

// Import is Enter for a model of another store, whose aliases are places there. It changes no model that the table has.
func (t *Table) Import(m Model) (Model, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if at := t.fitting(m); at >= 0 {
		return t.put(entry{t.entries[at].Model, time.Now(), t.entries[at].running}), nil
	}
	if m = t.named(m); slices.ContainsFunc(m.Fingerprints, t.has) {
		return Model{}, fmt.Errorf("the model %.80q has the fingerprint of another in this store", m.Label)
	}
	m.Aliases = nil
	return t.put(entry{Model: m, Seen: time.Now()}), nil
}

// fitting prefers the entry that came first with these traits. A probe may be near a later one's too, and must stay with its KV.
func (t *Table) fitting(m Model) int {
	first := m.derived()
	if at := slices.IndexFunc(t.entries, func(e entry) bool { return slices.Equal(e.Fingerprints, first) && e.Fits(m) }); at >= 0 {
		return at
	}
	return slices.IndexFunc(t.entries, func(e entry) bool { return e.Fits(m) })
}

// named gives a known model that fits no entry its fingerprints.
func (t *Table) named(m Model) Model {
	if m.Known {
		if m.Fingerprints = m.derived(); t.has(m.Fingerprint()) {
			m.Fingerprints = m.derived(m.Probe)
		}
	}
	return m
}

func (t *Table) has(fingerprint string) bool {
	return slices.ContainsFunc(t.entries, func(e entry) bool { return slices.Contains(e.Fingerprints, fingerprint) })
}

// put makes e the latest entry, and drops the oldest of those that nothing refers to.
func (t *Table) put(e entry) Model {
	kept, spare := []entry{e}, 0
	grows := !t.has(e.Fingerprint()) && len(t.entries) > spareEntries // asking what the store holds reads all its namespaces
	for _, other := range t.entries {
		if other.Fingerprint() == e.Fingerprint() {
			continue
		}
		if grows && !t.served(other.Fingerprint()) && !slices.ContainsFunc(other.StoredUnder(), t.holds) {
			if spare++; spare > spareEntries {
				t.notes.DeleteNote(other.Fingerprint())
				continue
			}
		}
		kept = append(kept, other)
	}
	t.entries = kept
	t.write(e)
	return e.Model
}

func (t *Table) write(e entry) {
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

// ProbeOf returns that of the model which saves under a fingerprint, or nil.
func (t *Table) ProbeOf(fingerprint string) Probe {
	t.mu.Lock()
	defer t.mu.Unlock()
	if at := slices.IndexFunc(t.entries, func(e entry) bool { return slices.Contains(e.Fingerprints, fingerprint) }); at >= 0 {
		return t.entries[at].Probe
	}
	return nil
}

// LastSeen says when an engine could last use the KV under each fingerprint: a time to come, if one can now.
// Calling it now and then keeps that up to date.
func (t *Table) LastSeen() map[string]time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	times := map[string]time.Time{}
	for i, e := range t.entries {
		if e.running && t.served(e.Fingerprint()) {
			if time.Since(e.Seen) > seenEvery {
				t.entries[i].Seen = time.Now()
				t.write(t.entries[i])
			}
			e.Seen = time.Now().Add(seenEvery)
		}
		for _, fingerprint := range e.StoredUnder() {
			if e.Seen.After(times[fingerprint]) {
				times[fingerprint] = e.Seen
			}
		}
	}
	return times
}
