package sweep

import (
	"math"
	"slices"
)

// The trials of one start of an engine share whatever else the machine was doing, so they cannot show that a
// configuration is better. Rounds of reruns can: each starts the leaders one after another, and compares them there.

// minRounds is the fewest rounds that can confirm a lead.
const minRounds = 3

// leastLead is in points. Scores are whole numbers, so a smaller lead is a tie however steady it is.
const leastLead = 1

const defaultReruns = 6

// student has the two-sided 99% points of Student's t, from two degrees of freedom on.
// The lead is judged again after each round, so it takes 99% each time to be right 95 times in 100 over a sweep.
var student = []float64{9.925, 5.841, 4.604, 4.032, 3.707, 3.499, 3.355, 3.25, 3.169}

// starts divides a row's trials by round, in order.
func starts(trials []trial) (byRound [][]trial) {
	for from, i := 0, 1; i <= len(trials); i++ {
		if i == len(trials) || trials[i].Round != trials[from].Round {
			byRound, from = append(byRound, trials[from:i]), i
		}
	}
	return byRound
}

// roundLeads gives first's lead over rival, in points, in each round of reruns that had both.
// The first pass is left out: its starts may be hours apart, and it is what chose the leaders.
func roundLeads(first, rival Row, p Profile) (leads []float64) {
	for _, own := range starts(first.trials) {
		for _, other := range starts(rival.trials) {
			if round := own[0].Round; round > 0 && round == other[0].Round {
				first.summarize(own)
				rival.summarize(other)
				leads = append(leads, lead(first, rival, p))
			}
		}
	}
	return leads
}

func lead(first, rival Row, p Profile) float64 {
	pair := []Row{first, rival}
	score(pair, p)
	return pair[0].exact - pair[1].exact
}

// meanInterval needs minRounds leads.
func meanInterval(leads []float64) [2]float64 {
	margin := student[min(len(leads)-minRounds, len(student)-1)] * stdDev(leads) / math.Sqrt(float64(len(leads)))
	return [2]float64{mean(leads) - margin, mean(leads) + margin}
}

// drift is the largest factor by which one configuration's speed has differed between two of its starts.
func drift(rows []Row) float64 {
	factor := 1.0
	for _, r := range rows {
		var tps, ttft []float64
		for _, start := range starts(r.trials) {
			r.summarize(start)
			tps, ttft = append(tps, r.TPS), append(ttft, r.TTFT)
		}
		if len(tps) > 1 {
			factor = max(factor, slices.Max(tps)/slices.Min(tps), slices.Max(ttft)/slices.Min(ttft))
		}
	}
	return factor
}

// faster is the row as it would be on a machine that is quicker by a factor.
func (r Row) faster(factor float64) Row {
	r.TPS, r.TPSP95, r.TTFT, r.TTFTP95 = r.TPS*factor, r.TPSP95*factor, r.TTFT/factor, r.TTFTP95/factor
	return r
}
