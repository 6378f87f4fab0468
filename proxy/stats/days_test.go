package stats

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"rekindle/cache"
)

// calendar is a recorder whose date the test sets.
type calendar struct {
	*Recorder
	t     *testing.T
	dir   string
	store *cache.Store
	date  time.Time
}

func newCalendar(t *testing.T) *calendar {
	c := &calendar{t: t, dir: t.TempDir(), date: time.Date(2026, 3, 1, 23, 59, 0, 0, time.FixedZone("", -8*3600))}
	c.restart()
	return c
}

func (c *calendar) restart() {
	if c.store != nil {
		c.store.Close()
	}
	c.store = openStore(c.t, c.dir)
	c.Recorder = newRecorder(c.store.History(), func() time.Time { return c.date })
}

func (c *calendar) pass(days int) { c.date = c.date.AddDate(0, 0, days) }

func (c *calendar) record(tenant string, requests ...*Request) {
	for _, req := range requests {
		req.Tenant = tenant
		c.Record(req)
	}
}

func (c *calendar) last(days int, tenant *string) Report {
	return c.ReportSince(tenant, c.date.AddDate(0, 0, -days))
}

func (c *calendar) storedDays() (names []string) {
	for name := range c.dayNotes.All() {
		names = append(names, name)
	}
	return names
}

func TestEachDayHasItsOwnTotalsAndPricesThroughRestarts(t *testing.T) {
	c := newCalendar(t)
	c.record("", coldStream("m", 1000, 4000), restored("m", 1000))
	c.pass(2)
	c.record("", coldStream("m", 1000, 1000))
	c.restart()
	twice := restored("m", 1000)
	twice.PrefilledTwice = 7
	c.record("", twice)
	c.pass(1)
	c.record("", restored("m", 1000))

	week := c.last(7, nil)
	var got []string
	for i, day := range week.Days {
		got = append(got, fmt.Sprint(day.Date, " ", day.States[Cold].Count, day.Row(Restored).Count, day.Reuse.PrefilledTwice))
		near(t, "the time saved on "+day.Date, day.Saved.DiskMillis, []float64{4000, 1000, 2500}[i]) // the last day has no miss of its own
	}
	if want := []string{"2026-03-01 1 1 0", "2026-03-03 1 1 7", "2026-03-04 0 1 0"}; !slices.Equal(got, want) || week.Since != "2026-02-25" {
		t.Errorf("since %s: %q, want %q", week.Since, got, want)
	}
	near(t, "the week's time saved", week.Saved.DiskMillis, 7500)
	if all := c.Report(nil); !reflect.DeepEqual(all.ByContext, week.ByContext) || all.Period != nil {
		t.Errorf("all time has %+v, and the week %+v", all.ByContext, week.ByContext)
	}
	near(t, "the cold TTFT since yesterday", c.last(1, nil).States[Cold].TTFT.P99, 1000)
}

func TestDaysStayWithTheirTenantAndGoWithItsPurge(t *testing.T) {
	c := newCalendar(t)
	for range 2 {
		c.pass(1)
		c.record("kept", coldStream("m", 1000, 10))
		c.record("gone", coldStream("secret", 1000, 10))
	}
	if own := c.last(7, new("kept")); own.States[Cold].Count != 2 || own.Days[0].States[Cold].Count != 1 || c.last(7, nil).Days[0].States[Cold].Count != 2 {
		t.Errorf("a tenant sees %+v", own)
	}
	c.Forget("gone")
	c.ForgetRequests()
	if err := c.store.Purge(t.Context(), nil); err != nil {
		t.Fatal(err)
	}
	for range 2 {
		if all := c.last(7, nil); all.States[Cold].Count != 2 || strings.Contains(fmt.Sprint(c.storedDays()), "gone") {
			t.Errorf("after the purges: %+v, stored as %q", all.States[Cold], c.storedDays())
		}
		c.restart()
	}
}

func TestDaysAreBoundedInAgeAndSize(t *testing.T) {
	c := newCalendar(t)
	c.maxDayBytes = 1 << 20
	for range keptDays + 20 {
		c.pass(1)
		c.record("quiet", coldStream("m", 1000, 10))
	}
	if all := c.last(1000, nil); len(all.Days) != keptDays+1 || all.Since != all.Days[0].Date || len(c.storedDays()) != keptDays+1 {
		t.Errorf("%d days since %s, in %d notes", len(all.Days), all.Since, len(c.storedDays()))
	}
	c.maxDayBytes = 200 << 10
	for range 10 {
		for model := range maxModels {
			c.record("loud", coldStream(fmt.Sprint(model), 1000, 10))
		}
		c.pass(1)
	}
	c.record("quiet", coldStream("m", 1000, 10))
	size := 0
	for _, note := range c.dayNotes.All() {
		size += len(note)
	}
	loud, quiet := len(c.last(1000, new("loud")).Days), len(c.last(1000, new("quiet")).Days)
	if size > c.maxDayBytes+1000 || loud == 0 || loud == 10 || quiet != keptDays+1-9 {
		t.Errorf("%d bytes hold %d days of one tenant and %d of the other", size, loud, quiet)
	}
}

func TestTheFiguresOfAnEarlierReleaseOpenAndItsPricesGiveWayToNewOnes(t *testing.T) {
	c := newCalendar(t)
	var pace sketch
	pace.add(4)
	encoded, _ := json.Marshal(pace)
	note := fmt.Sprintf(`{"cold":{"count":1,"prompt_tokens":1000,"pace":%s},"restart":{"count":1,"prompt_tokens":1001,"cached_tokens":1000,"restored_tokens":1000,"pace":null}}`, encoded)
	c.figureNotes.Of("").SetNote(`{"tenant":"","model":"m","context":1024}`, []byte(note))
	for range 2 { // the second time, it has been written anew
		c.restart()
		report := c.Report(nil)
		if report.States[Restart].Count != 1 || report.Row(Restored).Count != 1 {
			t.Errorf("got %+v", report.Breakdown)
		}
		near(t, "the time saved", report.Saved.DiskMillis, 4000)
		c.record("", coldStream("m", 1000, 0))
	}
	c.record("", coldStream("m", 1000, 1000))
	near(t, "the time saved, once a miss has been timed", c.Report(nil).Saved.DiskMillis, 1000)
}

func TestAPeriodHasNoDayThatIsDamagedOrYetToCome(t *testing.T) {
	c := newCalendar(t)
	c.pass(3)
	c.record("", coldStream("m", 1000, 10))
	c.pass(-3)
	c.record("", coldStream("m", 1000, 10))
	c.dayNotes.Of("").SetNote(`{"date":"2026-02-2x","tenant":"","model":"m","context":1024}`, []byte(`{"cold":{"count":5}}`))
	c.restart()
	if week := c.last(30, nil); len(week.Days) != 1 || week.States[Cold].Count != 1 || len(c.storedDays()) != 2 {
		t.Errorf("%+v, stored as %q", week.Days, c.storedDays())
	}
}
