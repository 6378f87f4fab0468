package cache

import (
	"container/list"
	"maps"
	"sort"
	"sync"
	"time"
)

// Serving is the prefix record of one request: where and when its prompt was served.
// Once recorded it does not change.
type Serving struct {
	Backend     string    `json:"backend"`
	Run         string    `json:"run"`
	Fingerprint string    `json:"fingerprint"`
	Tenant      string    `json:"tenant"`
	At          time.Time `json:"at"`
	Note        []byte    `json:"note"` // the caller's own; hashes and counts, never text
	Cuts        []Cut     `json:"-"`
	Volatile    bool      `json:"-"` // kept in memory only

	id      uint64
	element *list.Element
}

func (s *Serving) cost() int64 { return int64(16*len(s.Cuts) + 2*len(s.Note) + 512) }

// History holds the latest prefix records and small notes. They live in memory
// and are written behind, to a file of their own, so that damage to the KV file
// does not hide a restart. It is safe for concurrent use.
type History struct {
	db     *database
	budget int64
	maxAge time.Duration
	failed func(string, error)
	wake   chan struct{}

	// Lock order: flushing, then mu.
	flushing sync.Mutex
	written  *handle // the file that holds all but the changes below

	mu       sync.RWMutex
	byCut    map[string]map[uint64]*Serving // backend, cut → its latest serving there
	servings list.List                      // oldest first
	size     int64
	lastID   uint64
	notes    map[string]func() []byte
	changes  changes
}

type changes struct {
	servings map[uint64]*Serving // nil means deleted
	notes    map[string]bool
	waiting  []func()
}

func newChanges() changes { return changes{servings: map[uint64]*Serving{}, notes: map[string]bool{}} }

// Record adds a serving. Those that it extends, on the same backend, go.
func (h *History) Record(s *Serving) {
	if len(s.Cuts) == 0 {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lastID++
	s.id = h.lastID
	h.insert(s)
	if !s.Volatile {
		h.changes.servings[s.id] = s
	}
	h.trim()
}

func (h *History) insert(s *Serving) {
	cuts := h.byCut[s.Backend]
	if cuts == nil {
		cuts = map[uint64]*Serving{}
		h.byCut[s.Backend] = cuts
	}
	for i, cut := range s.Cuts {
		// An empty part, or one that ends on a whole KiB, repeats a key, so old may be s itself.
		if old := cuts[cut.Key]; old != nil && old != s && len(old.Cuts) == i+1 {
			h.unlist(old)
		}
		cuts[cut.Key] = s
	}
	s.element = h.servings.PushBack(s)
	h.size += s.cost()
}

func (h *History) unlist(s *Serving) {
	h.servings.Remove(s.element)
	h.size -= s.cost()
	if _, unwritten := h.changes.servings[s.id]; unwritten {
		delete(h.changes.servings, s.id)
	} else {
		h.changes.servings[s.id] = nil
	}
}

func (h *History) remove(s *Serving) {
	cuts := h.byCut[s.Backend]
	for _, cut := range s.Cuts {
		if cuts[cut.Key] == s {
			delete(cuts, cut.Key)
		}
	}
	h.unlist(s)
}

func (h *History) trim() {
	for h.servings.Len() > 0 {
		oldest := h.servings.Front().Value.(*Serving)
		if h.size <= h.budget && (h.maxAge <= 0 || time.Since(oldest.At) < h.maxAge) {
			return
		}
		h.remove(oldest)
	}
}

// Last returns, for each leading cut that is known, the serving that had it last on any backend.
func (h *History) Last(cuts []Cut) []*Serving {
	h.mu.RLock()
	defer h.mu.RUnlock()
	var last []*Serving
	for _, cut := range cuts {
		var latest *Serving
		for _, known := range h.byCut {
			if s := known[cut.Key]; s != nil && (latest == nil || s.id > latest.id) {
				latest = s
			}
		}
		if latest == nil {
			break
		}
		last = append(last, latest)
	}
	return last
}

// Deepest returns how many leading cuts one backend last served in a way that accept takes, and that serving.
func (h *History) Deepest(backend string, cuts []Cut, accept func(*Serving) bool) (int, *Serving) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	known := h.byCut[backend]
	// Shorter prefixes were served no earlier than longer ones, so tests of age or run are monotonic.
	n := sort.Search(len(cuts), func(i int) bool {
		s := known[cuts[i].Key]
		return s == nil || !accept(s)
	})
	if n == 0 {
		return 0, nil
	}
	return n, known[cuts[n-1].Key]
}

// Latest returns up to n of the newest servings, newest first.
func (h *History) Latest(n int) (latest []*Serving) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	for e := h.servings.Back(); e != nil && len(latest) < n; e = e.Prev() {
		latest = append(latest, e.Value.(*Serving))
	}
	return latest
}

// Note returns a value that SetNote stored, or nil.
func (h *History) Note(key string) []byte {
	h.mu.RLock()
	value := h.notes[key]
	h.mu.RUnlock()
	if value == nil {
		return nil
	}
	return value()
}

// SetNote stores a small value. It reaches the disk with the next commit.
func (h *History) SetNote(key string, value []byte) {
	h.SetNoteFunc(key, func() []byte { return value })
	h.AfterCommit(func() {})
}

// SetNoteFunc is SetNote for a value that changes more often than it is written:
// value is called when a commit is due. If it returns nil, the note is deleted.
func (h *History) SetNoteFunc(key string, value func() []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.notes[key], h.changes.notes[key] = value, true
}

// NoteKeys lists the notes.
func (h *History) NoteKeys() (keys []string) {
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
func (h *History) AfterCommit(done func()) {
	h.mu.Lock()
	h.changes.waiting = append(h.changes.waiting, done)
	h.mu.Unlock()
	select {
	case h.wake <- struct{}{}:
	default:
	}
}
