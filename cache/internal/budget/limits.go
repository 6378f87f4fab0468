package budget

import (
	"errors"
	"fmt"
	"time"
)

// Limit says what kept a save off the disk. Its values are stored.
type Limit string

// The limits.
const (
	DailyWritesLimit Limit = "max_daily_writes"
	SizeLimit        Limit = "max_size"
	DiskLimit        Limit = "min_free"
	QuotaLimit       Limit = "quota"
	SaveFailed       Limit = "failed"
)

// stoppage is the latest save that a limit on the whole store has stopped.
type stoppage struct {
	Limit   Limit     `json:"limit"`
	At      time.Time `json:"at"`
	Setting int64     `json:"setting"` // the limit's value then
	Spent   int64     `json:"spent"`   // the day's writes then
}

// DiskBound reports whether it is the disk that bounds the store, and not its own size.
func (b *Budget) DiskBound() bool { return b.store.File.Room() < b.store.File.Limit() }

// limitOf names what ended a save. A tenant's quota can be read only under the write lock.
func (s *save) limitOf(err error) Limit {
	b := s.budget
	switch {
	case err == nil:
		return ""
	case errors.Is(err, errPassedOver):
		return DailyWritesLimit
	case !errors.Is(err, errNoRoom):
		return SaveFailed
	case s.locked && b.room(s.chain.Namespace.Tenant) < b.maxCost():
		return QuotaLimit
	case b.DiskBound():
		return DiskLimit
	}
	return SizeLimit
}

// noteOutcome keeps what Limited needs, and returns what ended the save. A full store that
// prefers what it has to a new chain is working as it should, so only a chain that can never fit counts.
func (s *save) noteOutcome(err error) Limit {
	b, limit := s.budget, s.limitOf(err)
	last := b.ledger.stoppage()
	switch {
	case limit == DailyWritesLimit, limit != QuotaLimit && errors.Is(err, errTooLarge):
		spent, _ := b.DailyWrites()
		known := b.Limited() != "" && last.Limit == limit
		b.ledger.change(func() { b.ledger.Stopped = stoppage{limit, time.Now(), b.setting(limit), spent} })
		if !known && b.opts.Log != nil {
			b.opts.Log.Warn("some KV is not being saved", "cause", b.Limited())
		}
	case limit == "" && len(s.added) > 0 && last.Limit != "" && last.Limit != DailyWritesLimit && time.Since(last.At) > time.Minute:
		// The minute keeps the warning through the smaller saves of the same request.
		b.ledger.change(func() { b.ledger.Stopped = stoppage{} })
	}
	return limit
}

func (l *ledger) stoppage() stoppage {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.Stopped
}

func (b *Budget) setting(limit Limit) int64 {
	if limit == DailyWritesLimit {
		return b.ledger.limit
	}
	return b.store.File.Limit()
}

// Limited names the limit that has lately stopped a save and would again, also after a restart, and what to do. It is "" if there is none.
func (b *Budget) Limited() string {
	last := b.ledger.stoppage()
	spent, daily := b.DailyWrites()
	switch {
	case time.Since(last.At) > 24*time.Hour:
	case last.Limit == DailyWritesLimit && daily > 0 && daily <= last.Setting && spent >= last.Spent:
		return fmt.Sprintf("cache.max_daily_writes is stopping saves: %s of its %s were written in the last day, "+
			"and the last quarter is for prompts that have come back and for pins; raise it to keep more", size(spent), size(daily))
	case last.Limit == DiskLimit && b.DiskBound():
		disk := b.Disk()
		return fmt.Sprintf("cache.min_free is stopping saves: the disk has %s free, and %s must stay so; free some space, or lower it", size(disk.Free), size(disk.MinFree))
	case last.Limit == SizeLimit && b.store.File.Limit() <= last.Setting:
		return "cache.max_size is stopping saves: a prompt's KV does not fit, even with all evicted that is not pinned; raise it"
	}
	return ""
}
