package main

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"rekindle/bench"
	"rekindle/bench/report"
	"rekindle/bench/simulate"
)

func (f *replayFlags) simulateTrace(cmd *cobra.Command) (report.Report, error) {
	var kvBytes uint64
	if f.trace.kvBytes != "" {
		var err error
		if kvBytes, err = humanize.ParseBytes(f.trace.kvBytes); err != nil || kvBytes == 0 {
			return nil, fmt.Errorf("--kv-bytes is %q; give the size of one token's KV, such as 128KiB", f.trace.kvBytes)
		}
	}
	capacities, err := parseCapacities(f.trace.capacities, kvBytes)
	if err != nil {
		return nil, fmt.Errorf("--capacity: %w", err)
	}
	policies := slices.Compact(strings.Fields(strings.ToLower(strings.Join(f.trace.policies, " "))))
	if len(policies) == 0 {
		return nil, errors.New("--policy is empty; give one such as lru")
	}
	progress := bench.NewProgress(cmd.ErrOrStderr())
	defer progress.Clear()
	file := f.trace.file
	file.Progress = func(percent int) { progress.Show(percent, 100, "simulating") }
	result, err := simulate.Run(cmd.Context(), file.Requests(), policies, capacities)
	if err != nil {
		return nil, err
	}
	return &report.Sizing{
		Policy: policies[0], HitRate: result.Points[0].Rates[policies[0]], Result: result, KVBytes: kvBytes,
		Method: report.Method{Machine: report.Machine(cmd.Context()), Engine: "none (simulated)", Workload: f.trace.name()},
	}, nil
}

var thousandsGroup = regexp.MustCompile(`,0\d\d(\D|$)`)

// parseCapacities reads tokens such as "500k,4M", where a k is 1000, and disk sizes such as "20GiB".
func parseCapacities(list string, kvBytes uint64) (capacities []int64, err error) {
	if thousandsGroup.MatchString(list) {
		return nil, fmt.Errorf("%q is ambiguous, as commas separate capacities; write 500000 or 500k", list)
	}
	for field := range strings.SplitSeq(list, ",") {
		text, tokens := strings.ToLower(strings.TrimSpace(field)), 0.0
		switch {
		case text == "unlimited" || text == "inf":
			capacities = append(capacities, simulate.Unlimited)
			continue
		case strings.HasSuffix(text, "b") && kvBytes == 0:
			return nil, fmt.Errorf("%q is a disk size, which needs --kv-bytes; or give tokens, such as 500k", field)
		case strings.HasSuffix(text, "b"):
			bytes, _ := humanize.ParseBytes(text) // 0 is refused below
			tokens = float64(bytes / kvBytes)
		default:
			tokens, _ = strconv.ParseFloat(strings.NewReplacer("k", "e3", "m", "e6", "g", "e9", "_", "").Replace(text), 64) // as above
		}
		if inRange := tokens >= 1 && tokens <= 1e18; !inRange {
			return nil, fmt.Errorf("%q is no capacity; give at least one token, such as 500k, 4M or unlimited", field)
		}
		capacities = append(capacities, int64(math.Round(tokens)))
	}
	return capacities, nil
}
