package cache

import (
	"context"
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
	return s.budget.Pin(ctx, name, convert(chains, Chain.internal))
}

// Unpin lets a pin's KV be evicted again. An unknown name is refused.
func (s *Store) Unpin(ctx context.Context, name string) error { return s.budget.Unpin(ctx, name) }

// Pins returns the oldest first. It never waits for a commit.
func (s *Store) Pins() []Pin {
	return convert(s.budget.Pins(), func(p budget.PinStatus) Pin {
		return Pin{p.Name, p.Created, convert(p.Chains, func(c budget.PinnedChain) Chain {
			return Chain{Namespace(c.Namespace), c.BlockTokens, c.Tokens}
		})}
	})
}
