package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"rekindle/backend"
	"rekindle/proxy/route"
	"rekindle/proxy/wire"
)

const (
	// probePatience bounds the check of the backends that are marked down, before a request is refused.
	probePatience = 2 * time.Second
	// briefProbe bounds it where the answer must be quick: other backends are up, or there is overload.
	briefProbe = 250 * time.Millisecond
	// A request tries a backend twice at most: the request itself may be what brings it down.
	triesPerBackend = 2
)

var errOverloaded = wire.Error{
	Status: http.StatusTooManyRequests, Code: "overloaded",
	Message: "Every backend for this model has max_requests requests already. Try again shortly.",
}

// want is what a request needs of a backend.
type want struct {
	model   string
	request *wire.Request // nil for a route that is only passed through
	only    string        // if set, the one backend that will do
	// failed lists the backends that have let this request down, once for each time.
	failed []*replica
}

func (w want) among(all []*replica) []*replica {
	if w.only == "" {
		return all
	}
	return slices.DeleteFunc(slices.Clone(all), func(r *replica) bool { return r.Name() != w.only })
}

func (w want) failures(r *replica) (n int) {
	for _, other := range w.failed {
		if other == r {
			n++
		}
	}
	return n
}

func (w want) mayWaitFor(r *replica) bool {
	s := r.status()
	return (s.Up || s.Starting || s.Attaching) && w.failures(r) < triesPerBackend
}

// lease is one request's place on a replica.
type lease struct {
	*replica
	ticket   *route.Ticket // nil where there was no choice
	replying atomic.Bool
}

// heard notes that some of the reply has come.
func (l *lease) heard() {
	l.replying.Store(true)
	l.Heard()
}

func (l *lease) release() {
	l.ticket.Done(time.Now(), route.Outcome{})
	l.inFlight.Add(-1)
}

func (r *replica) hasRoom() bool {
	return r.inFlight.Load() < int64(cmp.Or(r.Config().MaxRequests, backend.DefaultMaxRequests))
}

// acquire chooses a backend and counts the request against it, until release.
// It probes those marked down before giving up, and waits for one that is being started.
func (p *pool) acquire(ctx context.Context, w want) (*lease, error) {
	l, err := p.choose(w)
	if l != nil {
		return l, nil
	}
	deadline := time.Now().Add(p.opts.StartTimeout)
	for p.lookAgain(ctx, w, err); ; {
		if l, err = p.choose(w); l != nil || errors.Is(err, errOverloaded) {
			return l, err
		}
		hopes := p.serving(w)
		if err != nil { // a backend that is being started may bring the model
			hopes = slices.DeleteFunc(slices.Clone(p.all()), func(r *replica) bool { return r.status().Up })
		}
		if !slices.ContainsFunc(hopes, w.mayWaitFor) || time.Now().After(deadline) {
			return nil, cmp.Or(err, p.unavailable(w))
		}
		if err := backend.Sleep(ctx, 20*time.Millisecond); err != nil {
			return nil, err
		}
	}
}

// lookAgain checks the backends that could spare a request its refusal, until one does.
func (p *pool) lookAgain(ctx context.Context, w want, refusal error) {
	overloaded, patience := errors.Is(refusal, errOverloaded), probePatience
	if overloaded {
		patience = briefProbe
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var probes sync.WaitGroup
	for _, r := range p.all() {
		// One that is up may have loaded another model since it listed them.
		if !overloaded || !r.status().Up {
			probes.Go(func() {
				if r.Probe(ctx).Up && w.failures(r) < triesPerBackend && slices.Contains(p.serving(w), r) {
					cancel()
				}
			})
		}
	}
	probes.Wait()
}

func (p *pool) serving(w want) []*replica {
	serving, _ := replicasFor(w.among(p.all()), w.model)
	return serving
}

// choose returns nil and no error if the model's backends are down.
func (p *pool) choose(w want) (*lease, error) {
	p.mu.Lock() // so that a backend is never taken after it has retired, or beyond its limit
	defer p.mu.Unlock()
	serving, err := replicasFor(w.among(p.replicas), w.model)
	// Those that have failed this request come last.
	for failures := range triesPerBackend {
		replicas, chosen := make([]route.Replica, len(serving)), -1
		for i, r := range serving {
			status := r.status()
			replicas[i] = route.Replica{Name: r.Name(), Run: status.Identity.Run, Excluded: true}
			if p.opts.Persist {
				replicas[i].Fingerprint = status.Identity.Fingerprint
			}
			switch {
			case !status.Up || w.failures(r) != failures:
			case r.hasRoom():
				replicas[i].Excluded, chosen = false, i
			default:
				err = errOverloaded
			}
		}
		if chosen < 0 {
			continue
		}
		l := &lease{replica: serving[chosen]}
		if len(serving) > 1 {
			l.ticket = p.router.Route(time.Now(), w.routed(), replicas)
			l.replica = serving[l.ticket.Replica]
		}
		l.inFlight.Add(1)
		return l, nil
	}
	return nil, err
}

func (w want) routed() route.Request {
	if w.request == nil {
		return route.Request{}
	}
	return route.Request{Cuts: w.request.Cuts, Hint: w.request.Hint, Stream: w.request.Stream}
}

// hasAnother reports whether a backend that has not failed this request could take it.
func (p *pool) hasAnother(w want, current *replica) bool {
	return slices.ContainsFunc(p.serving(w), func(r *replica) bool {
		return r != current && r.status().Up && r.hasRoom() && w.failures(r) == 0
	})
}

func (p *pool) unavailable(w want) error {
	var causes []string
	for _, r := range p.serving(w) {
		causes = append(causes, fmt.Sprintf("%s: %v", r.Name(), cmp.Or(r.status().Err, errors.New("it dropped the request"))))
	}
	return wire.Error{Status: http.StatusServiceUnavailable, Code: "engine_unavailable", Message: fmt.Sprintf(
		"No engine can take the request (%s). Start it, or check the backend's url and command.", strings.Join(causes, "; "))}
}
