package bench

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestContextsReadAsPeopleTypeThem(t *testing.T) {
	got, err := ParseContexts(" 2K, 1k;1500 0.5k,1024,1M,\r\n")
	if want := []int{512, 1024, 1500, 2048, 1 << 20}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
	for _, bad := range []string{"k", "-1k", "0", "4", "1kk", "NaN", "inf", "5m", "1e99"} {
		if _, err := ParseContexts("1k," + bad); err == nil || !strings.Contains(err.Error(), bad) {
			t.Errorf("%s: %v", bad, err)
		}
	}
}

func FuzzParseContexts(f *testing.F) {
	f.Add("1k, 2K;1500")
	f.Fuzz(func(t *testing.T, list string) {
		sizes, _ := ParseContexts(list)
		if len(sizes) > 0 && (!slices.IsSorted(sizes) || sizes[0] < minContext || sizes[len(sizes)-1] > maxContext) {
			t.Fatal(sizes)
		}
	})
}

func TestEveryTrialFindsItsStateSetUpWithTheFewestStarts(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		plan := Plan{Contexts: []int{1024, 2048}, Persist: []bool{true, false}, States: States}
		plan.Trials = rapid.IntRange(1, 7).Draw(t, "trials")
		plan.ColdTrials = rapid.IntRange(1, plan.Trials).Draw(t, "cold")

		run, lastRun, trials := 0, map[uint64]int{}, map[cell]int{}
		for _, s := range plan.steps() {
			if s.isLaunch() {
				run++
				continue
			}
			last := lastRun[s.prompt]
			if (s.state == Cold) != (last == 0) || (s.state == Prefix || s.state == Warm) != (last == run) {
				t.Fatalf("%s in run %d, of a prompt last sent in run %d", s, run, last)
			}
			lastRun[s.prompt] = run
			trials[s.cell]++
		}
		for c, got := range trials {
			if c.prefills() && got != plan.ColdTrials || !c.prefills() && got != plan.Trials {
				t.Fatalf("%+v has %d trials", c, got)
			}
		}
		restarts := (plan.Trials + plan.ColdTrials - 1) / plan.ColdTrials
		if len(trials) != 16 || run != 1+restarts+2 {
			t.Fatalf("%d rows in %d runs", len(trials), run)
		}
	})
}
