package history

import (
	"container/list"
	"time"
)

// index finds records by their prefix hashes, and keeps the latest that fit its size. History.mu guards it.
type index struct {
	maxSize int64
	maxAge  time.Duration
	removed func(*Record)

	byHash  map[string]map[uint64]*Record // backend, hash → its latest record there
	records list.List                     // in the order of arrival
	size    int64
}

func newIndex(maxSize int64, maxAge time.Duration, removed func(*Record)) *index {
	return &index{maxSize: maxSize, maxAge: maxAge, removed: removed, byHash: map[string]map[uint64]*Record{}}
}

// insert makes r the latest record of its hashes. With byTime, a hash that has a later record keeps it.
func (x *index) insert(r *Record, byTime bool) {
	known := x.byHash[r.Backend]
	if known == nil {
		known = map[uint64]*Record{}
		x.byHash[r.Backend] = known
	}
	for i, hash := range r.Hashes {
		old := known[hash.Key]
		// An empty part, or one that ends on a whole KiB, repeats a key, so old may be r itself.
		if old == r || old != nil && byTime && old.At.After(r.At) {
			continue
		}
		if old != nil && len(old.Hashes) == i+1 { // r extends it
			x.remove(old)
		}
		known[hash.Key] = r
	}
	r.element = x.records.PushBack(r)
	x.size += r.cost()
}

func (x *index) remove(r *Record) {
	known := x.byHash[r.Backend]
	for _, hash := range r.Hashes {
		if known[hash.Key] == r {
			delete(known, hash.Key)
		}
	}
	x.records.Remove(r.element)
	x.size -= r.cost()
	x.removed(r)
}

func (x *index) expired(r *Record) bool { return x.maxAge > 0 && time.Since(r.At) >= x.maxAge }

func (x *index) oldest() *Record { return x.records.Front().Value.(*Record) }

func (x *index) trim() {
	for x.records.Len() > 0 && (x.size > x.maxSize || x.expired(x.oldest())) {
		x.remove(x.oldest())
	}
}

func (x *index) purge(goes func(*Record) bool) {
	for e := x.records.Front(); e != nil; {
		r := e.Value.(*Record)
		e = e.Next()
		if goes(r) {
			x.remove(r)
		}
	}
	// A shared prefix whose latest record has gone goes back to the one before.
	for e := x.records.Back(); e != nil; e = e.Prev() {
		r := e.Value.(*Record)
		for _, hash := range r.Hashes {
			if known := x.byHash[r.Backend]; known[hash.Key] == nil {
				known[hash.Key] = r
			}
		}
	}
}
