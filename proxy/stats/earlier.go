package stats

import (
	"encoding/json"
	"slices"
)

// This file keeps each tenant's last few requests through a restart of the proxy.

const (
	keptRequests = 10 // for each tenant
	keptNote     = "latest"
)

// recall takes up what the run before kept.
func (r *Recorder) recall() {
	for _, note := range r.requestNotes.All() {
		var requests []Request
		if json.Unmarshal(note, &requests) == nil && len(requests) > 0 {
			for i := range requests {
				requests[i].NotRestored = requests[i].row() == NotRestored
			}
			a := r.account(requests[0].Tenant)
			a.earlier, a.kept = requests, slices.Clone(requests)
		}
	}
}

// keep leaves out the request's message, which may quote its prompt.
func (a *account) keep(req Request) {
	req.Error, req.TenantError = "", ""
	a.kept = append(a.kept[max(0, len(a.kept)+1-keptRequests):], req)
}

// noteKept has the account's kept requests written with history's next commit. The caller must not hold mu.
func (r *Recorder) noteKept(tenant string, a *account) {
	r.requestNotes.Of(tenant).SetNoteFunc(keptNote, func() []byte {
		r.mu.Lock()
		defer r.mu.Unlock()
		if len(a.kept) == 0 {
			return nil
		}
		encoded, _ := json.Marshal(a.kept) // plain data
		return encoded
	})
}

func newestFirst(requests []Request) []Request {
	slices.SortStableFunc(requests, func(a, b Request) int { return b.Time.Compare(a.Time) })
	return append([]Request{}, requests[:min(len(requests), recentRequests)]...)
}
