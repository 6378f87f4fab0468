package history

import (
	"container/list"
	"time"
)

// index finds records by their prefix hashes, and keeps the latest that fit its size. History.mu guards it.
type index[H PrefixHash] struct {
	maxSize int64
	maxAge  time.Duration
	removed func(*Record[H])

	byHash  map[string]map[uint64]*Record[H] // backend, hash → its latest record there
	records list.List                        // in the order of arrival
	size    int64
}

func newIndex[H PrefixHash](maxSize int64, maxAge time.Duration, removed func(*Record[H])) *index[H] {
	return &index[H]{maxSize: maxSize, maxAge: maxAge, removed: removed, byHash: map[string]map[uint64]*Record[H]{}}
}

// insert makes r the latest record of its hashes. With byTime, a hash that has a later record keeps it.
func (x *index[H]) insert(r *Record[H], byTime bool) {
	known := x.byHash[r.Backend]
	if known == nil {
		known = map[uint64]*Record[H]{}
		x.byHash[r.Backend] = known
	}
	for i, hash := range r.Cuts {
		old := known[keyOf(hash)]
		// An empty part, or one that ends on a whole KiB, repeats a key, so old may be r itself.
		if old == r || old != nil && byTime && old.At.After(r.At) {
			continue
		}
		if old != nil && len(old.Cuts) == i+1 { // r extends it
			x.remove(old)
		}
		known[keyOf(hash)] = r
	}
	r.element = x.records.PushBack(r)
	x.size += r.cost()
}

func (x *index[H]) remove(r *Record[H]) {
	known := x.byHash[r.Backend]
	for _, hash := range r.Cuts {
		if known[keyOf(hash)] == r {
			delete(known, keyOf(hash))
		}
	}
	x.records.Remove(r.element)
	x.size -= r.cost()
	x.removed(r)
}

func (x *index[H]) expired(r *Record[H]) bool { return x.maxAge > 0 && time.Since(r.At) >= x.maxAge }

func (x *index[H]) oldest() *Record[H] { return x.records.Front().Value.(*Record[H]) }

func (x *index[H]) trim() {
	for x.records.Len() > 0 && (x.size > x.maxSize || x.expired(x.oldest())) {
		x.remove(x.oldest())
	}
}

func (x *index[H]) purge(goes func(*Record[H]) bool) {
	for e := x.records.Front(); e != nil; {
		r := e.Value.(*Record[H])
		e = e.Next()
		if goes(r) {
			x.remove(r)
		}
	}
	// A shared prefix whose latest record has gone goes back to the one before.
	for e := x.records.Back(); e != nil; e = e.Prev() {
		r := e.Value.(*Record[H])
		for _, hash := range r.Cuts {
			if known := x.byHash[r.Backend]; known[keyOf(hash)] == nil {
				known[keyOf(hash)] = r
			}
		}
	}
}
