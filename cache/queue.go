package cache

import (
	"context"
	"sync"
	"time"
)

const (
	maxQueuedSaves = 256
	maxQueuedBytes = 4 << 30
	upkeepEvery    = 10 * time.Second
)

type job struct {
	bytes int64
	save  func(context.Context) error
	done  func()
}

type queue struct {
	jobs   chan job
	upkeep chan struct{}

	mu           sync.Mutex
	bytes, limit int64
	closed       bool
}

func newQueue(storeSize int64) queue {
	return queue{
		jobs: make(chan job, maxQueuedSaves), upkeep: make(chan struct{}, 1),
		limit: min(max(storeSize, 256<<20), maxQueuedBytes),
	}
}

// Enqueue runs save in the background, after the saves before it, and counts
// it as pending until then. bytes is what it holds while it waits. If the queue
// is full, save is counted as dropped and never called.
func (s *Store) Enqueue(bytes int64, save func(context.Context) error) bool {
	q := &s.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed || len(q.jobs) == cap(q.jobs) || (q.bytes > 0 && q.bytes+bytes > q.limit) {
		s.Dropped()
		return false
	}
	q.bytes += bytes
	q.jobs <- job{bytes, save, s.Pend()}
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

func (q *queue) askForUpkeep() {
	select {
	case q.upkeep <- struct{}{}:
	default:
	}
}

// runQueue ends once the queue is closed and empty; ctx only cuts upkeep short.
func (s *Store) runQueue(ctx context.Context) {
	every := upkeepEvery
	if s.opts.MaxAge > 0 {
		every = min(every, max(s.opts.MaxAge/4, 10*time.Millisecond))
	}
	tick := time.NewTicker(every)
	defer tick.Stop()
	s.keepUp(ctx)
	for {
		select {
		case j, open := <-s.queue.jobs:
			if !open {
				return
			}
			s.runJob(j)
		case <-s.queue.upkeep:
			s.keepUp(ctx)
		case <-tick.C:
			s.keepUp(ctx)
		}
	}
}

func (s *Store) runJob(j job) {
	defer j.done()
	if err := j.save(context.Background()); err != nil {
		s.Failed("save", err)
		s.Dropped()
	}
	s.queue.mu.Lock()
	defer s.queue.mu.Unlock()
	s.queue.bytes -= j.bytes
}
