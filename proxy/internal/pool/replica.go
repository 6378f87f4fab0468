package pool

import (
	"cmp"
	"context"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"rekindle/backend"
	"rekindle/backend/supervise"
	"rekindle/cache"
	"rekindle/proxy/internal/demand"
	"rekindle/proxy/internal/recent"
	"rekindle/proxy/route"
)

// Replica is a backend in the pool.
type Replica struct {
	*supervise.Backend
	config   atomic.Pointer[backend.Config]
	inFlight atomic.Int64
	lacking  sync.Map // by *wire.Format: the run of the engine that was found to lack it
	verdicts recent.Map[verdictKey, datedVerdict]

	inPool    context.Context // ends when it retires
	leavePool context.CancelFunc
	visits    sync.WaitGroup // the leases that are not in inFlight, unless member counts them

	// idle ends at the next request. It is nil until AcquireIdle needs it. The pool's lock guards both.
	idle    context.Context
	endIdle context.CancelFunc

	// Both are nil unless it is on demand.
	member *demand.Member
	wanted chan []cache.PrefixHash // the prompts of the first requests that wait for its next start
}

// Config is the latest one: the settings that only the proxy reads change without a new Backend.
func (r *Replica) Config() *backend.Config { return r.config.Load() }

// sameEngine reports whether a config differs from the replica's in those settings at most.
func (r *Replica) sameEngine(c backend.Config) bool {
	own := r.Config()
	c.Models, c.AskUsage, c.MaxRequests, c.IdleTimeout = own.Models, own.AskUsage, own.MaxRequests, own.IdleTimeout
	c.Translate = own.Translate
	return reflect.DeepEqual(c, *own)
}

// Status is the result of the backend's latest health check.
func (r *Replica) Status() supervise.Status {
	status, _ := r.Backend.Status()
	return status
}

// InFlight counts the requests that run on the backend, or wait for it to start.
func (r *Replica) InFlight() int64 { return r.inFlight.Load() }

// countRequest adds one to InFlight. The caller holds the pool's lock.
func (r *Replica) countRequest() {
	r.inFlight.Add(1)
	if r.idle != nil {
		r.endIdle()
		r.idle = nil
	}
}

func (r *Replica) hasRoom() bool {
	return r.InFlight() < int64(cmp.Or(r.Config().MaxRequests, backend.DefaultMaxRequests))
}

// Lease is one request's place on a replica.
type Lease struct {
	*Replica
	// Ticket tells the router how the request went. It is nil, and does nothing, where there was no choice.
	Ticket *route.Ticket

	replyBegun, generating atomic.Bool
	leave                  func() // if set, it lets the engine be stopped
	uncounted              bool   // it is not in InFlight
}

// Heard notes that some of the reply has come, and whether that has reached its first token.
func (l *Lease) Heard(generating bool) {
	l.replyBegun.Store(true)
	l.generating.Store(generating)
	l.Backend.Heard()
}

// Release gives the place up.
func (l *Lease) Release() {
	l.Ticket.Done(time.Now(), route.Outcome{})
	if !l.uncounted {
		l.inFlight.Add(-1)
	}
	if l.leave != nil {
		l.leave()
	}
}
