//go:build !linux

package cache

// isResident turns prefetching off where it has not been measured.
func isResident([]byte) bool { return true }
