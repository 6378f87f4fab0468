package cache

import (
	"container/list"
	"maps"
	"slices"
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
	db       *database
	recorded func(*Serving) // told of each new serving that may be stored
	failed   func(string, error)
	wake     chan struct{}

	// Lock order: flushing, then mu.
	flushing sync.Mutex
	written  *handle // the file that holds all but the changes below

	mu      sync.RWMutex
	own     *ledger
	heard   *ledger // through the shared tier
	lastID  uint64
	notes   map[string]func() []byte
	changes changes
}

type changes struct {
	servings map[uint64]*Serving // nil means deleted
	notes    map[string]bool
	waiting  []func()
}

func newChanges() changes { return changes{servings: map[uint64]*Serving{}, notes: map[string]bool{}} }

// maxHistorySize bounds the file. The records in memory may take a quarter of it.
const maxHistorySize = 96 << 20

// NewHistory returns a history with no file, as large as a store's can be, for simulations.
func NewHistory() *History { return newHistory(maxHistorySize, 0) }

func newHistory(maxSize int64, maxAge time.Duration) *History {
	h := &History{
		recorded: func(*Serving) {}, wake: make(chan struct{}, 1),
		heard: newLedger(maxSize/4, maxAge, func(*Serving) {}), notes: map[string]func() []byte{}, changes: newChanges(),
	}
	h.own = newLedger(maxSize/4, maxAge, h.dropped)
	return h
}

// Record adds a serving. Those that it extends, on the same backend, go.
func (h *History) Record(s *Serving) {
	if len(s.Cuts) == 0 {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lastID++
	s.id = h.lastID
	h.own.insert(s, keepNone)
	if !s.Volatile {
		h.changes.servings[s.id] = s
		h.recorded(s)
	}
	h.own.trim()
}

// dropped notes that the file must lose a serving.
func (h *History) dropped(s *Serving) {
	if _, unwritten := h.changes.servings[s.id]; unwritten || s.Volatile {
		delete(h.changes.servings, s.id)
	} else {
		h.changes.servings[s.id] = nil
	}
}

// hear adds other stores' records, which arrive in any order. The bucket keeps them, so the file does not.
func (h *History) hear(records []storedServing) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, stored := range records {
		s := stored.serving()
		s.Backend = SharedBackend
		// When full, a newer record must not make way for an older one.
		full := h.heard.size+s.cost() > h.heard.budget && h.heard.servings.Len() > 0
		if len(s.Cuts) == 0 || h.heard.expired(s) || full && s.At.Before(h.heard.servings.Front().Value.(*Serving).At) {
			continue
		}
		h.heard.insert(s, func(old *Serving) bool { return old.At.After(s.At) })
		h.heard.trim()
	}
}

// Last returns, for each leading cut that is known, the serving that had it last on any backend, or on SharedBackend.
func (h *History) Last(cuts []Cut) []*Serving {
	h.mu.RLock()
	defer h.mu.RUnlock()
	var last []*Serving
	own, heard := slices.Collect(maps.Values(h.own.byCut)), h.heard.byCut[SharedBackend]
	for _, cut := range cuts {
		var latest *Serving
		// A backend that lacks one cut lacks the rest, so a large fleet soon narrows to a few.
		own = slices.DeleteFunc(own, func(known map[uint64]*Serving) bool {
			s := known[cut.Key]
			if s != nil && (latest == nil || s.id > latest.id) {
				latest = s
			}
			return s == nil
		})
		if s := heard[cut.Key]; s != nil && (latest == nil || s.At.After(latest.At)) {
			latest = s
		}
		if latest == nil {
			break
		}
		last = append(slices.Grow(last, len(cuts)-len(last)), latest)
	}
	return last
}

// Deepest returns how many leading cuts one backend last served in a way that accept takes, and that serving.
func (h *History) Deepest(backend string, cuts []Cut, accept func(*Serving) bool) (int, *Serving) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	known := h.own.byCut[backend]
	if backend == SharedBackend && known == nil {
		known = h.heard.byCut[backend]
	}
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
	latest = slices.Grow(latest, min(n, h.own.servings.Len()))
	for e := h.own.servings.Back(); e != nil && len(latest) < n; e = e.Prev() {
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
