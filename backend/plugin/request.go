package plugin

import (
	"cmp"
	"crypto/rand"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"rekindle/backend"
	"rekindle/cache"
)

// silenceLimit is how long a finished request's save may wait in a plugin's queue.
const silenceLimit = 2 * time.Minute

// The proxy's own requests of a plugin. The protocol's word for one is errand.
const (
	internalProbe     = "probe"
	internalForget    = "forget"
	internalPrewarm   = "prewarm"
	internalRehearse  = "rehearse"
	internalRecompute = "recompute"
)

// Ticket travels with a request to the plugin.
type Ticket struct {
	ID string `json:"id"`
	// Salt keeps tenants and their salts apart in the engine's memory. It is empty if the request has neither.
	Salt    string `json:"salt,omitempty"`
	NoStore bool   `json:"no_store,omitempty"`
	Errand  string `json:"errand,omitempty"`
	// Ahead marks a recomputation, or a chat whose last message only stands in for one to come. It is how many tokens to compute at a time.
	Ahead int `json:"ahead,omitempty"`
}

func newTicket(space cache.Namespace) Ticket {
	return Ticket{ID: rand.Text(), Salt: backend.EngineSalt(space.Tenant, space.Salt)}
}

// request is the record of one ticket, from when it goes to the engine until its save is settled.
type request struct {
	adapter *adapter
	id      string // the client's; empty for an internal request
	ticket  Ticket
	space   cache.Namespace
	began   time.Time
	listed  int           // see backend.Request.Prompts
	forced  bool          // load whatever the rates say
	opening bool          // see backend.Request
	settled chan struct{} // closed when the record ends
	// unwanted is closed once a prefill that no client waits for is to stop.
	unwanted   <-chan struct{}
	alone      bool           // such a prefill keeps every request waiting, also while it loads
	rested     bool           // that is worth the risk; see backend.Recomputation
	mustStop   atomic.Bool    // its load would take too long, or the engine has another model
	recomputes *recomputation // nil for any other request

	// Guarded by the server's mu.
	identity     backend.Identity
	boot         string // of the plugin that took it up
	fingerprint  string // that it was served with
	heard        time.Time
	open         int     // the engine's requests that may still save; a batch of prompts makes several
	prompts      int     // that have begun
	reused       int     // by all of them, from the engine's memory or by a load
	tokens       []int32 // the leading ones of its only prompt
	saving       int
	finished     bool
	loads        loads
	firstToken   time.Duration // since it began; 0 until it comes
	reuse        backend.Reuse
	ahead        backend.Prefill
	releaseSave  []func()    // called when it is settled
	longest      cache.Chain // of those that the plugin has named
	promptTokens int         // by the engine's count
}

// record applies a plugin's call. The caller holds mu.
func (req *request) record(call message) {
	store := req.adapter.server.store
	if call.Failed != "" {
		store.Failed("the engine's plugin", errors.New(call.Failed))
	}
	switch {
	case call.Op == "match" && call.Begin:
		req.open++
		req.reused += call.Have
		req.fingerprint = call.Fingerprint
	case call.Op == "report":
		req.reuse.Restored += call.Tokens
		req.reused += call.Tokens
		req.reuse.Took += time.Duration(call.Seconds * float64(time.Second))
	case call.Op == "first_token" && req.reuse.FirstToken.IsZero(): // each prompt of a list has one
		req.reuse.FirstToken = time.Now().Add(-time.Duration(call.Ago * float64(time.Second)))
		req.reuse.Prefill = time.Duration(call.Seconds * float64(time.Second))
	case call.Op == "progress":
		req.ahead = backend.Prefill{From: call.Have, To: call.Tokens}
	case call.Op == "done":
		if call.Seconds > 0 {
			req.adapter.timesPrefills = true
			req.adapter.observePrefill(call.Tokens, time.Duration(call.Seconds*float64(time.Second)))
		}
		if call.Dropped {
			store.CountDrop()
		}
		req.open = max(req.open-1, 0)
		req.settle()
	}
}

// holdForSave keeps the request pending until release, even if the plugin's done overtakes the commit.
func (req *request) holdForSave() (release func()) {
	s := req.adapter.server
	s.mu.Lock()
	defer s.mu.Unlock()
	req.saving++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		req.saving--
		req.heard = time.Now()
		req.settle()
	}
}

// settle ends the record if nothing more can happen. The caller holds mu.
func (req *request) settle() {
	requests := req.adapter.server.requests
	if !req.finished || req.open > 0 || req.saving > 0 || requests[req.ticket.ID] != req {
		return
	}
	req.noteWholePrompt()
	delete(requests, req.ticket.ID)
	close(req.settled)
	for _, release := range req.releaseSave {
		release()
	}
}

func (req *request) Identity() backend.Identity {
	s := req.adapter.server
	s.mu.Lock()
	defer s.mu.Unlock()
	identity := req.identity
	if req.boot != "" {
		identity.Run = req.boot
	}
	// The request may have made the engine load another model.
	if p := req.adapter.plugin(); p != nil && p.Boot == req.boot && slices.Contains(p.Fingerprints, req.fingerprint) {
		identity.Fingerprint = p.Fingerprints[0]
	} else if req.fingerprint != "" {
		identity.Fingerprint = req.fingerprint
	}
	return identity
}

func (req *request) Responding() {
	s := req.adapter.server
	s.mu.Lock()
	defer s.mu.Unlock()
	req.firstToken = time.Since(req.began)
}

// observePrefill counts for every rank. The caller holds mu.
func (a *adapter) observePrefill(tokens int, took time.Duration) {
	if p := a.plugin(); p != nil {
		a.rates.ObservePrefill(a.env.Store, p.Fingerprints, tokens, took)
	}
}

func (req *request) Finish(outcome backend.Outcome) backend.Reuse {
	s := req.adapter.server
	s.mu.Lock()
	defer s.mu.Unlock()
	req.finished, req.heard, req.promptTokens = true, time.Now(), outcome.PromptTokens
	req.adapter.active--
	req.adapter.rates.ObserveLoad(cmp.Or(req.loads.rowTokens, req.loads.snapshotTokens), req.loads.took)
	if (req.open > 0 || req.saving > 0) && s.requests[req.ticket.ID] == req {
		if !req.ticket.NoStore {
			req.releaseSave = append(req.releaseSave, s.store.ReserveSave())
		}
		req.releaseSave = append(req.releaseSave, req.adapter.saves.Add(nil))
	}
	req.settle()
	reuse := req.reuse
	if req.prompts > 1 { // the time is one prompt's, and the counts are those of all
		reuse.Prefill = 0
	}
	if outcome.CachedTokens >= 0 {
		if all := min(req.reusedByList(), outcome.PromptTokens-req.listed); all > outcome.CachedTokens {
			reuse.Cached, outcome.CachedTokens = all, all
		}
		reuse.Restored = min(reuse.Restored, outcome.CachedTokens)
		if !req.adapter.timesPrefills {
			req.adapter.observePrefill(outcome.PromptTokens-outcome.CachedTokens, req.firstToken-reuse.Took)
		}
	}
	return reuse
}

// reusedByList is the plugin's count of cached tokens over a list of prompts, or 0. The caller holds mu.
func (req *request) reusedByList() int {
	switch {
	case req.listed < 2:
		return 0
	case req.prompts > req.listed: // each has several choices, and the later ones find in memory what the first has computed
		return req.reuse.Restored * req.listed / req.prompts
	}
	return req.reused
}
