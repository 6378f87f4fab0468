package cache

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

// Counters are the store's figures since this start.
type Counters struct {
	Bytes         int64 `json:"bytes"`     // what the files take on the disk
	MaxBytes      int64 `json:"max_bytes"` // MaxSize, or less if that is all that the disk has room for
	DiskFree      int64 `json:"disk_free"`
	MinFree       int64 `json:"min_free"`
	BytesWritten  int64 `json:"bytes_written"`  // KV committed
	BytesRead     int64 `json:"bytes_read"`     // KV verified and handed out
	HandoverBytes int64 `json:"handover_bytes"` // passed through files on the way to or from an engine
	BlocksEvicted int64 `json:"blocks_evicted"`
	PendingSaves  int64 `json:"pending_saves"`
	SavesDropped  int64 `json:"saves_dropped"`
	Errors        int64 `json:"errors"`
	// TokenMismatches counts prompts of which an engine made other tokens than its adapter had expected.
	TokenMismatches int64 `json:"token_mismatches"`
	// DailyWrites is what the store has written in the last day, also before this start. MaxDailyWrites is its limit, or 0.
	DailyWrites    int64 `json:"daily_writes"`
	MaxDailyWrites int64 `json:"max_daily_writes"`
	// SavesPassedOver were left out, whole or in part, to stay within that limit. TokensPassedOver is what they did not store.
	SavesPassedOver  int64 `json:"saves_passed_over"`
	TokensPassedOver int64 `json:"tokens_passed_over"`
	// Limited names the limit that is keeping KV off the disk, and what to do. It is empty while none is.
	Limited string `json:"limited,omitempty"`

	Shared *SharedCounters `json:"shared,omitempty"` // nil without a shared tier
}

// counts are those that no part of the store keeps itself.
type counts struct {
	read, handover, errors, mismatches atomic.Int64

	mu     sync.Mutex
	logged map[string]time.Time // when each step's failure was last logged
}

// Counters returns the current figures.
func (s *Store) Counters() Counters {
	// Read first: whoever sees 0 here must also see everything that those saves counted.
	pending := s.budget.PendingSaves.Load()
	var shared *SharedCounters
	if s.tier != nil {
		shared = s.tier.Counters()
	}
	daily, maxDaily := s.budget.DailyWrites()
	kv, records, disk := s.blocks.File, s.history.File, s.budget.Disk()
	maxBytes := kv.Limit() + records.Limit()
	if kv.Room() < kv.Limit() {
		maxBytes = kv.Room() + records.Size()
	}
	return Counters{
		Bytes: kv.Size() + records.Size(), MaxBytes: maxBytes, DiskFree: disk.Free, MinFree: disk.MinFree,
		BytesWritten: s.budget.BytesWritten.Load(), BytesRead: s.counts.read.Load(), HandoverBytes: s.counts.handover.Load(),
		BlocksEvicted: s.budget.BlocksEvicted.Load(), PendingSaves: pending, SavesDropped: s.budget.SavesDropped.Load(),
		Errors: s.counts.errors.Load(), TokenMismatches: s.counts.mismatches.Load(), Shared: shared,
		Limited:     s.budget.Limited(),
		DailyWrites: daily, MaxDailyWrites: maxDaily, SavesPassedOver: s.budget.SavesPassedOver.Load(), TokensPassedOver: s.budget.TokensPassedOver.Load(),
	}
}

// CountDrop counts a save that was wanted and will not happen.
func (s *Store) CountDrop() { s.budget.SavesDropped.Add(1) }

// CountMismatch counts a prompt whose tokens an adapter guessed wrongly.
func (s *Store) CountMismatch() { s.counts.mismatches.Add(1) }

// CountHandover counts the bytes of a hand-over file.
func (s *Store) CountHandover(bytes int64) { s.counts.handover.Add(bytes) }

// Failed counts a cache failure. what names the step in fixed words; a step
// that keeps failing is logged once a minute. A cancelled request is no failure.
func (s *Store) Failed(what string, err error) {
	if errors.Is(err, context.Canceled) {
		return
	}
	c := &s.counts
	c.errors.Add(1)
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.logged[what]) >= time.Minute {
		c.logged[what] = time.Now()
		s.opts.Log.Warn("cache failure; requests are served as misses", "step", what, "error", err)
	}
}
