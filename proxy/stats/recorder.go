package stats

import (
	"cmp"
	"encoding/json"
	"math"
	"slices"
	"strings"
	"sync"

	"rekindle/cache"
)

const (
	recentRequests = 200 // for each tenant
	// Clients choose model names, so their number and length are bounded.
	maxModels     = 64
	maxModelBytes = 200
	maxErrorBytes = 2000
	otherModels   = "(other)"
)

// Recorder keeps figures by tenant, model and context size, in the store's notes, so that they survive restarts.
type Recorder struct {
	figureNotes, requestNotes cache.TenantNotes

	mu      sync.Mutex
	tenants map[string]*account
	running map[string]Running // by id
	seq     int64
}

type account struct {
	cells   map[cellKey]*cell
	models  map[string]bool
	recent  []numbered // a ring
	next    int
	earlier []Request // what the run before kept
	kept    []Request // for the next run, oldest first
}

type numbered struct {
	seq int64
	Request
}

type cellKey struct {
	Tenant  string `json:"tenant"`
	Model   string `json:"model"`
	Context int    `json:"context"`
}

type cell struct {
	tallies tallies
	noteKey string
	encode  func() []byte
}

// NewRecorder takes up the figures that history holds.
func NewRecorder(history *cache.History) *Recorder {
	r := &Recorder{
		figureNotes: history.TenantNotes("stats", cache.FigureNotes), requestNotes: history.TenantNotes("requests", cache.RequestNotes),
		tenants: map[string]*account{}, running: map[string]Running{},
	}
	r.recall()
	for name, note := range r.figureNotes.All() {
		var key cellKey
		stored := tallies{}
		if json.Unmarshal([]byte(name), &key) == nil && json.Unmarshal(note, &stored) == nil {
			r.cell(key).tallies.merge(stored)
		}
	}
	return r
}

func (r *Recorder) account(tenant string) *account {
	if r.tenants[tenant] == nil {
		r.tenants[tenant] = &account{cells: map[cellKey]*cell{}, models: map[string]bool{}}
	}
	return r.tenants[tenant]
}

func (r *Recorder) cell(key cellKey) *cell {
	a := r.account(key.Tenant)
	if c := a.cells[key]; c != nil {
		return c
	}
	name, _ := json.Marshal(key) // plain data
	c := &cell{tallies: tallies{}, noteKey: string(name)}
	c.encode = func() []byte {
		r.mu.Lock()
		defer r.mu.Unlock()
		if c.tallies == nil {
			return nil
		}
		encoded, _ := json.Marshal(c.tallies) // plain data
		return encoded
	}
	a.cells[key], a.models[key.Model] = c, true
	return c
}

// Record adds a request, prices its miss, and shortens its model name if need be. It returns the name
// that it is counted under, one of a bounded set. The figures reach the disk with history's next commit.
func (r *Recorder) Record(req *Request) (model string) {
	req.Model, req.Error = shorten(req.Model, maxModelBytes), shorten(req.Error, maxErrorBytes)
	r.mu.Lock()
	delete(r.running, req.ID)
	a := r.account(req.Tenant)
	key := cellKey{req.Tenant, req.Model, req.Context()}
	if !a.models[key.Model] && (len(a.models) >= maxModels || req.Outcome == Failed) {
		key.Model = otherModels
	}
	c := r.cell(key)
	if req.Miss != nil {
		req.price(func() float64 { return c.tallies.pace().median() })
	}
	c.tallies.of(req.State).record(req)
	r.seq++
	kept := numbered{r.seq, *req}
	kept.Hashes = nil
	if len(a.recent) < recentRequests {
		a.recent = append(a.recent, kept)
	} else {
		a.recent[a.next], a.next = kept, (a.next+1)%recentRequests
	}
	if !req.NoStore {
		a.keep(kept.Request)
	}
	r.mu.Unlock()
	r.figureNotes.Of(req.Tenant).SetNoteFunc(c.noteKey, c.encode)
	r.noteKept(req.Tenant, a)
	return key.Model
}

func shorten(text string, limit int) string {
	if len(text) > limit {
		text = text[:limit] + "…"
	}
	return strings.ToValidUTF8(text, "?")
}

// Forget drops a tenant's figures.
func (r *Recorder) Forget(tenant string) {
	r.mu.Lock()
	a := r.account(tenant)
	delete(r.tenants, tenant)
	a.kept = nil
	for _, c := range a.cells {
		c.tallies = nil
	}
	r.mu.Unlock()
	for _, c := range a.cells {
		r.figureNotes.Of(tenant).DeleteNote(c.noteKey)
	}
	r.noteKept(tenant, a)
}

// ForgetRequests drops every tenant's recent requests. The sums stay.
func (r *Recorder) ForgetRequests() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, a := range r.tenants {
		a.recent, a.next, a.earlier, a.kept = nil, 0, nil, nil
	}
}

// PurgedMessage stands for the Error of a request that a purge has covered.
const PurgedMessage = "A purge has removed the message."

// ForgetMessages drops the error messages of one tenant or, given nil, of all, since they may quote prompts.
func (r *Recorder) ForgetMessages(tenant *string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for name, a := range r.tenants {
		for i := range a.recent {
			if a.recent[i].Error != "" && (tenant == nil || name == *tenant) {
				a.recent[i].Error = PurgedMessage
			}
		}
	}
}

// Report is the part of /stats that comes from requests.
type Report struct {
	States    map[State]Figures `json:"states"`
	ByContext []ContextRow      `json:"by_context"`
	Misses    []MissTotals      `json:"misses"` // the costliest first
	Reuse     Reuse             `json:"reuse"`
	Saved     Saved             `json:"saved"`
	Recent    []Request         `json:"recent"`  // newest first
	Running   []Running         `json:"running"` // oldest first
	Earlier   []Request         `json:"earlier"` // the last few before this start of the proxy, newest first
}

// ContextRow has the figures of one model at one context size.
type ContextRow struct {
	Model   string            `json:"model"`
	Context int               `json:"context"`
	States  map[State]Figures `json:"states"`
	// SpeedUp is the median TTFT when cold over that of each other state, where both have been timed.
	SpeedUp map[State]float64 `json:"speed_up"`
}

func newContextRow(key cellKey, of tallies) ContextRow {
	row := ContextRow{key.Model, key.Context, of.figures(), map[State]float64{}}
	meanTokens := func(f Figures) int64 { return f.PromptTokens / max(f.Count, 1) }
	cold := row.States[Cold]
	for _, state := range []State{Prefix, Warm, Restart} {
		hit := row.States[state]
		// The smallest size takes in all shorter prompts, which need not be alike.
		alike := max(meanTokens(cold), meanTokens(hit)) <= 2*min(meanTokens(cold), meanTokens(hit))
		if alike && cold.TTFT.P50 > 0 && hit.TTFT.P50 > 0 {
			row.SpeedUp[state] = math.Round(100*cold.TTFT.P50/hit.TTFT.P50) / 100
		}
	}
	return row
}

// Report covers one tenant or, given nil, all.
func (r *Recorder) Report(tenant *string) Report {
	all, rows := tallies{}, map[cellKey]tallies{}
	var recent []numbered
	var running []Running
	var earlier []Request
	r.mu.Lock()
	for _, req := range r.running {
		if tenant == nil || req.Tenant == *tenant {
			running = append(running, req)
		}
	}
	for name, a := range r.tenants {
		if tenant != nil && name != *tenant {
			continue
		}
		recent, earlier = append(recent, a.recent...), append(earlier, a.earlier...)
		for key, c := range a.cells {
			key.Tenant = ""
			if rows[key] == nil {
				rows[key] = tallies{}
			}
			rows[key].merge(c.tallies)
		}
	}
	r.mu.Unlock()

	report := Report{ByContext: []ContextRow{}, Recent: []Request{}, Running: longestRunning(running), Earlier: newestFirst(earlier)}
	for key, row := range rows {
		all.merge(row)
		if key.Context > 0 {
			report.ByContext = append(report.ByContext, newContextRow(key, row))
		}
	}
	var misses missTotals
	var reuse Reuse
	for _, t := range all {
		reuse.add(t.Reuse)
		for _, m := range t.Misses {
			misses.add(m)
		}
	}
	report.States, report.Misses, report.Saved = all.figures(), misses.described(), estimateSaved(rows)
	report.Reuse = reuse.described()
	slices.SortFunc(report.ByContext, func(a, b ContextRow) int {
		return cmp.Or(cmp.Compare(a.Model, b.Model), cmp.Compare(a.Context, b.Context))
	})
	slices.SortFunc(recent, func(a, b numbered) int { return cmp.Compare(b.seq, a.seq) })
	for _, n := range recent[:min(len(recent), recentRequests)] {
		report.Recent = append(report.Recent, n.Request)
	}
	return report
}
