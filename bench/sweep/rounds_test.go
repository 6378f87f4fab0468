package sweep

import (
	"fmt"
	"math"
	"math/rand/v2"
	"path/filepath"
	"testing"
)

// machines say how fast a machine is at its nth start of an engine.
var machines = map[string]func(n int, random *rand.Rand) float64{
	"slowing down": func(n int, _ *rand.Rand) float64 { return math.Pow(0.95, float64(n)) },
	"speeding up":  func(n int, _ *rand.Rand) float64 { return math.Pow(1.05, float64(n)) },
	"busy at first": func(n int, _ *rand.Rand) float64 {
		return map[bool]float64{true: 0.4, false: 1}[n == 0]
	},
	"busy now and then": func(_ int, random *rand.Rand) float64 { return math.Exp(0.08 * random.NormFloat64()) },
}

// sweepOn runs the first pass and the reruns on a simulated machine, whose trials within one start differ by 1%.
func sweepOn(t *testing.T, machine func(int, *rand.Rand) float64, seed uint64, reruns int, speeds ...float64) Ranking {
	t.Helper()
	const depth = 100
	r := &runner{
		Options: Options{Progress: func(int, int, string) {}}, keys: map[Config]string{},
		grid:    &Grid{Depths: []int{depth}, Reruns: reruns, Scoring: balanced},
		journal: &journal{path: filepath.Join(t.TempDir(), "progress.json"), Measurements: map[string]*measurement{}},
	}
	random, started, speedOf := rand.New(rand.NewPCG(seed, 7)), 0, map[Config]float64{}
	r.startAgain = func(c Config, round int, d *depthTrials) error {
		pace := speedOf[c] * machine(started, random)
		started++
		for range 3 {
			now := pace * (1 + 0.01*random.NormFloat64())
			d.Cold = append(d.Cold, trial{round, 100 / now, 1100 / now, 100})
		}
		return nil
	}
	for _, i := range random.Perm(len(speeds)) {
		c, d := Config{Quant: fmt.Sprint(i), Ctx: 4096}, &depthTrials{}
		speedOf[c], r.keys[c], r.grid.configs = speeds[i], c.Quant, append(r.grid.configs, c)
		r.journal.Measurements[c.Quant] = &measurement{Depths: map[int]*depthTrials{depth: d}}
		_ = r.startAgain(c, 0, d) // it cannot fail
	}
	ranking, err := r.settle(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return ranking
}

func TestIdenticalConfigurationsAreNotToldApartUnderDrift(t *testing.T) {
	for name, machine := range machines {
		for seed := range uint64(5) {
			if c := sweepOn(t, machine, seed, defaultReruns, 1, 1).Confidence; c.Verdict != Tie || len(c.TiedWith) != 1 {
				t.Errorf("%s, seed %d: %+v", name, seed, c)
			}
		}
	}
}

func TestARealDifferenceIsClearUnderDrift(t *testing.T) {
	for name, machine := range machines {
		for seed := range uint64(5) {
			if c := sweepOn(t, machine, seed, defaultReruns, 1, 0.7).Confidence; c.Verdict != Clear || c.Leader.Quant != "0" || c.Interval[0] <= 0 {
				t.Errorf("%s, seed %d: %+v", name, seed, c)
			}
		}
	}
}

func TestTheBestIsFoundThoughItsFirstStartWasOnABusyMachine(t *testing.T) {
	for seed := range uint64(8) {
		if c := sweepOn(t, machines["busy at first"], seed, defaultReruns, 1, 0.8, 0.7).Confidence; c.Verdict != Clear || c.Leader.Quant != "0" {
			t.Errorf("seed %d: %+v", seed, c)
		}
	}
}

func TestOnAQuietMachineOnlyTheLeadersAreRerunAndOnlyThreeTimes(t *testing.T) {
	quiet := func(int, *rand.Rand) float64 { return 1 }
	r := sweepOn(t, quiet, 1, defaultReruns, 1, 0.8, 0.7, 0.6, 0.5, 0.4)
	if r.Confidence.Verdict != Clear || r.Reruns != minRounds || r.Rows[3].Trials != 9 || r.Rows[4].Trials != 3 {
		t.Errorf("%+v", r)
	}
	if c := sweepOn(t, quiet, 1, 0, 1, 0.5).Confidence; c.Verdict != Unconfirmed {
		t.Errorf("with no reruns: %+v", c)
	}
}
