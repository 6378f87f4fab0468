package stats

import "testing"

func TestEveryCauseHasWordsAndAdvice(t *testing.T) {
	reasons := []Reason{{Cause: Diverged, At: InSystem, Pattern: DateOrCounter}, {Cause: Diverged, At: InMessage, Pattern: KnownText}}
	for _, cause := range []Cause{NewPrompt, Evicted, Restarted, OtherBackend, ModelChanged, NoSnapshot, Remainder, Concurrent} {
		reasons = append(reasons, Reason{Cause: cause})
	}
	for _, at := range []Place{InOptions, InTools, InSystem, InMessage, InTemplate} {
		reasons = append(reasons, Reason{Cause: Diverged, At: at})
	}
	for _, limit := range []Pattern{DailyWrites, StoreFull, DiskFull, QuotaFull, SaveFailed} {
		reasons = append(reasons, Reason{Cause: NotSaved, Pattern: limit})
	}
	seen := map[string]bool{"": true}
	for _, r := range reasons {
		if seen[r.summary(nil)] || r.advice() == "" {
			t.Errorf("%+v: %q, with the advice %q", r, r.summary(nil), r.advice())
		}
		seen[r.summary(nil)] = true
	}
}
