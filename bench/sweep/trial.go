package sweep

import (
	"math"

	"rekindle/bench"
)

// trial is one cold request that ran to its full length.
type trial struct {
	Round  int     `json:"round"` // 0, or the rerun that it belongs to
	TTFT   float64 `json:"ttft_ms"`
	Total  float64 `json:"total_ms"`
	Tokens int     `json:"tokens"`
}

func (t trial) ttft() float64 { return t.TTFT }
func (t trial) tps() float64  { return 1000 * float64(t.Tokens) / (t.Total - t.TTFT) }
func (t trial) itl() float64  { return (t.Total - t.TTFT) / float64(t.Tokens-1) }

func column(trials []trial, figure func(trial) float64) []float64 {
	values := make([]float64, len(trials))
	for i, t := range trials {
		values[i] = figure(t)
	}
	return values
}

// summarize sets the figures that the score uses.
func (r *Row) summarize(trials []trial) {
	tps, ttft := bench.Summarize(column(trials, trial.tps)), bench.Summarize(column(trials, trial.ttft))
	r.Trials, r.TPS, r.TPSP95, r.TTFT, r.TTFTP95 = len(trials), tps.P50, tps.P95, ttft.P50, ttft.P95
}

// setTrials sets every figure that comes from the trials.
func (r *Row) setTrials(trials []trial) {
	r.trials = trials
	// Once there are enough reruns, the figures are theirs alone, since only they were taken side by side.
	if all := starts(trials); len(all) > minRounds {
		trials = trials[len(all[0]):]
	}
	r.summarize(trials)
	r.ITL = bench.Summarize(column(trials, trial.itl)).P50
	r.TPSStdDev, r.TTFTStdDev = stdDev(column(trials, trial.tps)), stdDev(column(trials, trial.ttft))
}

func mean(values []float64) (sum float64) {
	for _, v := range values {
		sum += v
	}
	return sum / float64(len(values))
}

func stdDev(values []float64) float64 {
	if len(values) < 2 {
		return 0
	}
	centre, squares := mean(values), 0.0
	for _, v := range values {
		squares += (v - centre) * (v - centre)
	}
	return round(math.Sqrt(squares/float64(len(values)-1)), 3)
}
