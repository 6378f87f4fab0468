package cache

import "rekindle/cache/internal/budget"

// Limit says what kept a save off the disk.
type Limit = budget.Limit

// The limits.
const (
	DailyWritesLimit = budget.DailyWritesLimit
	SizeLimit        = budget.SizeLimit
	DiskLimit        = budget.DiskLimit
	QuotaLimit       = budget.QuotaLimit
	SaveFailed       = budget.SaveFailed // the store was busy or could not write, or the KV's source broke off
)

// DiskBound reports whether it is the disk that bounds the store, and not its MaxSize.
func (s *Store) DiskBound() bool { return s.budget.DiskBound() }
