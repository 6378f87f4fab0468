package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"
	"gonum.org/v1/plot/plotter"

	"rekindle/bench/sweep"
)

// Sweep reports a ranking of configurations.
type Sweep struct {
	sweep.Ranking
	ConfigPath string `json:"config_path,omitempty"` // of the winner's config.toml
	Method     Method `json:"method"`
}

func (*Sweep) kind() string { return "sweep" }

var configHeader = []string{"quant", "ctx", "kv", "regime"}

func configRow(c sweep.Config, rest ...cell) []cell {
	return append([]cell{label(c.Quant), count(c.Ctx), label(c.KV), label(c.Regime)}, rest...)
}

func scoreOf(r sweep.Row) cell { return count(*cmp.Or(r.Score, new(0))).when(r.Score != nil) }

func (s *Sweep) page() page {
	tables := []table{s.ranking()}
	if slices.ContainsFunc(s.Rows, func(r sweep.Row) bool { return r.TPSStdDev+r.PrefixTTFT+r.RestartTTFT > 0 }) {
		tables = append(tables, s.spread())
	}
	if len(s.Depths) > 1 {
		tables = append(tables, s.depthProfile())
	}
	return page{"Configuration sweep", s.Method, tables, s.data(), s.chart()}
}

func (s *Sweep) ranking() table {
	t := table{
		Title:  fmt.Sprintf("Ranking, %s profile", s.Profile.Name),
		Header: append(slices.Clone(configHeader), "TPS", "p95", "TTFT ms", "p95", "ITL ms", "PPL", "TPS%", "TTFT%", "PPL%", "score"),
	}
	if len(s.Depths) > 0 {
		t.Title += fmt.Sprintf(", prompts of %d tokens", s.Depths[0].Tokens)
	}
	for _, r := range s.Rows {
		t.add(configRow(r.Config, figure(r.TPS, 1), figure(r.TPSP95, 1), figure(r.TTFT, 1), figure(r.TTFTP95, 1), figure(r.ITL, 2), figure(r.PPL, 2),
			figure(r.TPSPct, 1), figure(r.TTFTPct, 1), figure(r.PPLPct, 1), scoreOf(r))...)
	}
	if s.Best != nil && len(s.Rows) > 0 {
		t.note("Best: %s, score %s.", s.Best, scoreOf(s.Rows[0]).Text)
		s.noteBaseline(&t)
		if s.Before != nil {
			t.note("Confidence before reruns, with %s first: %s.", s.Before.Leader, describe(*s.Before))
			t.note("Confidence after %d %s of reruns: %s.", s.Reruns, english.PluralWord(s.Reruns, "round", ""), describe(s.Confidence))
		} else {
			t.note("Confidence: %s.", describe(s.Confidence))
		}
	}
	for _, r := range s.Rows {
		if r.Error != "" {
			t.note("No score for %s: %s", r.Config, r.Error)
		}
		for _, warning := range r.Warnings {
			t.note("Warning for %s: %s", r.Config, warning)
		}
	}
	if s.ConfigPath != "" {
		t.note("To run the best: rekindle serve --config %s", s.ConfigPath)
	}
	return t
}

func (s *Sweep) noteBaseline(t *table) {
	b := s.Baseline
	if b == nil {
		t.note("No baseline: no label shows a precision. Name a quantization with --baseline.")
		return
	}
	perplexity := ""
	if b.PPL != nil {
		perplexity = fmt.Sprintf(", PPL %+.2f", *b.PPL)
	}
	t.note("Against the baseline, %s: score %+d, TPS %+.1f, TTFT %+.1f ms%s.", b.Config, b.Score, b.TPS, b.TTFT, perplexity)
}

func describe(c sweep.Confidence) string {
	text := fmt.Sprintf("gap %.2f%%", c.GapPct)
	if c.Interval != nil {
		text += fmt.Sprintf(", lead %.1f to %.1f points (95%%)", c.Interval[0], c.Interval[1])
	}
	switch c.Verdict {
	case sweep.Close:
		return text + "; a close call, with no trials to settle it"
	case sweep.Unconfirmed:
		return text + "; unconfirmed, since it takes three rounds of reruns to tell a lead from the machine's drift"
	case sweep.Tie:
		const named = 3
		var rivals []string
		for _, rival := range c.TiedWith[:min(named, len(c.TiedWith))] {
			rivals = append(rivals, rival.String())
		}
		if more := len(c.TiedWith) - named; more > 0 {
			rivals = append(rivals, fmt.Sprint(more, " more"))
		}
		return text + "; a tie with " + english.WordSeries(rivals, "and")
	}
	return text + "; clear"
}

func (s *Sweep) spread() table {
	t := table{
		Title:  "Spread, and TTFT in ms by cache state",
		Header: append(slices.Clone(configHeader), "trials", "rejected", "TPS sd", "cold", "cold sd", "prefix", "restart", "KV bytes/token"),
	}
	for _, r := range s.Rows {
		if r.Score != nil {
			t.add(configRow(r.Config, count(r.Trials), count(r.Rejected), figure(r.TPSStdDev, 1), figure(r.TTFT, 1), figure(r.TTFTStdDev, 1),
				figure(r.PrefixTTFT, 1), figure(r.RestartTTFT, 1), figure(r.KVBytes, 0))...)
		}
	}
	return t
}

func (s *Sweep) depthProfile() table {
	t := table{Title: "Depth profile", Header: []string{"depth", "scored", "winner", "score", "TPS", "TTFT ms", "gap %", "verdict"}}
	t.note("Scores do not compare across depths.")
	for i, d := range s.Depths {
		var best sweep.Row
		winner, scored := "none", 0
		if d.Winner != nil && len(d.Rows) > 0 {
			best, winner = d.Rows[0], d.Winner.String()
		} else {
			t.note("At %d tokens, %s", d.Tokens, d.Error)
		}
		for _, r := range d.Rows {
			if r.Score != nil {
				scored++
			} else if i > 0 && d.Winner != nil {
				t.note("At %d tokens, no score for %s: %s", d.Tokens, r.Config, r.Error)
			}
		}
		t.add(count(d.Tokens), count(scored), label(winner), scoreOf(best), figure(best.TPS, 1), figure(best.TTFT, 1),
			number(d.Confidence.GapPct, 2).when(scored > 1), label(d.Confidence.Verdict))
	}
	return t
}

// data is a table that sweep.ReadCSV reads back.
func (s *Sweep) data() table {
	t := table{Header: append(slices.Clone(configHeader),
		"tps", "ttft_ms", "itl_ms", "ppl", "tps_pct", "ttft_pct", "ppl_pct", "score", "tps_p95", "ttft_p95_ms", "tps_sd", "ttft_sd_ms",
		"prefix_ttft_ms", "restart_ttft_ms", "kv_bytes_per_token", "trials", "error", "warnings", "profile")}
	depths := s.Depths
	if len(depths) > 0 {
		t.Header = append(t.Header, "depth")
	} else {
		depths = []sweep.Depth{{Rows: s.Rows}}
	}
	for _, d := range depths {
		for _, r := range d.Rows {
			t.add(configRow(r.Config, figure(r.TPS, all), figure(r.TTFT, all), figure(r.ITL, all), figure(r.PPL, all),
				figure(r.TPSPct, 1), figure(r.TTFTPct, 1), figure(r.PPLPct, 1), scoreOf(r),
				figure(r.TPSP95, all), figure(r.TTFTP95, all), figure(r.TPSStdDev, all), figure(r.TTFTStdDev, all),
				figure(r.PrefixTTFT, all), figure(r.RestartTTFT, all), figure(r.KVBytes, all), figure(float64(r.Trials), 0),
				label(r.Error), label(strings.Join(r.Warnings, "; ")), label(s.Profile.Name), count(d.Tokens))[:len(t.Header)]...)
		}
	}
	return t
}

// chart colours by quantization and shapes by KV type. Without perplexity, it plots speed against TTFT.
func (s *Sweep) chart() *chart {
	c := &chart{x: axis{title: "perplexity (lower is better)"}, y: axis{title: "output tokens a second", fromZero: true}}
	cost := func(r sweep.Row) float64 { return r.PPL }
	if !slices.ContainsFunc(s.Rows, func(r sweep.Row) bool { return r.PPL > 0 }) {
		c.x.title, cost = "cold time to first token, ms", func(r sweep.Row) float64 { return r.TTFT }
	}
	var quants, kvs []string
	points := map[[2]string]plotter.XYs{}
	for _, r := range s.Rows {
		if r.Score != nil && cost(r) > 0 {
			quants, kvs = append(quants, r.Quant), append(kvs, r.KV)
			points[[2]string{r.Quant, r.KV}] = append(points[[2]string{r.Quant, r.KV}], plotter.XY{X: cost(r), Y: r.TPS})
		}
	}
	kvs = slices.Compact(slices.Sorted(slices.Values(kvs)))
	for colour, quant := range slices.Compact(slices.Sorted(slices.Values(quants))) {
		for shape, kv := range kvs {
			c.add(series{name: quant + " " + kv, points: points[[2]string{quant, kv}], colour: colour, shape: shape})
		}
	}
	return c
}
