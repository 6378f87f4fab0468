// Package sweep measures a grid of engine configurations and ranks them, or
// ranks figures that were recorded elsewhere.
//
// Invariants: a score depends only on the figures of one prompt depth. A
// configuration without figures stays in the ranking, last, with its reason.
// What was measured is on disk before the next configuration starts.
package sweep

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
)

// Config names a configuration.
type Config struct {
	Quant  string `json:"quant"`
	Ctx    int    `json:"ctx"`
	KV     string `json:"kv"`
	Regime string `json:"regime"`
}

func (c Config) String() string { return fmt.Sprintf("%s %d %s %s", c.Quant, c.Ctx, c.KV, c.Regime) }

// Row is a configuration's figures at one depth. A figure that is 0 is not known.
type Row struct {
	Config
	Trials   int `json:"trials,omitempty"`
	Rejected int `json:"rejected_trials,omitempty"`

	TPS     float64 `json:"tps,omitempty"`
	TPSP95  float64 `json:"tps_p95,omitempty"`
	TTFT    float64 `json:"ttft_ms,omitempty"` // cold
	TTFTP95 float64 `json:"ttft_p95_ms,omitempty"`
	ITL     float64 `json:"itl_ms,omitempty"`
	PPL     float64 `json:"ppl,omitempty"`

	TPSStdDev   float64 `json:"tps_sd,omitempty"`
	TTFTStdDev  float64 `json:"ttft_sd_ms,omitempty"`
	PrefixTTFT  float64 `json:"prefix_ttft_ms,omitempty"`
	RestartTTFT float64 `json:"restart_ttft_ms,omitempty"`
	KVBytes     float64 `json:"kv_bytes_per_token,omitempty"`

	TPSPct  float64 `json:"tps_pct,omitempty"`
	TTFTPct float64 `json:"ttft_pct,omitempty"`
	PPLPct  float64 `json:"ppl_pct,omitempty"`
	Score   *int    `json:"score"` // nil with an Error

	Error    string   `json:"error,omitempty"`
	Warnings []string `json:"warnings,omitempty"`

	exact  float64 // the score before rounding
	trials []trial
}

// Profile weighs speed against quality.
type Profile struct {
	Name string  `json:"name"`
	TPS  float64 `json:"tps"`
	TTFT float64 `json:"ttft"`
	PPL  float64 `json:"ppl"`
}

var profiles = []Profile{{"balanced", 0.4, 0.2, 0.4}, {"latency", 0.5, 0.3, 0.2}, {"quality", 0.3, 0.2, 0.5}}

// ProfileNamed gives balanced for "".
func ProfileNamed(name string) (Profile, error) {
	for _, p := range profiles {
		if name == "" || strings.EqualFold(strings.TrimSpace(name), p.Name) {
			return p, nil
		}
	}
	return Profile{}, fmt.Errorf("there is no profile %q; use balanced, latency or quality", name)
}

// minTrialsForP95 is the number of trials from which the p95 counts beside the median.
const minTrialsForP95 = 4

func (r Row) scored() bool { return r.Error == "" }

// tail is a p95 if it counts, and otherwise 0. Recorded figures may not give their trials.
func (r Row) tail(p95 float64) float64 {
	if r.Trials > 0 && r.Trials < minTrialsForP95 {
		return 0
	}
	return p95
}

// score fills in the normalised columns and the scores.
func score(rows []Row, p Profile) {
	// Lower is better for times and perplexity, so their inverses are compared.
	tps := shares(rows, func(r *Row) float64 { return r.TPS })
	tpsTail := shares(rows, func(r *Row) float64 { return r.tail(r.TPSP95) })
	ttft := shares(rows, func(r *Row) float64 { return inverse(r.TTFT) })
	ttftTail := shares(rows, func(r *Row) float64 { return inverse(r.tail(r.TTFTP95)) })
	ppl := shares(rows, func(r *Row) float64 { return inverse(r.PPL) })
	for i := range rows {
		r := &rows[i]
		if !r.scored() {
			continue
		}
		r.TPSPct, r.TTFTPct, r.PPLPct = blend(tps[i], tpsTail[i]), blend(ttft[i], ttftTail[i]), ppl[i]
		r.exact = p.TPS*r.TPSPct + p.TTFT*r.TTFTPct + p.PPL*r.PPLPct
		if r.PPL == 0 {
			r.exact /= p.TPS + p.TTFT
		}
		// A half must be seen as one, whatever the last bits of the sum are.
		r.Score = new(int(math.RoundToEven(round(r.exact, 9))))
	}
}

// shares gives each row's figure as a percentage of the highest.
func shares(rows []Row, figure func(*Row) float64) []float64 {
	values := make([]float64, len(rows))
	best := math.SmallestNonzeroFloat64
	for i := range rows {
		if rows[i].scored() {
			values[i] = figure(&rows[i])
			best = max(best, values[i])
		}
	}
	for i := range values {
		values[i] = 100 * (values[i] / best)
	}
	return values
}

func inverse(x float64) float64 {
	if x == 0 {
		return 0
	}
	return 1 / x
}

func blend(median, tail float64) float64 {
	if tail == 0 {
		return median
	}
	return (median + tail) / 2
}

func round(x float64, decimals int) float64 {
	return math.Round(x*math.Pow10(decimals)) / math.Pow10(decimals)
}

// bestFirst orders by score. Equal scores go by TTFT, then TPS, perplexity and label.
func bestFirst(a, b Row) int {
	points := func(r Row) int { return *cmp.Or(r.Score, new(-1)) }
	return cmp.Or(
		cmp.Compare(points(b), points(a)),
		cmp.Compare(a.TTFT, b.TTFT),
		cmp.Compare(b.TPS, a.TPS),
		cmp.Compare(cmp.Or(a.PPL, math.Inf(1)), cmp.Or(b.PPL, math.Inf(1))),
		cmp.Compare(a.String(), b.String()),
	)
}

// order scores a copy of the rows and sorts it.
func order(rows []Row, p Profile) []Row {
	rows = slices.Clone(rows)
	score(rows, p)
	slices.SortFunc(rows, bestFirst)
	withPPL := slices.ContainsFunc(rows, func(r Row) bool { return r.scored() && r.PPL > 0 })
	for i := range rows {
		r := &rows[i]
		r.TPSPct, r.TTFTPct, r.PPLPct = round(r.TPSPct, 1), round(r.TTFTPct, 1), round(r.PPLPct, 1)
		if withPPL && r.scored() && r.PPL == 0 {
			r.Warnings = append(slices.Clip(r.Warnings), "no perplexity, unlike other rows: it is scored on speed alone")
		}
	}
	return rows
}
