package sweep

import (
	"math/rand/v2"
	"slices"
	"testing"
)

var balanced = Scoring{Profile: profiles[0]}

func figures(quant string, tps, ttft, ppl float64) Row {
	return Row{Config: Config{quant, 4096, "k16v16", "default"}, TPS: tps, TTFT: ttft, PPL: ppl}
}

func ranked(t *testing.T, s Scoring, rows ...Row) Ranking {
	t.Helper()
	r, err := Rank([]Depth{{Rows: rows}}, s)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func scoreOf(r Ranking, quant string) int {
	return *r.Rows[slices.IndexFunc(r.Rows, func(row Row) bool { return row.Quant == quant })].Score
}

func TestEachProfileWeighsTheThreeShares(t *testing.T) {
	// The second row has 50% of the best TPS, 80% of the best TTFT and 20% of the best perplexity.
	for name, want := range map[string]int{"": 44, "Latency": 53, "quality": 41} {
		p, _ := ProfileNamed(name)
		if got := scoreOf(ranked(t, Scoring{Profile: p}, figures("a", 100, 80, 2), figures("b", 50, 100, 10)), "b"); got != want {
			t.Errorf("%q: %d, want %d", name, got, want)
		}
	}
}

func TestHalvesRoundToEven(t *testing.T) {
	r := ranked(t, balanced, figures("best", 80, 10, 2), figures("92.5", 65, 10, 2), figures("93.5", 67, 10, 2))
	if scoreOf(r, "92.5") != 92 || scoreOf(r, "93.5") != 94 {
		t.Errorf("%d and %d", scoreOf(r, "92.5"), scoreOf(r, "93.5"))
	}
}

func TestWithoutPerplexityTheOtherWeightsAddUpToOne(t *testing.T) {
	r := ranked(t, balanced, figures("a", 100, 10, 0), figures("b", 40, 10, 0))
	if scoreOf(r, "a") != 100 || scoreOf(r, "b") != 60 || r.Rows[0].Warnings != nil {
		t.Errorf("%+v", r.Rows)
	}
	if r = ranked(t, balanced, figures("a", 100, 10, 0), figures("b", 40, 10, 3)); len(r.Rows[0].Warnings) != 1 {
		t.Error("a row that alone lacks perplexity should be flagged")
	}
}

func TestTheP95CountsFromFourTrials(t *testing.T) {
	for trials, want := range map[int]float64{3: 100, 4: 75} {
		a, b := figures("a", 10, 100, 2), figures("b", 10, 100, 2)
		a.Trials, a.TTFTP95, b.Trials, b.TTFTP95 = trials, 110, trials, 220
		if got := ranked(t, balanced, a, b).Rows[1].TTFTPct; got != want {
			t.Errorf("%d trials: TTFT%% is %v, want %v", trials, got, want)
		}
	}
}

func TestEqualScoresOrderByTTFTThenTPSThenPerplexityThenLabel(t *testing.T) {
	failed := Row{Config: Config{Quant: "0"}, Error: "out of memory"}
	want := []Row{figures("z", 999, 999, 9.01), figures("y", 1000, 1000, 9.01), figures("x", 999, 1000, 9), figures("a", 999, 1000, 9.01), figures("b", 999, 1000, 9.01), failed}
	rows := slices.Clone(want)
	slices.Reverse(rows)
	if got := ranked(t, balanced, rows...).Rows; !slices.EqualFunc(got, want, func(a, b Row) bool { return a.Quant == b.Quant }) || got[5].Score != nil {
		t.Errorf("%v", got)
	}
}

func TestTheWinnerIsComparedWithTheMostPreciseQuantization(t *testing.T) {
	rows := []Row{figures("Q4_K_M", 100, 80, 2.5), figures("Q8_0", 95, 80, 2.5), figures("BF16", 50, 100, 2)}
	r := ranked(t, balanced, rows...)
	if b := r.Baseline; b.Quant != "BF16" || b.Score != 16 || b.TPS != 50 || b.TTFT != -20 || *b.PPL != 0.5 {
		t.Errorf("%+v", b)
	}
	if c := r.Confidence; c.GapPct != 2.17 || c.Verdict != Close {
		t.Errorf("92 against 90: %+v", c)
	}
	if b := ranked(t, Scoring{Profile: profiles[0], Baseline: "q8_0"}, rows...).Baseline; b.Quant != "Q8_0" {
		t.Errorf("%+v", b)
	}
}

func TestPrecisionIsReadFromCommonLabels(t *testing.T) {
	for label, want := range map[string]int{
		"F32": 32, "FP16_BASELINE": 16, "bfloat16": 16, "INT8_W8A8": 8, "fp8": 8, "W4A16": 4, "GPTQ4_MARLIN": 4, "awq": 4,
		"IQ2_XS": 2, "Phi-3.5-Q5_K_M": 5, "llama-8b-4bit": 4, "mxfp4": 4, "mine": 0,
	} {
		if got := precision(label); got != want {
			t.Errorf("%s: %d, want %d", label, got, want)
		}
	}
}

func TestTrialsGiveTPSAndITLByTheirDefinitions(t *testing.T) {
	var r Row
	r.setTrials([]trial{{TTFT: 100, Total: 1100, Tokens: 11}, {TTFT: 300, Total: 1300, Tokens: 11}})
	if r.TPS != 11 || r.ITL != 100 || r.TTFT != 200 || r.TTFTStdDev != 141.421 {
		t.Errorf("%+v", r)
	}
}

func noisy(quant string, tps float64, n int, seed uint64) Row {
	random := rand.New(rand.NewPCG(seed, 0))
	var trials []trial
	for range n {
		trials = append(trials, trial{TTFT: 100, Total: 100 + 1e5/(tps+3*random.NormFloat64()), Tokens: 100})
	}
	r := figures(quant, 0, 0, 2)
	r.setTrials(trials)
	return r
}

func TestTheBootstrapSeparatesARealLeadAndCallsNoiseATie(t *testing.T) {
	if c := ranked(t, balanced, noisy("a", 100, 8, 1), noisy("b", 80, 8, 2)).Confidence; c.Verdict != Unconfirmed || c.Interval[0] <= 0 {
		t.Errorf("100 against 80: %+v", c)
	}
	if c := ranked(t, balanced, noisy("a", 100, 2, 1), noisy("b", 80, 2, 2)).Confidence; c.Verdict != Tie || c.Interval != nil {
		t.Errorf("two trials should settle nothing: %+v", c)
	}
	ties := 0
	for seed := range uint64(20) {
		if ranked(t, balanced, noisy("a", 100, 8, seed), noisy("b", 100, 8, 100+seed)).Confidence.Verdict == Tie {
			ties++
		}
	}
	if ties < 17 {
		t.Errorf("equal configurations tied %d times of 20", ties)
	}
}

func TestEachDepthNamesAWinnerOrAnError(t *testing.T) {
	r, _ := Rank([]Depth{
		{Tokens: 1, Rows: []Row{figures("a", 2, 1, 0), figures("b", 1, 1, 0)}}, {Tokens: 2, Rows: []Row{figures("b", 1, 9, 0)}},
		{Tokens: 3, Rows: []Row{{Error: "crashed"}}}, {Tokens: 4},
	}, balanced)
	if d := r.Depths; r.Best.Quant != "a" || d[1].Winner.Quant != "b" || *d[1].Rows[0].Score != 100 || d[2].Error == "" || d[3].Error == "" {
		t.Errorf("%+v", d)
	}
}
