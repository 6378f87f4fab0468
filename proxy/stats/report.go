package stats

import (
	"cmp"
	"maps"
	"math"
	"slices"
)

// Report is the part of /stats that comes from requests.
type Report struct {
	*Period // nil if the sums are those of all time
	Breakdown
	ByContext []ContextRow `json:"by_context"`
	Misses    []MissTotals `json:"misses"` // the costliest first
	Reuse     Reuse        `json:"reuse"`
	Saved     Saved        `json:"saved"`
	Recent    []Request    `json:"recent"`  // newest first
	Running   []Running    `json:"running"` // oldest first
	Earlier   []Request    `json:"earlier"` // the last few before this start of the proxy, newest first
}

// ContextRow has the figures of one model at one context size.
type ContextRow struct {
	Model   string `json:"model"`
	Context int    `json:"context"`
	Breakdown
	// SpeedUp is the median TTFT when cold over that of each other state, where both have been timed.
	// That of Restart is of those that were restored.
	SpeedUp map[State]float64 `json:"speed_up"`
}

func newContextRow(key cellKey, of tallies) ContextRow {
	row := ContextRow{key.Model, key.Context, of.breakdown(), map[State]float64{}}
	meanTokens := func(f Figures) int64 { return f.PromptTokens / max(f.Count, 1) }
	cold := row.Row(Cold)
	for state, hit := range map[State]Figures{Prefix: row.Row(Prefix), Warm: row.Row(Warm), Restart: row.Row(Restored)} {
		// The smallest size takes in all shorter prompts, which need not be alike.
		alike := max(meanTokens(cold), meanTokens(hit)) <= 2*min(meanTokens(cold), meanTokens(hit))
		if alike && cold.TTFT.P50 > 0 && hit.TTFT.P50 > 0 {
			row.SpeedUp[state] = math.Round(100*cold.TTFT.P50/hit.TTFT.P50) / 100
		}
	}
	return row
}

// table has the tallies of each model and context size.
type table map[cellKey]tallies

// add merges the tenants.
func (t table) add(key cellKey, of tallies) {
	key.Tenant = ""
	if t[key] == nil {
		t[key] = tallies{}
	}
	t[key].merge(of)
}

func (t table) byState() tallies {
	all := tallies{}
	for _, row := range t {
		all.merge(row)
	}
	return all
}

// accounts lists one tenant's or, given nil, all. The caller holds mu.
func (r *Recorder) accounts(tenant *string) []*account {
	switch {
	case tenant == nil:
		return slices.Collect(maps.Values(r.tenants))
	case r.tenants[*tenant] == nil:
		return nil
	}
	return []*account{r.tenants[*tenant]}
}

// table copies the figures of all time.
func (r *Recorder) table(tenant *string) table {
	rows := table{}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, a := range r.accounts(tenant) {
		for key, c := range a.cells {
			rows.add(key, c.tallies)
		}
	}
	return rows
}

// Report covers one tenant or, given nil, all.
func (r *Recorder) Report(tenant *string) Report {
	rows := r.table(tenant)
	report := r.report(tenant, rows)
	report.Saved = estimateSaved(rows, prices{})
	return report
}

// report has all but the time saved.
func (r *Recorder) report(tenant *string, rows table) Report {
	states := rows.byState()
	all := states.sum(Rows...)
	report := Report{
		Breakdown: states.breakdown(), ByContext: []ContextRow{},
		Misses: all.Misses.described(), Reuse: all.Reuse.described(),
	}
	for key, row := range rows {
		if key.Context > 0 {
			report.ByContext = append(report.ByContext, newContextRow(key, row))
		}
	}
	slices.SortFunc(report.ByContext, func(a, b ContextRow) int {
		return cmp.Or(cmp.Compare(a.Model, b.Model), cmp.Compare(a.Context, b.Context))
	})
	report.Recent, report.Running, report.Earlier = r.requests(tenant)
	return report
}

func (r *Recorder) requests(tenant *string) (recent []Request, running []Running, earlier []Request) {
	var ended []numbered
	r.mu.Lock()
	for _, req := range r.running {
		if tenant == nil || req.Tenant == *tenant {
			running = append(running, req)
		}
	}
	for _, a := range r.accounts(tenant) {
		ended, earlier = append(ended, a.recent...), append(earlier, a.earlier...)
	}
	r.mu.Unlock()
	slices.SortFunc(ended, func(a, b numbered) int { return cmp.Compare(b.seq, a.seq) })
	recent = []Request{}
	for _, n := range ended[:min(len(ended), recentRequests)] {
		recent = append(recent, n.Request)
	}
	return recent, longestRunning(running), newestFirst(earlier)
}
