package stats

import (
	"testing"
	"time"
)

func restored(model string, tokens int) *Request {
	req := coldStream(model, tokens+1, 5)
	req.State, req.Source, req.CachedTokens, req.RestoredTokens = Restart, Disk, tokens, tokens
	return req
}

// Each case has four misses of 1,000 tokens arrive together, at an engine that takes 1 ms for a token.
func TestNoWaitIsPartOfATokensPrice(t *testing.T) {
	type times struct{ ttft, prefill float64 }
	for name, misses := range map[string][4]times{
		"the engine has to start, and then has a queue": {{4000, 1000}, {5500, 1000}, {7000, 1000}, {8500, 1000}},
		"it computes them in one batch":                 {{4000, 4000}, {4000, 4000}, {4000, 4000}, {4000, 4000}},
		"it counts its queue as prefill":                {{1000, 1000}, {2000, 2000}, {3000, 3000}, {4000, 4000}},
		"the last to start is the first to end":         {{4000, 1500}, {3000, 1500}, {2000, 1500}, {1000, 1000}},
	} {
		t.Run(name, func(t *testing.T) {
			r, _ := openRecorder(t, t.TempDir())
			arrived, ids := nextArrival(), []string{"a", "b", "c", "d"}
			for _, id := range ids {
				r.Start(Running{ID: id, Time: arrived})
				r.Advance(id, "", Prefilling)
			}
			for i, miss := range misses {
				req := coldStream("m", 1000, miss.ttft)
				req.ID, req.Time, req.Prefill = ids[i], arrived, miss.prefill
				r.Record(req)
			}
			r.Record(restored("m", 1000))
			near(t, "the time saved", r.Report(nil).Saved.DiskMillis, 1000)
		})
	}
}

func TestAPrefillThatTheEngineDidNotTimeCountsOnlyIfItCannotHaveWaited(t *testing.T) {
	r, _ := openRecorder(t, t.TempDir())
	r.Record(restored("m", 1000))
	before := coldStream("m", 10, 5)
	before.Total = 8000
	r.Record(before)
	queued := coldStream("m", 1000, 9000)
	queued.Time, queued.PrefillGuessed = before.Time.Add(time.Millisecond), true
	r.Record(queued)
	if saved := r.Report(nil).Saved; saved != (Saved{UnpricedTokens: 1000, UnpricedRestoredTokens: 1000}) {
		t.Errorf("got %+v, want no price", saved)
	}
	alone := coldStream("m", 1000, 1000)
	alone.PrefillGuessed = true
	r.Record(alone)
	near(t, "the time saved", r.Report(nil).Saved.DiskMillis, 1000)
}

func TestWhatTheEngineHeldAnywayIsNotTheDisksSaving(t *testing.T) {
	r, _ := openRecorder(t, t.TempDir())
	r.Record(coldStream("m", 1000, 1000))
	hit := restored("m", 1000)
	hit.HeldTokens = 800
	r.Record(hit)
	saved := r.Report(nil).Saved
	near(t, "disk", saved.DiskMillis, 200)
	near(t, "memory", saved.MemoryMillis, 800)
}

func TestARestartThatWasNotRestoredHasARowOfItsOwn(t *testing.T) {
	r, _ := openRecorder(t, t.TempDir())
	r.Record(coldStream("m", 1000, 900))
	r.Record(coldStream("m", 1000, 1100))
	r.Record(restored("m", 1000))
	for range 3 {
		lost := coldStream("m", 1000, 1000)
		lost.State = Restart
		r.Record(lost)
	}
	report := r.Report(nil)
	if report.States[Restart].Count != 4 || report.Row(Restored).Count != 1 || report.Row(NotRestored).Count != 3 || len(report.States) != len(States) {
		t.Errorf("got %+v", report.Breakdown)
	}
	if last := report.Recent[0]; last.State != Restart || !last.NotRestored || report.Recent[3].NotRestored {
		t.Errorf("got %+v", report.Recent)
	}
	near(t, "the median of two", report.States[Cold].TTFT.P50, 1000)
	near(t, "the p99 of two", report.States[Cold].TTFT.P99, 1100)
	near(t, "the speed-up", report.ByContext[0].SpeedUp[Restart], 200)
}
