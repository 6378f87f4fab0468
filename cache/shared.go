package cache

import (
	"cmp"
	"time"

	"rekindle/cache/internal/history"
	"rekindle/cache/internal/tier"
)

// SharedBackend is the Backend of prefix records that came from other stores.
const SharedBackend = history.SharedBackend

// Defaults of SharedOptions.
const (
	DefaultSharedMaxAge   = 24 * time.Hour
	DefaultSharedTimeout  = 2 * time.Second
	DefaultSharedInterval = 5 * time.Second
)

type (
	// Bucket is an object store, such as that of package s3.
	Bucket = tier.Bucket
	// SharedCounters are the shared tier's figures since this start.
	SharedCounters = tier.Counters
	// SharedOptions configure the shared tier. A zero duration means its default, and Options.MaxAge applies if it is shorter.
	SharedOptions = tier.Options
)

func sharedDefaults(o SharedOptions, storeMaxAge time.Duration) SharedOptions {
	maxAge := cmp.Or(o.MaxAge, DefaultSharedMaxAge)
	o.MaxAge = min(maxAge, cmp.Or(storeMaxAge, maxAge))
	o.Timeout, o.Interval = cmp.Or(o.Timeout, DefaultSharedTimeout), cmp.Or(o.Interval, DefaultSharedInterval)
	return o
}

// ObservePrefill reports that an engine computed this many prompt tokens in
// this time. The shared tier is read only when that is expected to be faster.
func (s *Store) ObservePrefill(fingerprint string, tokens int, took time.Duration) {
	if s.tier != nil {
		s.tier.ObservePrefill(fingerprint, tokens, took)
	}
}
