// Package table writes the rows of the table that `make bench` prints. The
// benchmarks of several packages add to it, and bench/table/README.md has their method.
//
// Invariant: a row is printed and saved as soon as it is measured, so a run that is cut short loses none.
package table

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// fileVariable names the file that rows are appended to. Without it they are only printed.
const fileVariable = "REKINDLE_BENCH_TABLE"

const heading = "| What | rekindle | Beside | Its figure | rekindle ÷ it |\n|---|--:|---|--:|--:|\n"

// Row sets rekindle's trials beside a peer's. Trials at the same index were made in the same round.
type Row struct {
	What, Beside string
	Unit         string
	Ours, Theirs []float64
}

// String gives each side's median and range, and those of the rounds' ratios.
func (r Row) String() string {
	ratios := make([]float64, len(r.Ours))
	for i := range ratios {
		ratios[i] = r.Ours[i] / r.Theirs[i]
	}
	return fmt.Sprintf("| %s | %s | %s | %s | %s |\n", r.What, spread(r.Ours, " "+r.Unit), r.Beside, spread(r.Theirs, " "+r.Unit), spread(ratios, ""))
}

// Add prints a row, and saves it.
func Add(tb testing.TB, row Row) {
	tb.Helper()
	if len(row.Ours) == 0 || len(row.Ours) != len(row.Theirs) {
		tb.Fatalf("%s: %d trials beside %d; each round needs one of both", row.What, len(row.Ours), len(row.Theirs))
	}
	write(tb, row.String())
}

// Skip ends a benchmark that lacks an input, with a row that says so.
func Skip(tb testing.TB, what, reason string) {
	tb.Helper()
	write(tb, fmt.Sprintf("| %s | not measured: %s | | | |\n", what, reason))
	tb.SkipNow()
}

// Rounds is how many trials each side gets: ROUNDS if that is set, or else the usual number.
func Rounds(tb testing.TB, usual int) int {
	tb.Helper()
	return Setting(tb, "ROUNDS", usual)
}

// Setting reads an environment variable that holds a whole number above 0.
func Setting(tb testing.TB, name string, usual int) int {
	tb.Helper()
	text := os.Getenv(name)
	if text == "" {
		return usual
	}
	value, err := strconv.Atoi(text)
	if err != nil || value < 1 {
		tb.Fatalf("%s is %q; give a whole number, at least 1", name, text)
	}
	return value
}

func write(tb testing.TB, line string) {
	tb.Helper()
	fmt.Print(line) // the benchmark's log would hold it back, and keeps only ten lines
	path := os.Getenv(fileVariable)
	if path == "" {
		return
	}
	saved, _ := os.ReadFile(path) // no file, no rows
	if !strings.Contains(string(saved), heading) {
		line = heading + line
	}
	file, err := os.OpenFile(path, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		tb.Fatal(err)
	}
	defer file.Close()
	if _, err := file.WriteString(line); err != nil {
		tb.Fatal(err)
	}
}

func spread(samples []float64, unit string) string {
	middle := number(median(samples)) + unit
	if len(samples) == 1 {
		return middle
	}
	return fmt.Sprintf("%s (%s–%s)", middle, number(slices.Min(samples)), number(slices.Max(samples)))
}

func median(samples []float64) float64 {
	sorted, n := slices.Sorted(slices.Values(samples)), len(samples)
	return (sorted[(n-1)/2] + sorted[n/2]) / 2
}

// number keeps about three digits.
func number(value float64) string {
	switch size := math.Abs(value); {
	case size >= 100:
		return fmt.Sprintf("%.0f", value)
	case size >= 10:
		return fmt.Sprintf("%.1f", value)
	}
	return fmt.Sprintf("%.2f", value)
}
