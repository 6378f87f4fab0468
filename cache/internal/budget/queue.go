package budget

import (
	"context"
	"sync"
)

// MaxQueuedSaves bounds the queue's length.
const MaxQueuedSaves = 256

type job struct {
	bytes int64
	save  func(context.Context) error
}

type queue struct {
	jobs     chan job
	maxBytes int64

	mu     sync.Mutex
	bytes  int64
	closed bool
}

// Enqueue runs save in the background, after the saves before it. bytes is what it holds while it waits.
func (b *Budget) Enqueue(bytes int64, save func(context.Context) error) bool {
	q := &b.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed || len(q.jobs) == cap(q.jobs) || (q.bytes > 0 && q.bytes+bytes > q.maxBytes) {
		b.SavesDropped.Add(1)
		return false
	}
	q.bytes += bytes
	b.PendingSaves.Add(1)
	q.jobs <- job{bytes, save}
	return true
}

func (q *queue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.closed {
		q.closed = true
		close(q.jobs)
	}
}

// runQueue ends once the queue is closed and empty.
func (b *Budget) runQueue() {
	for j := range b.queue.jobs {
		if err := j.save(context.Background()); err != nil {
			b.store.File.Failed("save", err)
			b.SavesDropped.Add(1)
		}
		b.queue.mu.Lock()
		b.queue.bytes -= j.bytes
		b.queue.mu.Unlock()
		b.PendingSaves.Add(-1)
	}
}
