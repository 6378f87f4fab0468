package cache

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

// Counters are the store's figures since this start.
type Counters struct {
	Bytes         int64 `json:"bytes"` // of the files, free pages included
	MaxBytes      int64 `json:"max_bytes"`
	BytesWritten  int64 `json:"bytes_written"`  // KV committed
	BytesRead     int64 `json:"bytes_read"`     // KV verified and handed out
	HandoverBytes int64 `json:"handover_bytes"` // passed through files on the way to or from an engine
	BlocksEvicted int64 `json:"blocks_evicted"`
	PendingSaves  int64 `json:"pending_saves"`
	SavesDropped  int64 `json:"saves_dropped"`
	Errors        int64 `json:"errors"`
	// TokenMismatches counts prompts of which an engine made other tokens than its adapter had expected.
	TokenMismatches int64 `json:"token_mismatches"`

	Shared *SharedCounters `json:"shared,omitempty"` // nil without a shared tier
}

type tally struct {
	written, read, handover, evicted, pending, dropped, errors, mismatches atomic.Int64

	log    *slog.Logger
	mu     sync.Mutex
	logged map[string]time.Time
}

// Counters returns the current figures.
func (s *Store) Counters() Counters {
	t := &s.tally
	// Read first: whoever sees 0 here must also see everything that those saves counted.
	pending := t.pending.Load()
	var shared *SharedCounters
	if s.shared != nil {
		shared = s.shared.counters()
	}
	return Counters{
		Bytes: s.db.size() + s.history.db.size(), MaxBytes: s.opts.MaxSize,
		BytesWritten: t.written.Load(), BytesRead: t.read.Load(), HandoverBytes: t.handover.Load(),
		BlocksEvicted: t.evicted.Load(), PendingSaves: pending, SavesDropped: t.dropped.Load(), Errors: t.errors.Load(),
		TokenMismatches: t.mismatches.Load(), Shared: shared,
	}
}

// Pend counts one pending save until done is called. Further calls of done do nothing.
func (s *Store) Pend() (done func()) {
	s.tally.pending.Add(1)
	return sync.OnceFunc(func() { s.tally.pending.Add(-1) })
}

// Dropped counts a save that was wanted and will not happen.
func (s *Store) Dropped() { s.tally.dropped.Add(1) }

// Mismatched counts a prompt whose tokens an adapter guessed wrongly.
func (s *Store) Mismatched() { s.tally.mismatches.Add(1) }

// HandedOver counts the bytes of a hand-over file.
func (s *Store) HandedOver(bytes int64) { s.tally.handover.Add(bytes) }

// Failed counts a cache failure. what names the step in fixed words; a step
// that keeps failing is logged once a minute. A cancelled request is no failure.
func (s *Store) Failed(what string, err error) {
	if errors.Is(err, context.Canceled) {
		return
	}
	t := &s.tally
	t.errors.Add(1)
	t.mu.Lock()
	defer t.mu.Unlock()
	if time.Since(t.logged[what]) < time.Minute {
		return
	}
	if t.logged == nil {
		t.logged = map[string]time.Time{}
	}
	t.logged[what] = time.Now()
	t.log.Warn("cache failure; requests are served as misses", "step", what, "error", err)
}
