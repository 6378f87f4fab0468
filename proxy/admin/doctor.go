package admin

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"rekindle/backend"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/internal/recompute"
)

// Finding is what Doctor found of one backend.
type Finding struct {
	Backend string   `json:"backend"`
	Kind    string   `json:"kind"`
	OK      bool     `json:"ok"`
	Details []string `json:"details"`
	Problem string   `json:"problem,omitempty"`
}

// Doctor has each backend in turn prove a save and a restore. It waits for one that is being started,
// and runs an on-demand one for as long as its check takes. It needs a running proxy.
func (a *Admin) Doctor(ctx context.Context) []Finding {
	waiting := map[string]recompute.Waiting{}
	for _, m := range a.store.ModelsOf("") {
		waiting[m.Fingerprint()] = a.waiting(m.Fingerprint())
	}
	defer a.running.Recomputing.Pause()() // the checks need the engines to themselves
	findings, p := []Finding{}, a.running
	var noRoom error
	if p.Persist {
		noRoom = a.store.CheckDisk(ctx)
	}
	for _, r := range p.Pool.All() {
		f := Finding{Backend: r.Name()}
		check := func() (err error) {
			f.Details, err = r.Adapter().Check(ctx)
			return err
		}
		run := p.onceUp
		if r.OnDemand() {
			run = p.Pool.WhileRunning
		}
		err := run(ctx, r, check)
		if err = cmp.Or(noRoom, err); err == nil && p.Persist {
			f.Details = append(f.Details, a.describeModels(r.Name(), waiting)...)
			f.Details = append(f.Details, "the store "+a.store.DescribeRoom())
			if limited := a.store.Counters().Limited; limited != "" {
				f.Details = append(f.Details, limited)
			}
		}
		f.Kind, f.OK = r.Status().Engine.Kind, err == nil
		if err != nil {
			f.Problem = backend.Unredacted(err)
		}
		findings = append(findings, f)
	}
	return findings
}

// describeModels says what has changed about a backend's models, and what would keep their KV from outliving a change.
func (a *Admin) describeModels(backend string, waiting map[string]recompute.Waiting) (details []string) {
	for _, m := range a.store.ModelsOf(backend) {
		if change := a.store.LastChange(m); change != "" {
			details = append(details, fmt.Sprintf("earlier KV of %s no longer fits: %s", m.Label, waiting[m.Fingerprint()].After(change)))
		}
		if m.WhyUnknown != "" {
			details = append(details, fmt.Sprintf("KV of %s fits only while the engine rounds exactly as now, because %s", m.Label, m.WhyUnknown))
		}
	}
	return details
}

func (r *Running) onceUp(ctx context.Context, replica *pool.Replica, use func() error) error {
	starting, cancel := context.WithTimeout(ctx, r.StartTimeout())
	defer cancel()
	status := replica.Probe(starting)
	for !status.Up && (status.Starting || status.Attaching) && starting.Err() == nil {
		time.Sleep(100 * time.Millisecond)
		status = replica.Status()
	}
	if !status.Up {
		return fmt.Errorf("the engine is down (%w); start it, or check the backend's url and command", status.Err)
	}
	return use()
}
