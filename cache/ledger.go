package cache

import (
	"container/list"
	"time"
)

// ledger finds servings by their cuts, and keeps the latest that fit its budget. History's lock guards it.
type ledger struct {
	budget  int64
	maxAge  time.Duration
	dropped func(*Serving)

	byCut    map[string]map[uint64]*Serving // backend, cut → its latest serving there
	servings list.List                      // in the order of arrival
	size     int64
}

func newLedger(budget int64, maxAge time.Duration, dropped func(*Serving)) *ledger {
	return &ledger{budget: budget, maxAge: maxAge, dropped: dropped, byCut: map[string]map[uint64]*Serving{}}
}

// insert makes s the latest serving of its cuts, except of those that keep says have a later one.
func (l *ledger) insert(s *Serving, keep func(old *Serving) bool) {
	cuts := l.byCut[s.Backend]
	if cuts == nil {
		cuts = map[uint64]*Serving{}
		l.byCut[s.Backend] = cuts
	}
	for i, cut := range s.Cuts {
		old := cuts[cut.Key]
		// An empty part, or one that ends on a whole KiB, repeats a key, so old may be s itself.
		if old == s || old != nil && keep(old) {
			continue
		}
		if old != nil && len(old.Cuts) == i+1 {
			l.remove(old)
		}
		cuts[cut.Key] = s
	}
	s.element = l.servings.PushBack(s)
	l.size += s.cost()
}

func keepNone(*Serving) bool { return false }

func (l *ledger) remove(s *Serving) {
	cuts := l.byCut[s.Backend]
	for _, cut := range s.Cuts {
		if cuts[cut.Key] == s {
			delete(cuts, cut.Key)
		}
	}
	l.servings.Remove(s.element)
	l.size -= s.cost()
	l.dropped(s)
}

func (l *ledger) expired(s *Serving) bool { return l.maxAge > 0 && time.Since(s.At) >= l.maxAge }

func (l *ledger) trim() {
	for l.servings.Len() > 0 {
		oldest := l.servings.Front().Value.(*Serving)
		if l.size <= l.budget && !l.expired(oldest) {
			return
		}
		l.remove(oldest)
	}
}

// purge takes nil for every tenant.
func (l *ledger) purge(tenant *string) {
	for e := l.servings.Front(); e != nil; {
		s := e.Value.(*Serving)
		if e = e.Next(); tenant == nil || s.Tenant == *tenant {
			l.remove(s)
		}
	}
}
