// Package history remembers where and when each prompt prefix was served, and
// keeps small notes. It has a file of its own, so that damage to the KV file
// does not hide a restart.
//
// Invariants:
//
//  1. Everything is answered from memory. The file is written behind, and no
//     caller waits for it unless it asks to.
//  2. Memory is the truth: after a failed commit or in a new file, all of it is written again.
//  3. Records hold hashes and counts, never text. A volatile one never leaves memory.
package history

import (
	"maps"
	"slices"
	"sort"
	"sync"
	"time"

	"rekindle/cache/internal/boltfile"
)

const (
	// MaxSize bounds the file. The records in memory may take a quarter of the file's size.
	MaxSize = 96 << 20
	// SharedBackend is the Backend of records that came from other stores.
	SharedBackend = "shared"
)

// History is safe for concurrent use. The methods of cache.History document its lookups and notes.
type History[H PrefixHash] struct {
	File  *boltfile.File // nil if it is in memory only
	OnAdd func(*Stored)  // if set before the first Add, it is told of each record that may be stored
	wake  chan struct{}

	// Lock order: flushing, then mu.
	flushing sync.Mutex
	written  *boltfile.Handle // the file that holds all but the changes below

	mu      sync.RWMutex
	own     *index[H]
	shared  *index[H] // other stores' records
	lastID  uint64
	notes   map[string]func() []byte
	changes changes[H]
}

// changes are what the file lacks.
type changes[H PrefixHash] struct {
	records map[uint64]*Record[H] // nil means deleted
	notes   map[string]func() []byte
	waiting []func()
}

func newChanges[H PrefixHash]() changes[H] {
	return changes[H]{records: map[uint64]*Record[H]{}, notes: map[string]func() []byte{}}
}

// New returns a history with no file.
func New[H PrefixHash](maxSize int64, maxAge time.Duration) *History[H] {
	h := &History[H]{wake: make(chan struct{}, 1), notes: map[string]func() []byte{}, changes: newChanges[H]()}
	h.own, h.shared = newIndex(maxSize/4, maxAge, h.deleteFromFile), newIndex(maxSize/4, maxAge, func(*Record[H]) {})
	return h
}

// Add makes r the latest record of its hashes on its backend.
func (h *History[H]) Add(r *Record[H]) {
	if len(r.Cuts) == 0 {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lastID++
	r.id = h.lastID
	h.own.insert(r, false)
	if !r.Volatile {
		h.changes.records[r.id] = r
		if h.OnAdd != nil {
			h.OnAdd(r.pack())
		}
	}
	h.own.trim()
}

func (h *History[H]) deleteFromFile(r *Record[H]) {
	if _, unwritten := h.changes.records[r.id]; unwritten || r.Volatile {
		delete(h.changes.records, r.id)
	} else {
		h.changes.records[r.id] = nil
	}
}

// AddShared adds other stores' records, which arrive in any order. The bucket keeps them, so the file does not.
func (h *History[H]) AddShared(records []Stored) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for i := range records {
		r := unpack[H](&records[i])
		r.Backend = SharedBackend
		// When full, a newer record must not make way for an older one.
		full := h.shared.size+r.cost() > h.shared.maxSize && h.shared.records.Len() > 0
		if len(r.Cuts) == 0 || h.shared.expired(r) || full && r.At.Before(h.shared.oldest().At) {
			continue
		}
		h.shared.insert(r, true)
		h.shared.trim()
	}
}

// EachLast visits, for each leading hash that is known, the record that had it last.
func (h *History[H]) EachLast(hashes []H, visit func(*Record[H])) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	backends, shared := slices.Collect(maps.Values(h.own.byHash)), h.shared.byHash[SharedBackend]
	for _, hash := range hashes {
		var latest *Record[H]
		// A backend that lacks one hash lacks the rest, so a large fleet soon narrows to a few.
		backends = slices.DeleteFunc(backends, func(known map[uint64]*Record[H]) bool {
			r := known[keyOf(hash)]
			if r != nil && (latest == nil || r.id > latest.id) {
				latest = r
			}
			return r == nil
		})
		if r := shared[keyOf(hash)]; r != nil && (latest == nil || r.At.After(latest.At)) {
			latest = r
		}
		if latest == nil {
			return
		}
		visit(latest)
	}
}

// Deepest counts the leading hashes whose last record on a backend accept takes.
func (h *History[H]) Deepest(backend string, hashes []H, accept func(*Record[H]) bool) (int, *Record[H]) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	known := h.own.byHash[backend]
	if backend == SharedBackend && known == nil {
		known = h.shared.byHash[backend]
	}
	// Shorter prefixes were served no earlier than longer ones, so a binary search works for tests of age or run.
	n := sort.Search(len(hashes), func(i int) bool {
		r := known[keyOf(hashes[i])]
		return r == nil || !accept(r)
	})
	if n == 0 {
		return 0, nil
	}
	return n, known[keyOf(hashes[n-1])]
}

// EachLatest visits up to n of this store's records, newest first.
func (h *History[H]) EachLatest(n int, visit func(*Record[H])) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	for e := h.own.records.Back(); e != nil && n > 0; e, n = e.Prev(), n-1 {
		visit(e.Value.(*Record[H]))
	}
}

// Note returns nil if there is none.
func (h *History[H]) Note(key string) []byte {
	h.mu.RLock()
	value := h.notes[key]
	h.mu.RUnlock()
	if value == nil {
		return nil
	}
	return value()
}

// SetNoteFunc sets a note whose value is asked for when a commit is due.
func (h *History[H]) SetNoteFunc(key string, value func() []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.notes[key], h.changes.notes[key] = value, value
}

// DeleteNote removes a note with the next commit.
func (h *History[H]) DeleteNote(key string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.notes, key)
	h.changes.notes[key] = func() []byte { return nil }
}

// NoteKeys lists the notes.
func (h *History[H]) NoteKeys() (keys []string) {
	h.mu.RLock()
	notes := maps.Clone(h.notes)
	h.mu.RUnlock()
	for key, value := range notes {
		if value() != nil {
			keys = append(keys, key)
		}
	}
	return keys
}

// AfterCommit asks for a commit, and calls done once it has succeeded or failed.
func (h *History[H]) AfterCommit(done func()) {
	h.mu.Lock()
	h.changes.waiting = append(h.changes.waiting, done)
	h.mu.Unlock()
	select {
	case h.wake <- struct{}{}:
	default:
	}
}

// SetNote sets a note, and asks for a commit.
func (h *History[H]) SetNote(key string, value []byte) {
	h.SetNoteFunc(key, func() []byte { return value })
	h.AfterCommit(func() {})
}
