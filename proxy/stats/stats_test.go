package stats

import (
	"fmt"
	"math"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unicode/utf8"

	"rekindle/cache"
)

func TestTheFirstStateThatFitsIsGiven(t *testing.T) {
	for evidence, want := range map[Evidence]string{
		{PromptTokens: 1000, CachedTokens: -1, EarlierRun: true}:                       "unknown none",
		{PromptTokens: 1000, EarlierRun: true}:                                         "restart none",
		{PromptTokens: 1000, CachedTokens: 999, RestoredTokens: 999, EarlierRun: true}: "restart disk",
		{PromptTokens: 1000, CachedTokens: 500, RestoredTokens: 500}:                   "warm disk",
		{PromptTokens: 1000, CachedTokens: 500}:                                        "prefix memory",
		{PromptTokens: 1000, CachedTokens: 499}:                                        "cold memory",
		{PromptTokens: 1000, CachedTokens: 300, RestoredTokens: 300}:                   "cold disk",
		{PromptTokens: 1000, CachedTokens: 5}:                                          "cold none",
		{PromptTokens: 1000, RestoredTokens: 900}:                                      "cold none", // the engine did not use it
	} {
		if state, source := Classify(evidence); fmt.Sprint(state, " ", source) != want {
			t.Errorf("%+v is %s %s, want %s", evidence, state, source, want)
		}
	}
}

func openStore(t *testing.T, dir string) *cache.Store {
	store, err := cache.Open(cache.Options{Dir: dir, MaxSize: 16 << 20})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { store.Close() })
	return store
}

func openRecorder(t *testing.T, dir string) (*Recorder, *cache.Store) {
	store := openStore(t, dir)
	return NewRecorder(store.History()), store
}

var arrivals atomic.Int64

// nextArrival keeps requests so far apart that each has the engine to itself.
func nextArrival() time.Time { return time.Unix(3600*arrivals.Add(1), 0).UTC() }

func coldStream(model string, tokens int, ttft float64) *Request {
	return &Request{Model: model, Stream: true, Outcome: OK, State: Cold, Source: None, PromptTokens: tokens, TTFT: ttft, Prefill: ttft, Total: ttft + 50, Time: nextArrival()}
}

func near(t *testing.T, what string, got, want float64) {
	t.Helper()
	if math.Abs(got-want) > 0.02*math.Abs(want) {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

func TestOnlyWholeSuccessfulRepliesAreTimed(t *testing.T) {
	r, _ := openRecorder(t, t.TempDir())
	for ms := range 100 {
		req := coldStream("m", 1000, float64(ms+1))
		req.Stream = ms%2 == 0
		r.Record(req)
	}
	for _, spoil := range []func(*Request){
		func(r *Request) { r.TTFT = 0 }, func(r *Request) { r.Outcome = Failed }, func(r *Request) { r.Outcome = Cancelled },
	} {
		for range 10 {
			req := coldStream("m", 1000, 1e6)
			spoil(req)
			r.Record(req)
		}
	}
	f := r.Report(nil).States[Cold]
	if f.Count != 130 || f.Timed != 100 || f.Failed != 10 || f.Cancelled != 10 {
		t.Errorf("%+v", f.Totals)
	}
	near(t, "p50", f.TTFT.P50, 50.5)
	near(t, "p95", f.TTFT.P95, 95)
	near(t, "p99", f.TTFT.P99, 99)
}

func TestTimeSavedIsReusedTokensAtTheMeasuredPaceLessRestoring(t *testing.T) {
	r, _ := openRecorder(t, t.TempDir())
	hit := func(model string, cached, restored int, restore float64) {
		req := coldStream(model, cached+1, restore+5)
		req.CachedTokens, req.RestoredTokens, req.Restore = cached, restored, restore
		req.State, req.Source = Classify(Evidence{req.PromptTokens, cached, restored, false})
		r.Record(req)
	}
	for _, ttft := range []float64{2000, 2000, 90000} { // 2 ms a token; one met a busy machine
		r.Record(coldStream("m", 1000, ttft))
	}
	r.Record(coldStream("m", 8000, 40000)) // 5 ms
	r.Record(coldStream("m", 20, 500))     // too short to go by
	hit("m", 1000, 1000, 100)
	hit("m", 8000, 6000, 400)
	hit("m", 4000, 0, 0) // no miss of this size: the model's mean
	hit("never missed", 700, 700, 10)
	saved := r.Report(nil).Saved
	near(t, "disk", saved.DiskMillis, 2*1000-100+5*6000-400)
	near(t, "memory", saved.MemoryMillis, 5*2000+134000.0/11000*4000)
	near(t, "unpriced", float64(saved.UnpricedTokens), 700)
	near(t, "unpriced and restored", float64(saved.UnpricedRestoredTokens), 700)
}

func TestAMissCostsItsShareOfThePrefill(t *testing.T) {
	r, _ := openRecorder(t, t.TempDir())
	reason := Reason{Cause: Diverged, At: InMessage, Pattern: ReasoningStripped}
	streamed := coldStream("m", 1200, 2100)
	streamed.Prefill = 2000
	streamed.CachedTokens, streamed.Restore, streamed.Miss = 200, 100, &Miss{Reason: reason, Message: new(3), Tokens: 750}
	r.Record(streamed)
	near(t, "a stream's miss", streamed.Miss.Millis, 1500)
	if want := "diverged at message 3: reasoning stripped"; streamed.Miss.Summary != want {
		t.Errorf("%q, want %q", streamed.Miss.Summary, want)
	}
	whole := &Request{Model: "m", Outcome: OK, State: Cold, PromptTokens: 1000, Total: 9000, Miss: &Miss{Reason: reason, Tokens: 500}}
	r.Record(whole)
	near(t, "an unstreamed miss", whole.Miss.Millis, 1000)
	if m := r.Report(nil).Misses; len(m) != 1 || m[0].Count != 2 || m[0].Tokens != 1250 || m[0].Advice == "" {
		t.Errorf("%+v", m)
	}
}

func TestFiguresSurviveARestartAndStayWithTheirTenant(t *testing.T) {
	dir := t.TempDir()
	r, store := openRecorder(t, dir)
	for _, tenant := range []string{"a", "b", "b", "gone"} {
		req := coldStream("model of "+tenant, 1000, 500)
		req.Tenant, req.Miss = tenant, &Miss{Reason: Reason{Cause: Evicted}, Tokens: 1000}
		r.Record(req)
		r.Record(&Request{Tenant: tenant, Model: req.Model, Outcome: OK, State: Prefix, PromptTokens: 1000, CachedTokens: 999})
	}
	r.Forget("gone")
	before := r.Report(new("b"))
	if len(before.Recent) != 4 || len(before.ByContext) != 1 || before.Misses[0].Count != 2 || before.Saved.MemoryMillis == 0 {
		t.Errorf("%+v", before)
	}
	store.Close()
	r, _ = openRecorder(t, dir)
	before.Recent, before.Earlier = []Request{}, r.Report(new("b")).Earlier
	if after := r.Report(new("b")); !reflect.DeepEqual(after, before) {
		t.Errorf("after a restart: %+v\nbefore: %+v", after, before)
	}
	if all := r.Report(nil); all.Misses[0].Count != 3 {
		t.Errorf("over all tenants: %+v", all.Misses)
	}
}

func TestClientsCannotGrowTheFiguresWithoutBound(t *testing.T) {
	r, _ := openRecorder(t, t.TempDir())
	names := map[string]bool{}
	for i := range 3 * recentRequests {
		req := coldStream(fmt.Sprint(i, strings.Repeat("é", 500)), 1000, 1)
		req.ID = fmt.Sprint(i)
		name := r.Record(req)
		if names[name] = true; len(name) > maxModelBytes+len("…") || !utf8.ValidString(name) {
			t.Fatalf("counted under %q", name)
		}
	}
	report := r.Report(nil)
	if len(names) != maxModels+1 || len(report.ByContext) != len(names) || len(report.Recent) != recentRequests || report.Recent[0].ID != "599" {
		t.Errorf("%d names, %d rows, %d recent from %s", len(names), len(report.ByContext), len(report.Recent), report.Recent[0].ID)
	}
}

func TestTheLastRequestsAndTheReuseOutlastARestartButForWhatMayNotBeKept(t *testing.T) {
	dir := t.TempDir()
	r, store := openRecorder(t, dir)
	for i := range 15 {
		req := coldStream("m", 1000, 10)
		req.ID, req.Time, req.Error, req.NoStore = fmt.Sprint(i), time.Unix(int64(i), 0), "quoted", i == 14
		req.PrefilledTwice, req.TwiceReason = 10, Reason{Cause: Restarted}
		r.Record(req)
		req.Tenant = "purged"
		r.Record(req)
	}
	r.Forget("purged")
	store.Close()
	r, _ = openRecorder(t, dir)
	report := r.Report(nil)
	if e := report.Earlier; len(report.Recent) > 0 || len(e) != keptRequests || e[0].ID != "13" || e[0].Error != "" || e[9].ID != "4" {
		t.Errorf("got %+v", e)
	}
	if u := report.Reuse; u.PromptTokens != 15000 || u.PrefilledTwice != 150 || len(u.ByReason) != 1 || u.ByReason[0].Tokens != 150 {
		t.Errorf("got %+v", u)
	}
}

func TestASpeedUpComparesOneModelAtOneSize(t *testing.T) {
	r, _ := openRecorder(t, t.TempDir())
	for range 5 {
		r.Record(coldStream("m", 20, 18))
		r.Record(coldStream("small", 8000, 100))
	}
	r.Record(coldStream("m", 8000, 5500))
	for _, tokens := range []int{8000, 300} { // the second is of the smallest size, but far longer than its cold ones
		restored := coldStream("m", tokens, 20)
		restored.State, restored.CachedTokens = Restart, tokens-1
		r.Record(restored)
	}
	rows := r.Report(nil).ByContext
	near(t, "the speed-up", rows[1].SpeedUp[Restart], 275)
	if len(rows[0].SpeedUp)+len(rows[2].SpeedUp) > 0 {
		t.Errorf("rows with nothing to compare have a speed-up: %+v", rows)
	}
}
