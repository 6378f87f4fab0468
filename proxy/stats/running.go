package stats

import (
	"slices"
	"time"
)

// Phase is how far a running request has come.
type Phase string

// The phases, in their order.
const (
	Waiting    Phase = "waiting"    // for an engine, a slot or a restore
	Prefilling Phase = "prefilling" // the engine has it and no token has come; an unstreamed request stays so
	Answering  Phase = "answering"  // tokens are coming
)

// Running is a request that has not ended.
type Running struct {
	ID      string    `json:"id"`
	Time    time.Time `json:"time"` // of its arrival
	Tenant  string    `json:"tenant,omitempty"`
	API     string    `json:"api"`
	Model   string    `json:"model"`
	Backend string    `json:"backend"`
	Stream  bool      `json:"stream"`
	Phase   Phase     `json:"phase"`
	Elapsed float64   `json:"elapsed_ms"`
}

// Start lists a request as running, until it is recorded or stopped.
func (r *Recorder) Start(req Running) {
	req.Model, req.Phase = shorten(req.Model, maxModelBytes), Waiting
	r.mu.Lock()
	defer r.mu.Unlock()
	r.running[req.ID] = req
}

// Advance notes where a running request is now.
func (r *Recorder) Advance(id, backend string, phase Phase) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if req, ok := r.running[id]; ok {
		req.Backend, req.Phase = backend, phase
		r.running[id] = req
	}
}

// Stop takes a request off the list of running ones, if it is still there.
func (r *Recorder) Stop(id string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.running, id)
}

// longestRunning keeps the oldest requests, and gives each its time so far.
func longestRunning(all []Running) []Running {
	slices.SortFunc(all, func(a, b Running) int { return a.Time.Compare(b.Time) })
	listed := append([]Running{}, all[:min(len(all), recentRequests)]...)
	for i := range listed {
		listed[i].Elapsed = Millis(time.Since(listed[i].Time))
	}
	return listed
}
