package config

import (
	"rekindle/cache"
	"rekindle/cache/s3"
)

// Shared is the [shared] table. Without it there is no shared tier.
type Shared struct {
	s3.Config
	MaxAge   Duration `toml:"max_age"`
	MaxSize  ByteSize `toml:"max_size"`
	Timeout  Duration `toml:"timeout"`
	Interval Duration `toml:"interval"`
}

// Options are the store's. They are zero without the table.
func (c Shared) Options() (cache.SharedOptions, error) {
	if c == (Shared{}) {
		return cache.SharedOptions{}, nil
	}
	bucket, err := s3.New(c.Config)
	if err != nil {
		return cache.SharedOptions{}, badValue("shared", "%v", err)
	}
	return cache.SharedOptions{
		Bucket: bucket, MaxAge: c.MaxAge.Duration, MaxSize: int64(c.MaxSize), Timeout: c.Timeout.Duration, Interval: c.Interval.Duration,
	}, nil
}
