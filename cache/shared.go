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

// Bucket is an object store, such as that of package s3.
type Bucket tier.Bucket

// SharedCounters are the shared tier's figures since this start.
type SharedCounters tier.Counters

// SharedOptions configure the shared tier. A zero duration means its default.
type SharedOptions struct {
	Bucket   Bucket        // nil means no shared tier
	MaxAge   time.Duration // older packs are deleted; Options.MaxAge applies if it is shorter
	MaxSize  int64         // beyond this many bytes the oldest packs are deleted; 0 sets no limit
	Timeout  time.Duration // of one read from the bucket
	Interval time.Duration // between uploads, and between looks at what others uploaded
}

func (o SharedOptions) withDefaults(storeMaxAge time.Duration) tier.Options {
	maxAge := cmp.Or(o.MaxAge, DefaultSharedMaxAge)
	return tier.Options{
		MaxAge: min(maxAge, cmp.Or(storeMaxAge, maxAge)), MaxSize: o.MaxSize,
		Timeout: cmp.Or(o.Timeout, DefaultSharedTimeout), Interval: cmp.Or(o.Interval, DefaultSharedInterval),
	}
}

// ObservePrefill reports that an engine computed this many prompt tokens in
// this time. The shared tier is read only when that is expected to be faster.
func (s *Store) ObservePrefill(fingerprint string, tokens int, took time.Duration) {
	if s.tier != nil {
		s.tier.ObservePrefill(fingerprint, tokens, took)
	}
}
