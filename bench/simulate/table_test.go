package simulate

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/dustin/go-humanize"

	"rekindle/bench/trace"
	"rekindle/cache/evict"
	"rekindle/internal/benchtable"
)

// tracesVariable names the traces, which are no part of the project: files, folders of them or patterns, separated as in PATH.
const tracesVariable = "REKINDLE_BENCH_TRACES"

// BenchmarkTableEviction sets the default policy beside LRU and the optimum, at each size that is too small for the whole trace.
func BenchmarkTableEviction(b *testing.B) {
	var paths []string
	for _, pattern := range filepath.SplitList(os.Getenv(tracesVariable)) {
		if info, err := os.Stat(pattern); err == nil && info.IsDir() {
			pattern = filepath.Join(pattern, "*.jsonl*")
		}
		found, _ := filepath.Glob(pattern) // a bad pattern finds nothing
		if len(found) == 0 {
			b.Fatalf("%s: there is no trace at %s", tracesVariable, pattern)
		}
		paths = append(paths, found...)
	}
	if len(paths) == 0 {
		benchtable.Skip(b, "Token hits, default policy", tracesVariable+" names no trace")
	}
	capacities := []int64{250e3, 500e3, 1e6, 4e6, 16e6}
	for _, path := range paths {
		result, err := Run(b.Context(), trace.File{Path: path}.Requests(), []string{evict.Default, evict.LRU}, capacities)
		if err != nil {
			b.Fatal(err)
		}
		for _, p := range result.Points {
			if result.Distinct != nil && p.Capacity >= *result.Distinct {
				break
			}
			row := benchtable.Row{
				What:   fmt.Sprintf("Token hits, %s, %s", filepath.Base(path), humanize.SI(float64(p.Capacity), "tokens")),
				Beside: "LRU", Unit: "%", Ours: []float64{100 * p.Rates[evict.Default]}, Theirs: []float64{100 * p.Rates[evict.LRU]},
			}
			if p.Optimum != nil {
				row.Beside += fmt.Sprintf(" (the optimum is %.1f %%)", 100**p.Optimum)
			}
			benchtable.Add(b, row)
		}
	}
}
