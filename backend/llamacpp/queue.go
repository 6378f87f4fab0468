package llamacpp

import (
	"slices"
	"sync"

	"rekindle/cache"
)

// queue orders the requests that are not admitted yet. They wait here and not in
// the engine, where the next task would destroy a slot the moment that it is free.
type queue struct {
	mu      sync.Mutex
	waiting []*waiter // in order of arrival
}

type waiter struct {
	req      *request
	doing    activity
	stepping bool // a part of its prompt is computed already, so it goes first
}

// activity is what a waiter is at. Unless it is ready, it holds up nobody.
type activity int

const (
	ready    activity = iota
	away              // tokenizing, or waiting for a task to end
	building          // reading a restore, for which a slot is kept free
)

func (q *queue) join(req *request) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting = append(q.waiting, &waiter{req: req, doing: away})
}

func (q *queue) leave(req *request) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting = slices.DeleteFunc(q.waiting, func(w *waiter) bool { return w.req == req })
}

func (q *queue) update(req *request, change func(*waiter)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, w := range q.waiting {
		if w.req == req {
			change(w)
		}
	}
}

func (q *queue) set(req *request, doing activity) { q.update(req, func(w *waiter) { w.doing = doing }) }

// isNext reports whether no other request goes before req. One that insists on a slot keeps nobody from the rest.
func (q *queue) isNext(req *request) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	var next *waiter
	for _, w := range q.waiting {
		if w.doing == ready && (w.req == req || w.req.Slot < 0) && (next == nil || w.stepping && !next.stepping) {
			next = w
		}
	}
	return next != nil && next.req == req
}

func (q *queue) count(test func(*waiter) bool) (n int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, w := range q.waiting {
		if test(w) {
			n++
		}
	}
	return n
}

func (q *queue) building() int { return q.count(func(w *waiter) bool { return w.doing == building }) }

func (q *queue) has(req *request) bool {
	return q.count(func(w *waiter) bool { return w.req == req }) > 0
}

// closestTo is the other request that shares most of its text with req, or nil.
func (q *queue) closestTo(req *request) (closest *request) {
	q.mu.Lock()
	defer q.mu.Unlock()
	most := 0
	for _, w := range q.waiting {
		if shared := cache.SharedHashes(req.Hashes, w.req.Hashes); w.req != req && w.req.Scope == req.Scope && shared > most {
			closest, most = w.req, shared
		}
	}
	return closest
}
