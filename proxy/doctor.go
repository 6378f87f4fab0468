package proxy

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"rekindle/proxy/internal/pool"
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
// and runs an on-demand one for as long as its check takes.
func (p *Proxy) Doctor(ctx context.Context) []Finding {
	findings := []Finding{}
	var noRoom error
	if p.options().Persist {
		noRoom = p.store.CheckDisk(ctx)
	}
	for _, r := range p.pool.All() {
		f := Finding{Backend: r.Name()}
		check := func() (err error) {
			f.Details, err = r.Adapter().Check(ctx)
			return err
		}
		run := p.onceUp
		if r.OnDemand() {
			run = p.pool.WhileRunning
		}
		err := run(ctx, r, check)
		if err = cmp.Or(noRoom, err); err == nil && p.options().Persist {
			f.Details = append(f.Details, "the store "+p.store.DescribeRoom())
		}
		f.Kind, f.OK = r.Status().Engine.Kind, err == nil
		if err != nil {
			f.Problem = err.Error()
		}
		findings = append(findings, f)
	}
	return findings
}

func (p *Proxy) onceUp(ctx context.Context, r *pool.Replica, use func() error) error {
	starting, cancel := context.WithTimeout(ctx, p.options().StartTimeout)
	defer cancel()
	status := r.Probe(starting)
	for !status.Up && (status.Starting || status.Attaching) && starting.Err() == nil {
		time.Sleep(100 * time.Millisecond)
		status = r.Status()
	}
	if !status.Up {
		return fmt.Errorf("the engine is down (%w); start it, or check the backend's url and command", status.Err)
	}
	return use()
}
