package report

import (
	"slices"

	"rekindle/bench"
	"rekindle/bench/playback"
)

// Traffic reports a trace that was played against a server.
type Traffic struct {
	playback.Result
	// Without is the same trace played again with persistence off.
	Without *playback.Result `json:"without_persistence,omitempty"`
	Method  Method           `json:"method"`
}

func (*Traffic) kind() string { return "traffic" }

func (t *Traffic) page() page {
	p := page{title: "Trace replay", method: t.Method, data: table{Header: []string{
		"run", "state", "requests", "ttft_ms_p50", "ttft_ms_p95", "ttft_ms_p99", "prompt_tokens", "cached_tokens",
		"token_hit_rate", "errors", "itl_ms_p50", "itl_ms_p95", "itl_ms_p99", "requests_per_s", "output_tokens_per_s", "seconds",
	}}}
	if t.Without == nil {
		p.addRun("", t.Result)
	} else {
		p.addRun("With persistence", t.Result)
		p.addRun("Without persistence", *t.Without)
	}
	return p
}

func (p *page) addRun(name string, r playback.Result) {
	shown := table{Title: name, Header: []string{"state", "requests", "TTFT p50 ms", "p95", "p99", "prompt tokens", "cached"}}
	row := func(state string, s playback.State, decimals int) []cell {
		return []cell{
			label(state), count(s.Count), figure(s.TTFT.P50, decimals), figure(s.TTFT.P95, decimals), figure(s.TTFT.P99, decimals),
			count(s.PromptTokens), count(s.CachedTokens).when(state != playback.Unknown && r.HitRate != nil),
		}
	}
	run := []cell{label(name)}
	for _, state := range append(slices.Clone(bench.States), playback.Unknown) {
		if s, ok := r.States[state]; ok {
			shown.add(row(state, s, 1)...)
			cells := slices.Concat(run, row(state, s, all))
			p.data.add(append(cells, make([]cell, len(p.data.Header)-len(cells))...)...)
		}
	}
	whole := playback.State{Count: r.Requests, PromptTokens: r.PromptTokens, CachedTokens: r.CachedTokens, TTFT: r.TTFT}
	shown.add(row("all", whole, 1)...)
	p.data.add(append(slices.Concat(run, row("all", whole, all)), optional(r.HitRate, 1, 4), count(r.Errors),
		figure(r.ITL.P50, all), figure(r.ITL.P95, all), figure(r.ITL.P99, all),
		number(r.RequestsPerSecond, 3), number(r.OutputTokensPerSecond, 3), number(r.Seconds, 3))...)

	if r.HitRate == nil {
		shown.note("Token hit rate: not known, as the server reported no cached tokens. Errors: %d.", r.Errors)
	} else {
		shown.note("Token hit rate: %.1f%%. Errors: %d.", 100**r.HitRate, r.Errors)
	}
	shown.note("Throughput: %.2f requests and %.1f output tokens a second, over %.1f s.", r.RequestsPerSecond, r.OutputTokensPerSecond, r.Seconds)
	if r.ITL.P99 > 0 {
		shown.note("Inter-token latency: p50 %.1f ms, p95 %.1f, p99 %.1f.", r.ITL.P50, r.ITL.P95, r.ITL.P99)
	}
	if r.Delay.P95 > r.TTFT.P50/10 {
		shown.note("Requests went late (p95 %.1f ms), behind an earlier turn or a full client; TTFT includes that.", r.Delay.P95)
	}
	for _, f := range r.Failures {
		shown.note("Failed, %d from line %d on: %s", f.Count, f.Line, f.Cause)
	}
	shown.Notes = append(shown.Notes, r.Notes...)
	p.tables = append(p.tables, shown)
}
