//go:build e2e

package table_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"rekindle/bench/simulate"
	"rekindle/bench/table"
	"rekindle/bench/trace"
	"rekindle/cache/evict"
)

const (
	agentTrace = "weka-claude-code.jsonl"
	noTraces   = "set TRACES to a folder of traces; bench/table/README.md says where to get them"
)

// BenchmarkTableHits simulates every trace in the folder TRACES.
func BenchmarkTableHits(b *testing.B) {
	folder := os.Getenv("TRACES")
	if folder == "" {
		table.Skip(b, "Token hits", noTraces)
	}
	entries, err := os.ReadDir(folder)
	must(b, err)
	entries = slices.DeleteFunc(entries, func(entry os.DirEntry) bool { return !strings.Contains(entry.Name(), ".jsonl") })
	if len(entries) == 0 {
		b.Fatalf("%s has no .jsonl file; %s", folder, noTraces)
	}
	for _, entry := range entries {
		capacities := []int64{1e6, 4e6, 16e6}
		if entry.Name() == agentTrace {
			capacities = []int64{250e3, 500e3, 1e6}
		}
		file := trace.File{Path: filepath.Join(folder, entry.Name())}
		result, err := simulate.Run(b.Context(), file.Requests(), []string{evict.Standard, evict.LRU}, capacities)
		must(b, err)
		for _, point := range result.Points {
			beside := "LRU"
			if point.Optimum != nil {
				beside += fmt.Sprintf(" (the optimum is %.1f %%)", 100**point.Optimum)
			}
			name, _, _ := strings.Cut(entry.Name(), ".jsonl")
			table.Add(b, table.Row{
				What: fmt.Sprintf("Token hits, %s, %gM tokens, default policy", name, float64(point.Capacity)/1e6), Beside: beside,
				Unit: "%", Ours: []float64{100 * point.Rates[evict.Standard]}, Theirs: []float64{100 * point.Rates[evict.LRU]},
			})
		}
	}
}
