package main

import (
	"rekindle/cache"
	"rekindle/cache/s3"
)

// sharedConfig is the [shared] table. Without it there is no shared tier.
type sharedConfig struct {
	s3.Config
	MaxAge   duration `toml:"max_age"`
	MaxSize  byteSize `toml:"max_size"`
	Timeout  duration `toml:"timeout"`
	Interval duration `toml:"interval"`
}

func (c sharedConfig) options() (cache.SharedOptions, error) {
	if c == (sharedConfig{}) {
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
