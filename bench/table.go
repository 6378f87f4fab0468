package bench

import (
	"encoding/csv"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

// ContextLabel writes 2048 as "2K".
func ContextLabel(tokens int) string {
	if tokens%1024 == 0 {
		return fmt.Sprint(tokens/1024, "K")
	}
	return strconv.Itoa(tokens)
}

func onOff(on bool) string {
	if on {
		return "on"
	}
	return "off"
}

// WriteTable prints rows for a person, with what they prove below.
func WriteTable(w io.Writer, rows []Row) error {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintln(table, "persist\tcontext\tstate\ttrials\tTTFT ms\tmin-max\tcold ÷ this\tcached/prompt\tobserved\tsource\t")
	for _, row := range rows {
		fmt.Fprintf(table, "%s\t%s\t%s\t%d\t", onOff(row.Persist), ContextLabel(row.Context), row.State, row.Trials)
		if row.Trials == 0 {
			fmt.Fprintf(table, "-\t-\t-\t-\t-\t-\t  %s\n", row.Reason)
			continue
		}
		spread, speedup, cached := "-", "-", "?"
		if row.Trials > 1 {
			spread = fmt.Sprintf("%.1f-%.1f", row.TTFT.Min, row.TTFT.Max)
		}
		if row.Speedup > 0 {
			speedup = fmt.Sprintf("%.1f", row.Speedup)
		}
		if row.CachedTokens >= 0 {
			cached = strconv.Itoa(row.CachedTokens)
		}
		fmt.Fprintf(table, "%.1f\t%s\t%s\t%s/%d\t%s\t%s\t\n", row.TTFT.P50, spread, speedup, cached, row.PromptTokens, row.Observed, row.Source)
	}
	table.Flush()
	_, err := io.WriteString(w, text.String()+conclusion(rows))
	return err
}

func conclusion(rows []Row) string {
	switch {
	case slices.ContainsFunc(rows, func(r Row) bool { return r.Identical != nil && !*r.Identical }):
		return "\nA restored reply differs from its memory hit's.\n"
	case slices.ContainsFunc(rows, func(r Row) bool { return r.Identical != nil }):
		return "\nEvery restored reply equals its memory hit's.\n"
	case slices.ContainsFunc(rows, func(r Row) bool { return r.Persist && r.Trials > 0 && (r.State == Warm || r.State == Restart) }):
		return "\nNothing was restored from the store; `rekindle doctor` says why.\n"
	}
	return ""
}

// WriteCSV prints a header and a line a row. What was not measured is empty.
func WriteCSV(w io.Writer, rows []Row) error {
	lines := [][]string{{
		"context", "state", "persist", "trials", "ttft_ms_p50", "ttft_ms_p95", "ttft_ms_min", "ttft_ms_max",
		"prompt_tokens", "cached_tokens", "observed", "source", "itl_ms_p50", "restore_ms_p50", "speedup", "identical", "reason",
	}}
	figure := func(value float64) string {
		if value == 0 {
			return ""
		}
		return strconv.FormatFloat(value, 'f', -1, 64)
	}
	for _, row := range rows {
		count := func(tokens int) string {
			if row.Trials == 0 || tokens < 0 {
				return ""
			}
			return strconv.Itoa(tokens)
		}
		identical := ""
		if row.Identical != nil {
			identical = strconv.FormatBool(*row.Identical)
		}
		lines = append(lines, []string{
			strconv.Itoa(row.Context), row.State, strconv.FormatBool(row.Persist), strconv.Itoa(row.Trials),
			figure(row.TTFT.P50), figure(row.TTFT.P95), figure(row.TTFT.Min), figure(row.TTFT.Max),
			count(row.PromptTokens), count(row.CachedTokens), row.Observed, row.Source,
			figure(row.ITL.P50), figure(row.Restore.P50), figure(row.Speedup), identical, row.Reason,
		})
	}
	return csv.NewWriter(w).WriteAll(lines)
}
