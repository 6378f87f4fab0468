package stats

import (
	"encoding/json"
	"strings"
	"sync"
	"time"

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
	figureNotes, dayNotes, requestNotes cache.TenantNotes
	now                                 func() time.Time
	maxDayBytes                         int // for the days that are over, of all tenants together

	mu        sync.Mutex
	tenants   map[string]*account
	running   map[string]Running   // by id
	timelines map[string]*timeline // by backend
	today     string               // the day that requests were last counted under
	seq       int64
}

type account struct {
	cells   map[cellKey]*cell
	days    map[dayKey]*cell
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

// cell is the figures under one key, and so one note. If it has neither tallies nor encoded, the note is deleted.
type cell struct {
	tallies tallies
	encoded []byte // stands in for the tallies of a day that is over, and is never changed in place
	noteKey string
	note    func() []byte // takes mu
}

func (c *cell) encode() []byte {
	if c.tallies == nil {
		return c.encoded
	}
	encoded, _ := json.Marshal(c.tallies) // plain data
	return encoded
}

// NewRecorder takes up the figures that history holds.
func NewRecorder(history *cache.History) *Recorder { return newRecorder(history, time.Now) }

func newRecorder(history *cache.History, now func() time.Time) *Recorder {
	r := &Recorder{
		figureNotes: history.TenantNotes("stats", cache.FigureNotes), dayNotes: history.TenantNotes("days", cache.FigureNotes),
		requestNotes: history.TenantNotes("requests", cache.RequestNotes), now: now,
		maxDayBytes: int(history.File.Limit() / 6), // the prefix records need most of that file
		tenants:     map[string]*account{}, running: map[string]Running{}, timelines: map[string]*timeline{},
	}
	r.recall()
	for name, note := range r.figureNotes.All() {
		var key cellKey
		if stored := decodeTallies(note); json.Unmarshal([]byte(name), &key) == nil && stored != nil {
			r.cell(key).tallies.merge(stored)
		}
	}
	r.recallDays()
	return r
}

func (r *Recorder) account(tenant string) *account {
	if r.tenants[tenant] == nil {
		r.tenants[tenant] = &account{cells: map[cellKey]*cell{}, days: map[dayKey]*cell{}, models: map[string]bool{}}
	}
	return r.tenants[tenant]
}

func (r *Recorder) newCell(key any) *cell {
	name, _ := json.Marshal(key) // plain data
	c := &cell{noteKey: string(name)}
	c.note = func() []byte {
		r.mu.Lock()
		defer r.mu.Unlock()
		return c.encode()
	}
	return c
}

func (r *Recorder) cell(key cellKey) *cell {
	a := r.account(key.Tenant)
	if a.cells[key] == nil {
		a.cells[key], a.models[key.Model] = r.newCell(key), true
		a.cells[key].tallies = tallies{}
	}
	return a.cells[key]
}

// priceOf goes by the tenant's own misses. The caller holds mu.
func (a *account) priceOf(key cellKey) float64 {
	rows := table{}
	for other, c := range a.cells {
		if other.Model == key.Model {
			rows[other] = c.tallies
		}
	}
	return pricesOf(rows).of(key)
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
	c, day, sample := r.cell(key), r.cellOfToday(key), r.measure(req)
	if req.Miss != nil {
		req.price(sample, func() float64 { return a.priceOf(key) })
	}
	row := req.row()
	req.NotRestored = row == NotRestored
	c.tallies.of(row).record(req, sample)
	day.tallies.of(row).record(req, sample)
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
	r.figureNotes.Of(req.Tenant).SetNoteFunc(c.noteKey, c.note)
	r.dayNotes.Of(req.Tenant).SetNoteFunc(day.noteKey, day.note)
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
	for key := range a.days {
		r.dropDay(a, key)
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
