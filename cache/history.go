package cache

import (
	"slices"

	"rekindle/cache/internal/history"
)

// PrefixRecord says where and when one request's prompt was served: its Backend, Run, Fingerprint,
// Tenant and time At, the prompt's prefix hashes as Cuts, and the caller's own Note of hashes and
// counts. A Volatile one is kept in memory only. Once recorded it does not change.
type PrefixRecord = Serving

type record = history.Record[PrefixHash]

// History holds the latest prefix records and small notes. They live in memory
// and are written behind. It is safe for concurrent use.
type History struct{ inner *history.History[PrefixHash] }

// NewHistory returns a history with no file, as large as a store's can be, for simulations.
func NewHistory() *History { return &History{history.New[PrefixHash](history.MaxSize, 0)} }

// Record adds a record. Those that it extends, on the same backend, go.
func (h *History) Record(r *PrefixRecord) { h.inner.Add((*record)(r)) }

// Last returns, for each leading hash that is known, the record that had it last on any backend, or on SharedBackend.
func (h *History) Last(hashes []PrefixHash) (last []*PrefixRecord) {
	h.inner.EachLast(hashes, func(r *record) { last = append(slices.Grow(last, len(hashes)-len(last)), (*PrefixRecord)(r)) })
	return last
}

// Deepest returns how many leading hashes one backend last served in a way that accept takes, and that record.
func (h *History) Deepest(backend string, hashes []PrefixHash, accept func(*PrefixRecord) bool) (int, *PrefixRecord) {
	n, r := h.inner.Deepest(backend, hashes, func(r *record) bool { return accept((*PrefixRecord)(r)) })
	return n, (*PrefixRecord)(r)
}

// Latest returns up to n of the newest records, newest first.
func (h *History) Latest(n int) []*PrefixRecord {
	latest := make([]*PrefixRecord, 0, min(max(n, 0), 1024)) // every miss asks, so the slice is not grown step by step
	h.inner.EachLatest(n, func(r *record) { latest = append(latest, (*PrefixRecord)(r)) })
	return latest
}

// Note returns a value that SetNote stored, or nil.
func (h *History) Note(key string) []byte { return h.inner.Note(key) }

// SetNote stores a small value. It reaches the disk with the next commit.
func (h *History) SetNote(key string, value []byte) { h.inner.SetNote(key, value) }

// SetNoteFunc is SetNote for a value that changes more often than it is written:
// value is called when a commit is due. If it returns nil, the note is deleted.
func (h *History) SetNoteFunc(key string, value func() []byte) { h.inner.SetNoteFunc(key, value) }

// NoteKeys lists the notes.
func (h *History) NoteKeys() []string { return h.inner.NoteKeys() }

// AfterCommit asks for a commit, and calls done once it has succeeded or failed.
func (h *History) AfterCommit(done func()) { h.inner.AfterCommit(done) }
