//go:build e2e

package overhead

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"testing"

	"rekindle/backend/process"
	"rekindle/bench"
)

var (
	binaryFlag   = flag.String("binary", "", "the rekindle `executable` to measure, in place of a fresh build")
	baselineFlag = flag.String("baseline", "", "other rekindle `executables` to measure beside it, joined by colons")
)

// stubVariable has the address on which a copy of this program is to be the stub engine.
const stubVariable = "REKINDLE_BENCH_STUB"

// launched has each contender's *process.Process as a key.
var launched sync.Map

func TestMain(m *testing.M) {
	if address := os.Getenv(stubVariable); address != "" {
		fmt.Fprintln(os.Stderr, serveStub(address))
		os.Exit(1)
	}
	// The contenders have process groups of their own, which an interrupt does not reach.
	interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	defer context.AfterFunc(interrupted, func() {
		for p := range launched.Range {
			p.(*process.Process).Kill()
		}
		os.Exit(1)
	})()
	m.Run()
}

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func quantile(samples []float64, q float64) float64 {
	return slices.Sorted(slices.Values(samples))[int(q*float64(len(samples)-1)+0.5)]
}

// spread is the median of the rounds, with their range.
func spread(rounds []float64) string {
	s := bench.Summarize(rounds)
	return fmt.Sprintf("%.2f (%.2f–%.2f)", s.P50, s.Min, s.Max)
}

func ratios(rounds, beside []float64) []float64 {
	each := make([]float64, len(rounds))
	for i := range rounds {
		each[i] = rounds[i] / beside[i]
	}
	return each
}
