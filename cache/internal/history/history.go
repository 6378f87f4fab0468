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
//  4. Every note has an owner. One that comes from requests has a tenant too, and goes with that tenant.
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

// History is safe for concurrent use.
type History struct {
	File  *boltfile.File // nil if it is in memory only
	OnAdd func(*Stored)  // if set before the first record, it is told of each record that may be stored
	wake  chan struct{}

	// Lock order: flushing, then mu.
	flushing sync.Mutex
	written  *boltfile.Handle // the file that holds all but the changes below

	mu      sync.RWMutex
	own     *index
	shared  *index // other stores' records
	lastID  uint64
	notes   map[string]func() []byte
	changes changes
}

// changes are what the file lacks.
type changes struct {
	records map[uint64]*Record // nil means deleted
	notes   map[string]func() []byte
	waiting []func()
}

func newChanges() changes {
	return changes{records: map[uint64]*Record{}, notes: map[string]func() []byte{}}
}

// New returns a history with no file.
func New(maxSize int64, maxAge time.Duration) *History {
	h := &History{wake: make(chan struct{}, 1), notes: map[string]func() []byte{}, changes: newChanges()}
	h.own, h.shared = newIndex(maxSize/4, maxAge, h.deleteFromFile), newIndex(maxSize/4, maxAge, func(*Record) {})
	return h
}

// Record makes r the latest record of its hashes on its backend. Those that it extends, on the same backend, go.
func (h *History) Record(r *Record) {
	if len(r.Hashes) == 0 {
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

func (h *History) deleteFromFile(r *Record) {
	if _, unwritten := h.changes.records[r.id]; unwritten || r.Volatile {
		delete(h.changes.records, r.id)
	} else {
		h.changes.records[r.id] = nil
	}
}

// AddShared adds other stores' records, which arrive in any order. The bucket keeps them, so the file does not.
func (h *History) AddShared(records []Stored) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for i := range records {
		r := unpack(&records[i])
		r.Backend = SharedBackend
		// When full, a newer record must not make way for an older one.
		full := h.shared.size+r.cost() > h.shared.maxSize && h.shared.records.Len() > 0
		if len(r.Hashes) == 0 || h.shared.expired(r) || full && r.At.Before(h.shared.oldest().At) {
			continue
		}
		h.shared.insert(r, true)
		h.shared.trim()
	}
}

// Last returns, for each leading hash that is known, the record that had it last on any backend, or on SharedBackend.
func (h *History) Last(hashes []PrefixHash) (last []*Record) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	backends, shared := slices.Collect(maps.Values(h.own.byHash)), h.shared.byHash[SharedBackend]
	for _, hash := range hashes {
		var latest *Record
		// A backend that lacks one hash lacks the rest, so a large fleet soon narrows to a few.
		backends = slices.DeleteFunc(backends, func(known map[uint64]*Record) bool {
			r := known[hash.Key]
			if r != nil && (latest == nil || r.id > latest.id) {
				latest = r
			}
			return r == nil
		})
		if r := shared[hash.Key]; r != nil && (latest == nil || r.At.After(latest.At)) {
			latest = r
		}
		if latest == nil {
			break
		}
		last = append(slices.Grow(last, len(hashes)-len(last)), latest)
	}
	return last
}

// Deepest returns how many leading hashes one backend last served in a way that accept takes, and that record.
func (h *History) Deepest(backend string, hashes []PrefixHash, accept func(*Record) bool) (int, *Record) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	known := h.own.byHash[backend]
	if backend == SharedBackend && known == nil {
		known = h.shared.byHash[backend]
	}
	// Shorter prefixes were served no earlier than longer ones, so a binary search works for tests of age or run.
	n := sort.Search(len(hashes), func(i int) bool {
		r := known[hashes[i].Key]
		return r == nil || !accept(r)
	})
	if n == 0 {
		return 0, nil
	}
	return n, known[hashes[n-1].Key]
}

// Latest returns up to n of this store's records, newest first.
func (h *History) Latest(n int) []*Record {
	h.mu.RLock()
	defer h.mu.RUnlock()
	latest := make([]*Record, 0, min(max(n, 0), h.own.records.Len()))
	for e := h.own.records.Back(); len(latest) < cap(latest); e = e.Prev() {
		latest = append(latest, e.Value.(*Record))
	}
	return latest
}

// AfterCommit asks for a commit, and calls done once it has succeeded or failed.
func (h *History) AfterCommit(done func()) {
	h.mu.Lock()
	h.changes.waiting = append(h.changes.waiting, done)
	h.mu.Unlock()
	select {
	case h.wake <- struct{}{}:
	default:
	}
}
