package cache

import (
	"context"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"rekindle/cache/internal/budget"
)

const maxPinName = 200

// ErrRefused is in the error of a pin or a purge that was not carried out because of what was asked. Nothing has changed then.
var ErrRefused = budget.ErrRefused

// Pin is a prompt that is kept through eviction, expiry and restarts.
type Pin struct {
	Name    string
	Created time.Time
	Chains  []Chain // as far as they were stored; the caller must not change their tokens
}

// CheckPinName returns the error that Store.Pin would give for the name.
func CheckPinName(name string) error {
	if name == "" || name != strings.TrimSpace(name) || utf8.RuneCountInString(name) > maxPinName ||
		!utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return budget.Refuse("%.40q cannot name a pin; use 1 to %d printable characters, with no space at either end", name, maxPinName)
	}
	return nil
}

// Pin keeps the blocks and snapshots that the disk has along the chains, in place of any pin of that
// name. Their saves must have ended. A pin that does not fit the store or its tenant's quota beside
// the other pins is refused, and so is one of which a part is not stored.
func (s *Store) Pin(ctx context.Context, name string, chains ...Chain) error {
	if err := CheckPinName(name); err != nil {
		return err
	}
	if len(chains) == 0 {
		return budget.Refuse("the engine gave the store no KV of this prompt, so there is nothing to pin; it may be too short, or see `rekindle doctor`")
	}
	return s.budget.Pin(ctx, name, collect(chains, Chain.Sized))
}

// CheckStored is refused unless the disk has all that is needed to resume at the end of each chain.
func (s *Store) CheckStored(ctx context.Context, chains ...Chain) error {
	return s.budget.CheckStored(ctx, collect(chains, Chain.Sized))
}

// Unpin lets a pin's KV be evicted again. An unknown name is refused.
func (s *Store) Unpin(ctx context.Context, name string) error { return s.budget.Unpin(ctx, name) }

// Pins returns the oldest first. It never waits for a commit.
func (s *Store) Pins() []Pin {
	return collect(s.budget.Pins(), func(p budget.PinStatus) Pin {
		return Pin{p.Name, p.Created, collect(p.Chains, func(c budget.PinnedChain) Chain { return c.Chain })}
	})
}

// PinState says whether a pin does its work.
type PinState string

// The states, of which a pin has the first that applies.
const (
	PinStale     PinState = "stale"      // no backend has its model any more, or not as it was
	PinOverLimit PinState = "over_limit" // it does not fit a lowered size or quota, and may be evicted
	PinPartial   PinState = "partial"    // a part has been lost, and is kept again once a request has saved it
	PinReady     PinState = "ready"
)

// PinHolding is what the store has of one pin.
type PinHolding struct {
	Name        string    `json:"name"`
	State       PinState  `json:"state"`
	Stale       bool      `json:"stale"` // State is PinStale
	Model       string    `json:"model"`
	Fingerprint string    `json:"fingerprint"`
	Tenant      string    `json:"tenant"`
	Salted      bool      `json:"salted"`
	Tokens      int       `json:"tokens"`
	Bytes       int64     `json:"bytes"`
	Created     time.Time `json:"created"`
}

// ListPins describes each pin, the oldest first. One with several chains is
// stale if any of them is, and is listed under that one's model, or else the first's.
func (s *Store) ListPins(ctx context.Context) ([]PinHolding, error) {
	err := s.budget.Upkeep(ctx) // which applies new limits
	return collect(s.budget.Pins(), func(p budget.PinStatus) PinHolding {
		stale := slices.IndexFunc(p.Chains, func(c budget.PinnedChain) bool { return s.origins.Stale(c.Namespace.Fingerprint) })
		c := p.Chains[max(stale, 0)]
		ns, _ := c.Namespace.SplitVariant()
		h := PinHolding{p.Name, PinReady, stale >= 0, ns.Label, ns.Fingerprint, ns.Tenant, ns.Salt != "", len(c.Tokens), p.Bytes, p.Created}
		switch {
		case h.Stale:
			h.State = PinStale
		case !p.Held:
			h.State = PinOverLimit
		case !p.Whole:
			h.State = PinPartial
		}
		return h
	}), err
}
