package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"rekindle/backend"
	"rekindle/proxy/internal/demand"
	"rekindle/proxy/route"
	"rekindle/proxy/wire"
)

const (
	// ProbePatience bounds the check of the backends that are marked down, before a request is refused.
	ProbePatience = 2 * time.Second
	// BriefProbe bounds it where the answer must be quick: other backends are up, or there is overload.
	BriefProbe = 250 * time.Millisecond
	// A request tries a backend twice at most: the request itself may be what brings it down.
	triesPerBackend = 2
	pollEvery       = 20 * time.Millisecond
)

// ErrOverloaded is the answer to a request for which no backend has room.
var ErrOverloaded = wire.Error{
	Status: http.StatusTooManyRequests, Code: "overloaded",
	Message: "Every backend for this model has max_requests requests already. Try again shortly.",
}

// Query says which backends would do for a request.
type Query struct {
	Model string
	Route route.Request // what the router goes by; empty for a route that is only passed through
	Only  string        // if set, the name of the one backend that will do
	// Passive marks a request that is about the engine and not for a model. It neither starts an on-demand engine nor keeps it running.
	Passive bool
	// NoStart marks a request from a web page that may use a running engine, but not have one started.
	NoStart bool

	// failed lists the backends that have let this request down, once for each time.
	failed []*Replica
}

func (q Query) among(all []*Replica) []*Replica {
	switch {
	case q.Only != "":
		return slices.DeleteFunc(slices.Clone(all), func(r *Replica) bool { return r.Name() != q.Only })
	case len(all) == 0 || all[0].isGuest() || !all[len(all)-1].isGuest():
		return all // a proxy that has only guests is asked by nobody but this machine's commands
	}
	return all[:slices.IndexFunc(all, (*Replica).isGuest)]
}

func (q Query) failures(r *Replica) (n int) {
	for _, other := range q.failed {
		if other == r {
			n++
		}
	}
	return n
}

// Acquire chooses a backend and counts the request against it, until Release.
// If none is up, it has an on-demand one started, or else waits for one that is being started.
func (p *Pool) Acquire(ctx context.Context, q Query) (*Lease, error) {
	var failedStart error
	for {
		lease, refusal := p.choose(q, nil)
		if lease != nil {
			return lease, nil
		}
		r, err := p.waitOnDemand(q)
		if r == nil && failedStart == nil && err == nil {
			return p.awaitUp(ctx, q, refusal)
		} else if r == nil {
			return nil, cmp.Or(failedStart, err)
		}
		lease, err = p.enter(ctx, r, q)
		if lease != nil || ctx.Err() != nil {
			return lease, err
		}
		if !errors.Is(err, demand.ErrRemoved) { // if it was, the new config may have the model
			failedStart = p.explain(r, err)
			q.failed = slices.Concat(q.failed, slices.Repeat([]*Replica{r}, triesPerBackend))
		}
	}
}

// awaitUp probes the backends that are marked down before it gives a request its refusal, and waits for one that is being started.
func (p *Pool) awaitUp(ctx context.Context, q Query, refusal error) (*Lease, error) {
	var waitingAt *Replica
	deadline := time.Now().Add(p.opts.StartTimeout())
	p.probeBeforeRefusing(ctx, q, refusal)
	defer func() {
		if waitingAt != nil {
			waitingAt.inFlight.Add(-1)
		}
	}()
	for {
		lease, err := p.choose(q, waitingAt)
		if lease != nil || errors.Is(err, ErrOverloaded) {
			return lease, err
		}
		starting := p.worthWaitingFor(q, err != nil)
		if len(starting) == 0 || time.Now().After(deadline) {
			return nil, cmp.Or(err, p.unavailable(q))
		}
		waitingAt = p.waitAt(starting, waitingAt)
		if waitingAt == nil {
			return nil, ErrOverloaded
		}
		if err := backend.Sleep(ctx, pollEvery); err != nil {
			return nil, err
		}
	}
}

// worthWaitingFor lists the backends that may soon take the request. A model that none has may come with any that is not up yet.
func (p *Pool) worthWaitingFor(q Query, unknownModel bool) []*Replica {
	candidates := p.Serving(q)
	if unknownModel {
		candidates = p.Among(q.Only)
	}
	return slices.DeleteFunc(slices.Clone(candidates), func(r *Replica) bool {
		s := r.Status()
		return r.OnDemand() || !s.Up && !s.Starting && !s.Attaching || s.Up && unknownModel || q.failures(r) >= triesPerBackend
	})
}

// waitAt counts a waiting request against one of these backends, in place of its current one. It returns nil if all are full.
func (p *Pool) waitAt(starting []*Replica, current *Replica) *Replica {
	if slices.Contains(starting, current) {
		return current
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if current != nil {
		current.inFlight.Add(-1)
	}
	at := slices.IndexFunc(starting, (*Replica).hasRoom)
	if at < 0 {
		return nil
	}
	starting[at].countRequest()
	return starting[at]
}

// probeBeforeRefusing checks the backends that could spare a request its refusal, until one does.
func (p *Pool) probeBeforeRefusing(ctx context.Context, q Query, refusal error) {
	overloaded, patience := errors.Is(refusal, ErrOverloaded), ProbePatience
	if overloaded {
		patience = BriefProbe
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var probes sync.WaitGroup
	for _, r := range p.Among(q.Only) {
		// One that is up may have loaded another model since it listed them.
		if !overloaded || !r.Status().Up {
			probes.Go(func() {
				if r.Probe(ctx).Up && q.failures(r) < triesPerBackend && slices.Contains(p.Serving(q), r) {
					cancel()
				}
			})
		}
	}
	probes.Wait()
}

// Serving lists the backends that would do, whether they are up or not.
func (p *Pool) Serving(q Query) []*Replica {
	serving, _ := replicasFor(p.All(), q)
	return serving
}

// choose returns nil and no error if the model's backends are down. The request already has a place on waitingAt, if that is set.
func (p *Pool) choose(q Query, waitingAt *Replica) (*Lease, error) {
	p.mu.Lock() // so that a backend is never taken after it has retired, or beyond its limit
	defer p.mu.Unlock()
	serving, err := replicasFor(p.replicas, q)
	// Those that have failed this request come last.
	for failures := range triesPerBackend {
		replicas, chosen := make([]route.Replica, len(serving)), -1
		for i, r := range serving {
			status := r.Status()
			replicas[i] = route.Replica{Name: r.Name(), Run: status.Identity.Run, Excluded: true}
			if p.opts.Persist {
				replicas[i].Fingerprint = status.Identity.Fingerprint
			}
			switch {
			case !status.Up || q.failures(r) != failures || r.OnDemand() && !r.member.Open():
			case r == waitingAt || r.hasRoom():
				replicas[i].Excluded, chosen = false, i
			default:
				err = ErrOverloaded
			}
		}
		if chosen < 0 {
			continue
		}
		lease := &Lease{Replica: serving[chosen]}
		if len(serving) > 1 {
			lease.Ticket = p.router.Route(time.Now(), q.Route, replicas)
			lease.Replica = serving[lease.Ticket.Replica]
		}
		if lease.OnDemand() {
			lease.leave = lease.member.TryEnter(q.Passive)
			if lease.leave == nil { // its turn has just ended
				lease.Ticket.Done(time.Now(), route.Outcome{})
				return nil, nil
			}
		}
		lease.countRequest()
		return lease, nil
	}
	return nil, err
}

// hasAnother reports whether a backend that has not failed this request could take it.
func (p *Pool) hasAnother(q Query, current *Replica) bool {
	return slices.ContainsFunc(p.Serving(q), func(r *Replica) bool {
		return r != current && r.Status().Up && r.hasRoom() && q.failures(r) == 0
	})
}

func (p *Pool) unavailable(q Query) error {
	var causes []string
	serving := p.Serving(q)
	for _, r := range serving {
		causes = append(causes, fmt.Sprintf("%s: %v", r.Name(), cmp.Or(r.Status().Err, errors.New("it dropped the request"))))
	}
	message := fmt.Sprintf("No engine can take the request (%s). Start it, or check the backend's url and command.", strings.Join(causes, "; "))
	if q.Passive && !slices.ContainsFunc(serving, func(r *Replica) bool { return !r.OnDemand() }) {
		return wire.Error{Status: http.StatusServiceUnavailable, Code: "engine_unavailable",
			Message: "No engine is loaded now. One starts with a request that names its model; GET /v1/models lists them."}
	}
	if q.Only == "" && !q.Passive && len(serving) < len(p.Among("")) {
		message += fmt.Sprintf(" The other backends do not list the model %.200q; to have one answer for it, add the name to its models.", q.Model)
	}
	return noEngine(message)
}

// noEngine takes the cause as the operator needs it.
func noEngine(message string) wire.Error {
	return wire.Error{
		Status: http.StatusServiceUnavailable, Code: "engine_unavailable", Message: message,
		ForTenant: "No engine can take the request now. Try again, or tell whoever runs this proxy.",
	}
}

// AwaitAny returns once some backend is up, however busy, or with the error that a request would get.
func (p *Pool) AwaitAny(ctx context.Context) error {
	if p.AnyUp() {
		return nil
	}
	lease, err := p.Acquire(ctx, Query{Passive: true})
	if err == nil {
		lease.Release()
	}
	if errors.Is(err, ErrOverloaded) && p.AnyUp() {
		return nil
	}
	return err
}
