package plugin

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"time"

	"rekindle/backend"
	"rekindle/cache"
)

// silenceLimit is how long a finished request's save may wait in a plugin's queue.
const silenceLimit = 2 * time.Minute

// Errands are the proxy's own requests of a plugin.
const (
	errandProbe    = "probe"
	errandForget   = "forget"
	errandPrewarm  = "prewarm"
	errandRehearse = "rehearse"
)

// Ticket travels with a request to the plugin.
type Ticket struct {
	ID string `json:"id"`
	// Salt keeps tenants and their salts apart in the engine's memory. It is empty if the request has neither.
	Salt    string `json:"salt,omitempty"`
	NoStore bool   `json:"no_store,omitempty"`
	Errand  string `json:"errand,omitempty"`
}

func newTicket(space cache.Namespace) Ticket {
	ticket := Ticket{ID: rand.Text()}
	if space.Tenant != "" || space.Salt != "" {
		sum := sha256.Sum256(fmt.Appendf(nil, "%d:%s%s", len(space.Tenant), space.Tenant, space.Salt))
		ticket.Salt = hex.EncodeToString(sum[:])
	}
	return ticket
}

// turn is the record of one ticket, from its request's start until its save is settled.
type turn struct {
	adapter *adapter
	ticket  Ticket
	space   cache.Namespace
	began   time.Time
	forced  bool          // load whatever the rates say
	settled chan struct{} // closed when the record ends

	// Guarded by the server's mu.
	identity    backend.Identity
	boot        string // of the plugin that took it up
	fingerprint string // that it was served with
	heard       time.Time
	open        int // the engine's requests that may still save; a batch of prompts makes several
	saving      int
	finished    bool
	firstToken  time.Duration // since it began; 0 until it comes
	reuse       backend.Reuse
	unpend      func()
}

// record applies a plugin's call. The caller holds mu.
func (t *turn) record(call message) {
	store := t.adapter.server.store
	if call.Failed != "" {
		store.Failed("the engine's plugin", errors.New(call.Failed))
	}
	switch {
	case call.Op == "match" && call.Begin:
		t.open++
		t.fingerprint = call.Fingerprint
	case call.Op == "report":
		t.reuse.Restored += call.Tokens
		t.reuse.Took += time.Duration(call.Seconds * float64(time.Second))
	case call.Op == "done":
		if call.Seconds > 0 {
			t.adapter.timesPrefills = true
			t.adapter.observePrefill(call.Tokens, time.Duration(call.Seconds*float64(time.Second)))
		}
		if call.Dropped {
			store.Dropped()
		}
		t.open = max(t.open-1, 0)
		t.settle()
	}
}

// holdForSave keeps the turn pending until release, even if the plugin's done overtakes the commit.
func (t *turn) holdForSave() (release func()) {
	s := t.adapter.server
	s.mu.Lock()
	defer s.mu.Unlock()
	t.saving++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		t.saving--
		t.heard = time.Now()
		t.settle()
	}
}

// settle ends the record if nothing more can happen. The caller holds mu.
func (t *turn) settle() {
	turns := t.adapter.server.turns
	if !t.finished || t.open > 0 || t.saving > 0 || turns[t.ticket.ID] != t {
		return
	}
	delete(turns, t.ticket.ID)
	close(t.settled)
	if t.unpend != nil {
		t.unpend()
	}
}

func (t *turn) Identity() backend.Identity {
	s := t.adapter.server
	s.mu.Lock()
	defer s.mu.Unlock()
	identity := t.identity
	if t.boot != "" {
		identity.Run = t.boot
	}
	// The request may have made the engine load another model.
	if p := s.newest(func(p *announcement) bool { return p.Boot == t.boot }); p != nil && slices.Contains(p.Fingerprints, t.fingerprint) {
		identity.Fingerprint = p.Fingerprints[0]
	} else if t.fingerprint != "" {
		identity.Fingerprint = t.fingerprint
	}
	return identity
}

func (t *turn) Responding() {
	s := t.adapter.server
	s.mu.Lock()
	defer s.mu.Unlock()
	t.firstToken = time.Since(t.began)
}

// observePrefill counts for every rank. The caller holds mu.
func (a *adapter) observePrefill(tokens int, took time.Duration) {
	if p := a.plugin(); p != nil {
		a.rates.ObservePrefill(a.env.Store, p.Fingerprints, tokens, took)
	}
}

func (t *turn) Finish(outcome backend.Outcome) backend.Reuse {
	s := t.adapter.server
	s.mu.Lock()
	defer s.mu.Unlock()
	t.finished, t.heard = true, time.Now()
	t.adapter.active--
	if (t.open > 0 || t.saving > 0) && !t.ticket.NoStore {
		t.unpend = s.store.Pend()
	}
	t.settle()
	reuse := t.reuse
	if outcome.CachedTokens >= 0 {
		reuse.Restored = min(reuse.Restored, outcome.CachedTokens)
		if !t.adapter.timesPrefills {
			t.adapter.observePrefill(outcome.PromptTokens-outcome.CachedTokens, t.firstToken-reuse.Took)
		}
	}
	return reuse
}
