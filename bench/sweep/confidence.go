package sweep

import (
	"math/rand/v2"
	"slices"
	"sync"
)

// The verdicts on a winner.
const (
	// Clear: rounds of reruns have confirmed its lead or, in recorded figures, the gap is wide.
	Clear = "clear"
	// Unconfirmed: its trials lead, but too few rounds of reruns have shown that this is not the machine's drift.
	Unconfirmed = "unconfirmed"
	// Close: the gap is narrow, and there are no trials to resample.
	Close = "close"
	// Tie: the trials do not separate it from the rows in TiedWith.
	Tie = "tie"
)

const (
	narrowGapPct = 3
	resamples    = 2000
	// minTrialsToResample keeps one or two trials, which show next to no spread, from settling anything.
	minTrialsToResample = 3
)

// Confidence says how sure the first place is.
type Confidence struct {
	Leader  Config  `json:"leader,omitzero"`
	GapPct  float64 `json:"gap_pct"` // (first − second) ÷ first, on the rounded scores
	Verdict string  `json:"verdict,omitempty"`
	// Interval is the 95% interval of first − second, in unrounded points: over the rounds, or else a bootstrap's over the trials.
	Interval *[2]float64 `json:"interval,omitempty"`
	TiedWith []Config    `json:"tied_with,omitempty"`
}

// judge takes rows that are in order, of which the first is scored.
func judge(rows []Row, s Scoring) Confidence {
	rows = slices.DeleteFunc(slices.Clone(rows), func(r Row) bool { return !r.scored() })
	c := Confidence{Leader: rows[0].Config, Verdict: Clear}
	if len(rows) == 1 {
		return c
	}
	if first := *rows[0].Score; first > 0 {
		c.GapPct = round(100*float64(first-*rows[1].Score)/float64(first), 2)
	}
	if len(rows[0].trials) == 0 {
		if c.GapPct < narrowGapPct {
			c.Verdict = Close
		}
		return c
	}
	bootstrap := sync.OnceValue(func() [][2]float64 { return leads(rows, s) })
	first, swing, unconfirmed := rows[0], drift(rows), false
	for i, rival := range rows[1:] {
		var interval *[2]float64
		rounds := roundLeads(first, rival, s.Profile)
		ahead := true
		switch {
		case len(rounds) >= minRounds:
			interval, ahead = new(meanInterval(rounds)), mean(rounds) >= leastLead
		case min(len(first.trials), len(rival.trials)) >= minTrialsToResample:
			// A rival that was not rerun may have met the machine at its worst.
			interval, ahead = &bootstrap()[i], lead(first, rival.faster(swing), s.Profile) > 0
			unconfirmed = unconfirmed || i == 0
		}
		if i == 0 && interval != nil {
			c.Interval = &[2]float64{round(interval[0], 2), round(interval[1], 2)}
		}
		if !ahead || interval == nil || interval[0] <= 0 {
			c.Verdict, c.TiedWith = Tie, append(c.TiedWith, rival.Config)
		}
	}
	if c.Verdict == Clear && unconfirmed {
		c.Verdict = Unconfirmed
	}
	return c
}

// leads gives the 95% interval of the first row's lead over each other row. It
// resamples every row, because any of them may set the best figure of a column.
func leads(rows []Row, s Scoring) [][2]float64 {
	random := rand.New(rand.NewPCG(s.Seed, 0))
	samples := make([][]float64, len(rows)-1)
	drawn := slices.Clone(rows)
	for range resamples {
		for i, r := range rows {
			drawn[i].summarize(resample(r.trials, random))
		}
		score(drawn, s.Profile)
		for i := range samples {
			samples[i] = append(samples[i], drawn[0].exact-drawn[i+1].exact)
		}
	}
	var intervals [][2]float64
	for _, lead := range samples {
		slices.Sort(lead)
		intervals = append(intervals, [2]float64{lead[resamples/40], lead[resamples-1-resamples/40]})
	}
	return intervals
}

// resample draws starts of the engine, and then trials within each: trials of one start share its luck.
func resample(trials []trial, random *rand.Rand) []trial {
	all := starts(trials)
	drawn := make([]trial, 0, len(trials))
	for range all {
		start := all[random.IntN(len(all))]
		for range start {
			drawn = append(drawn, start[random.IntN(len(start))])
		}
	}
	return drawn
}
