package stats

import (
	"encoding/json"
	"maps"
	"slices"
	"time"
)

// This file keeps the figures a second time, for each day of the proxy's own time zone on which requests ended.

// keptDays is how many days before today are kept.
const keptDays = 90

type dayKey struct {
	Date string `json:"date"`
	cellKey
}

func dateOf(t time.Time) string { return t.Format(time.DateOnly) }

func (r *Recorder) oldestDate() string { return dateOf(r.now().AddDate(0, 0, -keptDays)) }

func (r *Recorder) recallDays() {
	for name, note := range r.dayNotes.All() {
		var key dayKey
		if json.Unmarshal([]byte(name), &key) == nil {
			c := r.newCell(key)
			c.encoded, r.account(key.Tenant).days[key] = note, c
		}
	}
	r.closeDays()
}

// cellOfToday has tallies. The caller holds mu.
func (r *Recorder) cellOfToday(of cellKey) *cell {
	if today := dateOf(r.now()); today != r.today {
		r.today = today
		r.closeDays()
	}
	a, key := r.account(of.Tenant), dayKey{r.today, of}
	if a.days[key] == nil {
		a.days[key] = r.newCell(key)
	}
	c := a.days[key]
	if c.tallies == nil {
		c.tallies = tallies{}
		c.tallies.merge(decodeTallies(c.encoded))
		c.encoded = nil
	}
	return c
}

// closeDays encodes every day, and drops those that are too old or whose date is damaged. While the rest take too
// much room, the tenant that has most loses its oldest day. The caller holds mu.
func (r *Recorder) closeDays() {
	oldest, sizes, total := r.oldestDate(), map[*account]int{}, 0
	for _, a := range r.tenants {
		for key, c := range a.days {
			if _, err := time.Parse(time.DateOnly, key.Date); err != nil || key.Date < oldest {
				r.dropDay(a, key)
				continue
			}
			c.encoded, c.tallies = c.encode(), nil
			sizes[a], total = sizes[a]+len(c.encoded), total+len(c.encoded)
		}
	}
	for total > r.maxDayBytes {
		a := slices.MaxFunc(slices.Collect(maps.Keys(sizes)), func(a, b *account) int { return sizes[a] - sizes[b] })
		first := ""
		for key := range a.days {
			if first == "" || key.Date < first {
				first = key.Date
			}
		}
		for key, c := range a.days {
			if key.Date == first {
				sizes[a], total = sizes[a]-len(c.encoded), total-len(c.encoded)
				r.dropDay(a, key)
			}
		}
	}
}

// dropDay runs under mu, which is safe since history asks for no note's value while it holds its own lock.
func (r *Recorder) dropDay(a *account, key dayKey) {
	c := a.days[key]
	c.tallies, c.encoded = nil, nil
	delete(a.days, key)
	r.dayNotes.Of(key.Tenant).DeleteNote(c.noteKey)
}

// Day is the totals of one day.
type Day struct {
	Date string `json:"date"`
	Breakdown
	Reuse Reuse `json:"reuse"`
	Saved Saved `json:"saved"`
}

// Period says which days a report covers.
type Period struct {
	Since string `json:"since"`
	Until string `json:"until"` // today
	Days  []Day  `json:"days"`  // those with requests, oldest first
}

// ReportSince is Report with the sums of the days from that of since on, as far as they are kept.
func (r *Recorder) ReportSince(tenant *string, since time.Time) Report {
	first, today := max(dateOf(since), r.oldestDate()), dateOf(r.now())
	notes := map[dayKey][]byte{}
	r.mu.Lock()
	for _, a := range r.accounts(tenant) {
		for key, c := range a.days {
			if key.Date >= first && key.Date <= today { // a later day is from a clock that has since been put back
				notes[key] = c.encode()
			}
		}
	}
	r.mu.Unlock()

	all, byDate := table{}, map[string]table{}
	for key, note := range notes {
		if byDate[key.Date] == nil {
			byDate[key.Date] = table{}
		}
		stored := decodeTallies(note)
		all.add(key.cellKey, stored)
		byDate[key.Date].add(key.cellKey, stored)
	}
	allTime := pricesOf(r.table(tenant))
	report := r.report(tenant, all)
	report.Period = &Period{Since: first, Until: today, Days: []Day{}}
	// Each day has its own prices, since the engine may have changed, and the period's time is the sum of the days'.
	for _, date := range slices.Sorted(maps.Keys(byDate)) {
		states := byDate[date].byState()
		day := Day{date, states.breakdown(), states.sum(Rows...).Reuse.described(), estimateSaved(byDate[date], allTime)}
		report.Days = append(report.Days, day)
		report.Saved.add(day.Saved)
	}
	return report
}
