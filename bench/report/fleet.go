package report

import (
	"github.com/dustin/go-humanize"
	"gonum.org/v1/plot/plotter"

	"rekindle/bench/fleet"
)

// Fleet reports a simulation of several engines behind the router.
type Fleet struct {
	fleet.Result
	Method Method `json:"method"`
}

func (*Fleet) kind() string { return "fleet" }

func (f *Fleet) page() page {
	shown := table{Title: "Prompt tokens served from a cache, load and TTFT", Header: []string{
		"engines", "routing", "memory %", "pooled %", "of pooled %", "store %", "peak load", "busy %", "p50 ms", "p95 ms",
	}}
	data := table{Header: []string{
		"replicas", "routing", "memory_hit_rate", "pooled_hit_rate", "store_hit_rate",
		"peak_requests", "peak_work", "utilization", "ttft_mean_ms", "ttft_p50_ms", "ttft_p95_ms",
	}}
	const pooled = "one pooled cache"
	lines := map[string]plotter.XYs{}
	for _, r := range f.Rows {
		shown.add(count(r.Replicas), label(r.Routing), number(100*r.MemoryHitRate, 1), number(100*r.PooledHitRate, 1),
			number(100*r.MemoryHitRate/r.PooledHitRate, 0).when(r.PooledHitRate > 0), number(100*r.StoreHitRate, 1).when(f.Model.Store > 0),
			number(max(r.PeakRequests, r.PeakWork), 2), number(100*r.Utilization, 0), number(r.TTFTP50, 0), number(r.TTFTP95, 0))
		data.add(count(r.Replicas), label(r.Routing), number(r.MemoryHitRate, 5), number(r.PooledHitRate, 5), number(r.StoreHitRate, 5),
			number(r.PeakRequests, 3), number(r.PeakWork, 3), number(r.Utilization, 3), number(r.TTFTMean, 1), number(r.TTFTP50, 1), number(r.TTFTP95, 1))
		lines[r.Routing] = append(lines[r.Routing], plotter.XY{X: float64(r.Replicas), Y: 100 * r.MemoryHitRate})
		if r.Routing == fleet.CacheAware {
			lines[pooled] = append(lines[pooled], plotter.XY{X: float64(r.Replicas), Y: 100 * r.PooledHitRate})
		}
	}
	c := &chart{x: axis{title: "engines", log: true, name: tokensLabel}, y: axis{title: "prompt tokens served from memory, %", fromZero: true}}
	for i, name := range []string{fleet.CacheAware, fleet.RoundRobin, pooled} {
		c.add(series{name: name, points: lines[name], colour: i, shape: i, joined: true, dashed: name == pooled})
	}

	m := f.Model
	shown.note("%s requests, %s prompt tokens, at speed %v.", humanize.Comma(int64(f.Requests)), humanize.Comma(f.PromptTokens), m.Speed)
	shown.note("An engine holds %s tokens and prefills %s a second; a reply has %s a second.", tokensLabel(float64(m.Memory)), tokensLabel(m.Prefill), tokensLabel(m.Decode))
	if m.Store > 0 {
		shown.note("The store holds %s tokens, and an engine restores %s a second.", tokensLabel(float64(m.Store)), tokensLabel(m.Restore))
	}
	shown.note("Pooled is one cache as large as all the engines' memory. Peak load is the busiest engine's over the mean, in requests or in time.")
	return page{"A simulated fleet", f.Method, []table{shown}, data, c}
}
