//go:build !linux && !darwin

package boltfile

import "os"

// Only Linux and macOS get hints about their page caches.

func isResident([]byte) bool { return true }

func readSoon(_ *os.File, _, _ int64) {}

type pageWarmer struct{}

func newPageWarmer(string) pageWarmer { return pageWarmer{} }

func (pageWarmer) warm(_, _ int64) {}

func (pageWarmer) close() {}

func writeBehind(*os.File) (stop func()) { return func() {} }
