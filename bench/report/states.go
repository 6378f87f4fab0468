package report

import (
	"slices"
	"strconv"

	"gonum.org/v1/plot/plotter"

	"rekindle/bench"
)

// States reports the four-state replay.
type States struct {
	Rows   []bench.Row `json:"rows"`
	Method Method      `json:"method"`
}

func (*States) kind() string { return "states" }

func (s *States) page() page {
	shown := table{Header: []string{"persist", "context", "state", "trials", "TTFT ms", "min-max", "cold ÷ this", "cached/prompt", "observed", "source"}}
	data := table{Header: []string{
		"context", "state", "persist", "trials", "ttft_ms_p50", "ttft_ms_p95", "ttft_ms_min", "ttft_ms_max",
		"prompt_tokens", "cached_tokens", "observed", "source", "itl_ms_p50", "restore_ms_p50", "speedup", "identical", "reason",
	}}
	for _, r := range s.Rows {
		measured, context := r.Trials > 0, bench.ContextLabel(r.Context)
		cached := count(r.CachedTokens).when(measured && r.CachedTokens >= 0)
		spread := cell{number(r.TTFT.Min, 1).Text + "-" + number(r.TTFT.Max, 1).Text, true}
		shown.add(label(bench.OnOff(r.Persist)), cell{context, true}, label(r.State), count(r.Trials), figure(r.TTFT.P50, 1),
			spread.when(r.Trials > 1), figure(r.Speedup, 1), cell{cached.Shown() + "/" + strconv.Itoa(r.PromptTokens), true}.when(measured),
			label(r.Observed), label(r.Source))
		if reason := "At " + context + ", " + r.Reason; r.Reason != "" && !slices.Contains(shown.Notes, reason) {
			shown.Notes = append(shown.Notes, reason)
		}
		identical := ""
		if r.Identical != nil {
			identical = strconv.FormatBool(*r.Identical)
		}
		data.add(count(r.Context), label(r.State), label(strconv.FormatBool(r.Persist)), count(r.Trials),
			figure(r.TTFT.P50, all), figure(r.TTFT.P95, all), figure(r.TTFT.Min, all), figure(r.TTFT.Max, all),
			count(r.PromptTokens).when(measured && r.PromptTokens >= 0), cached, label(r.Observed), label(r.Source),
			figure(r.ITL.P50, all), figure(r.Restore.P50, all), figure(r.Speedup, all), label(identical), label(r.Reason))
	}
	s.conclude(&shown)
	return page{"Time to first token, by cache state", s.Method, []table{shown}, data, s.chart()}
}

func (s *States) conclude(t *table) {
	some := func(is func(bench.Row) bool) bool { return slices.ContainsFunc(s.Rows, is) }
	switch {
	case some(func(r bench.Row) bool { return r.Identical != nil && !*r.Identical }):
		t.note("A restored reply differs from its memory hit's.")
	case some(func(r bench.Row) bool { return r.Identical != nil }):
		t.note("Every restored reply equals its memory hit's.")
	case some(func(r bench.Row) bool {
		return r.Persist && r.Trials > 0 && (r.State == bench.Warm || r.State == bench.Restart)
	}):
		t.note("Nothing was restored from the store; `rekindle doctor` says why.")
	}
}

func (s *States) chart() *chart {
	c := &chart{
		x: axis{title: "context, tokens", log: true, name: func(v float64) string { return bench.ContextLabel(int(v)) }},
		y: axis{title: "median time to first token, ms", log: true},
	}
	persisted := slices.ContainsFunc(s.Rows, func(r bench.Row) bool { return r.Persist })
	for _, persist := range []bool{true, false} {
		for i, state := range bench.States {
			line := series{name: state, colour: i, shape: i, joined: true}
			if !persist {
				if persisted && state != bench.Restart {
					continue // it would only hide another line
				}
				line.name, line.dashed, line.colour, line.shape = state+", no persistence", true, i+3, i+1
			}
			for _, r := range s.Rows {
				if r.Persist == persist && r.State == state {
					line.points = append(line.points, plotter.XY{X: float64(r.Context), Y: r.TTFT.P50})
				}
			}
			c.add(line)
		}
	}
	return c
}
