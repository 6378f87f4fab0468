package history

import (
	"fmt"
	"iter"
	"maps"
	"strings"

	"github.com/cespare/xxhash/v2"
)

// A note's key is OWNER/NAME. If it is a tenant's, its Kind and a digest of the tenant's name come first.

// Kind says what a tenant's note holds, and so which purges remove it. A purge of its tenant removes every kind.
type Kind string

const (
	// Figures are counts. They outlast a purge of all KV.
	Figures Kind = "\x01"
	// Requests describe single requests or conversations, and go with all KV. After a narrower purge, their owner deletes them.
	Requests Kind = "\x02"
	// Hints are made from prompts, and cost little to lose. They go with any of their tenant's KV.
	Hints Kind = "\x03"
)

const tenantPrefixBytes = 1 + 16

func tenantPrefix(kind Kind, tenant string) string {
	return fmt.Sprintf("%s%016x", kind, xxhash.Sum64String(tenant))
}

// Notes are the small values of one owner, for one tenant or for none.
type Notes struct {
	history *History
	prefix  string
}

// Notes returns an owner's notes about engines, models or the store itself.
// They have no tenant and no purge removes them, so nothing of a request belongs in them.
func (h *History) Notes(owner string) Notes { return Notes{h, owner} }

// TenantNotes are an owner's notes that come from requests.
type TenantNotes struct {
	history *History
	owner   string
	kind    Kind
}

// TenantNotes returns an owner's notes of one kind.
func (h *History) TenantNotes(owner string, kind Kind) TenantNotes {
	return TenantNotes{h, owner, kind}
}

// Of returns one tenant's.
func (t TenantNotes) Of(tenant string) Notes {
	return Notes{t.history, tenantPrefix(t.kind, tenant) + t.owner}
}

// All yields the name and value of every tenant's notes, in no order.
func (t TenantNotes) All() iter.Seq2[string, []byte] {
	return t.history.notesWhere(func(key string) (string, bool) {
		if !strings.HasPrefix(key, string(t.kind)) || len(key) < tenantPrefixBytes {
			return "", false
		}
		return strings.CutPrefix(key[tenantPrefixBytes:], t.owner+"/")
	})
}

// All yields each note's name and value, in no order.
func (n Notes) All() iter.Seq2[string, []byte] {
	return n.history.notesWhere(func(key string) (string, bool) { return strings.CutPrefix(key, n.key("")) })
}

func (h *History) notesWhere(nameOf func(key string) (string, bool)) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		h.mu.RLock()
		notes := maps.Clone(h.notes)
		h.mu.RUnlock()
		for key, value := range notes {
			if name, chosen := nameOf(key); chosen {
				if v := value(); v != nil && !yield(name, v) {
					return
				}
			}
		}
	}
}

func (n Notes) key(name string) string { return n.prefix + "/" + name }

// Note returns nil if there is none.
func (n Notes) Note(name string) []byte {
	n.history.mu.RLock()
	value := n.history.notes[n.key(name)]
	n.history.mu.RUnlock()
	if value == nil {
		return nil
	}
	return value()
}

// SetNote sets a note, and asks for a commit.
func (n Notes) SetNote(name string, value []byte) {
	n.SetNoteFunc(name, func() []byte { return value })
	n.history.AfterCommit(func() {})
}

// SetNoteFunc sets a note whose value is asked for when a commit is due. If that is nil, the note is deleted.
func (n Notes) SetNoteFunc(name string, value func() []byte) {
	h, key := n.history, n.key(name)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.notes[key], h.changes.notes[key] = value, value
}

// DeleteNote removes a note with the next commit.
func (n Notes) DeleteNote(name string) {
	n.history.mu.Lock()
	defer n.history.mu.Unlock()
	n.history.deleteNote(n.key(name))
}

// deleteNote runs under mu.
func (h *History) deleteNote(key string) {
	delete(h.notes, key)
	h.changes.notes[key] = func() []byte { return nil }
}

// notesOf gives the beginnings of the keys that go with one tenant or, given nil, with all KV.
func notesOf(tenant *string) []string {
	if tenant == nil {
		return []string{string(Requests), string(Hints)}
	}
	// The hints of no tenant may be from a release that kept all tenants' in one note.
	return []string{tenantPrefix(Figures, *tenant), tenantPrefix(Requests, *tenant), tenantPrefix(Hints, *tenant), tenantPrefix(Hints, "")}
}
