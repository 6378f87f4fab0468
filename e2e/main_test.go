//go:build e2e

// Package e2e tests the built binary against real engines. Run it with `make e2e`.
package e2e

import (
	"testing"

	"rekindle/bench/rig/rigtest"
)

func TestMain(m *testing.M) { rigtest.Main(m) }

// Nearly every test uses these.
var (
	must, until, start, settledStats = rigtest.Must, rigtest.Until, rigtest.Start, rigtest.SettledStats
	tinyText, computedBy             = rigtest.TinyText, rigtest.ComputedBy
)
