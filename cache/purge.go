package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/budget"
	"rekindle/cache/internal/origin"
	"rekindle/cache/internal/tier"
)

// minFingerprintPrefix is long enough that a mistyped name is not taken for one.
const minFingerprintPrefix = 6

// Removed is what the purge of a conversation took.
type Removed struct {
	// Blocks counts its blocks and snapshots, once each, on the disk or in the shared tier.
	Blocks int `json:"blocks"`
	// KeptTokens is how many of its leading tokens stay, because a pin or another conversation has them too.
	KeptTokens int `json:"kept_tokens"`
	// SameOpening counts the conversations that stay although they began with the same request.
	SameOpening int `json:"same_opening"`

	// Tenant and Responses name the conversation's replies that are kept outside the store.
	Tenant    string   `json:"-"`
	Responses []string `json:"-"`
}

// PurgeConversation removes what only one conversation uses, given the id of any of its requests: KV and prefix
// records, on the disk and in the shared tier. No byte of it stays in a free page. An unknown id is refused.
// After any other error the result still names the responses, and the purge can be repeated.
func (s *Store) PurgeConversation(ctx context.Context, requestID string) (Removed, error) {
	defer s.purging()()
	p := s.origins.BeginPurge(requestID)
	if p == nil {
		return Removed{}, budget.Refuse("the store knows no request %.80q, so nothing was removed. Give the X-Request-Id of a reply from this proxy. "+
			"One that was purged, that is long past or that was never stored is not known; --model and --tenant need no id", requestID)
	}
	removed := Removed{Tenant: p.Tenant()}
	bucket := s.tier.Survey(ctx, &removed.Tenant)
	defer bucket.Close()
	gone, payloads := map[uint64]bool{}, map[uint64]bool{}
	err := s.budget.PurgeTrees(ctx, func(stored map[uint64]blocks.Namespace, tree blocks.Walker) (roots []uint64, err error) {
		spaces := map[uint64]bool{}
		for key, ns := range stored {
			if p.Covers(ns) {
				spaces[key] = true
			}
		}
		for _, key := range p.Spaces() {
			spaces[key] = true
		}
		shared := bucket.NodesIn(spaces)
		disk := origin.Disk{Spaces: slices.Collect(maps.Keys(spaces)), Children: tree.Children}
		local, chosen, err := p.Choose(disk, shared, s.pinnedChains(p.Covers))
		if err != nil {
			return nil, err
		}
		maps.Copy(gone, chosen) // after a repair this runs again, and no longer finds what it has removed
		for _, n := range slices.Concat(local, shared) {
			if chosen[n.Key] && n.Kind != blocks.KindPath {
				payloads[n.Key] = true
			}
		}
		for _, n := range local {
			if !chosen[n.Parent] {
				roots = append(roots, n.Key)
			}
		}
		return roots, nil
	})
	removed.Blocks = len(payloads)
	removed.KeptTokens, removed.SameOpening, removed.Responses = p.Kept, p.Alike(), p.Responses()
	if err != nil {
		return removed, err
	}
	record := func(_ string, end uint64) bool { return p.HasRecord(end) }
	err = bucket.Remove(ctx, func(n *blocks.Node) bool { return gone[n.Key] }, record)
	if err == nil {
		p.Finish()
	}
	return removed, errors.Join(err, s.history.PurgeRecords(record))
}

func (s *Store) pinnedChains(in func(blocks.Namespace) bool) (chains []blocks.Chain) {
	for _, pin := range s.budget.Pins() {
		for _, c := range pin.Chains {
			if in(c.Namespace) {
				chains = append(chains, c.Chain)
			}
		}
	}
	return chains
}

// PurgeModel removes a model's KV, pins and prefix records, for all tenants, on the disk and in the shared tier.
// name is its label, a name that clients have used for it, or the start of a fingerprint. A label takes
// every fingerprint that has had it. A name that fits no model, or several, is refused. It returns the labels and fingerprints.
func (s *Store) PurgeModel(ctx context.Context, name string) (removed []string, err error) {
	defer s.purging()()
	// The store may have bytes of a model that it no longer lists: after eviction, an interrupted purge, or damage.
	// A purge of nothing erases the free pages, and repairs a file that has lost a namespace.
	if err := s.budget.PurgeNamespaces(ctx, func(blocks.Namespace) bool { return false }); err != nil {
		return removed, err
	}
	bucket := s.tier.Survey(ctx, nil)
	defer bucket.Close()
	spaces := bucket.Models()
	stored, err := s.blocks.Spaces()
	if err != nil {
		return removed, err
	}
	for _, c := range s.pinnedChains(func(blocks.Namespace) bool { return true }) {
		stored[c.Namespace.Root().Key] = c.Namespace
	}
	for key, ns := range stored {
		spaces[key] = tier.Model{Fingerprint: ns.Fingerprint, Label: ns.Label}
	}
	models, err := s.modelsNamed(name, slices.Collect(maps.Values(spaces)), "removed")
	if err != nil {
		if bucket.Err() != nil {
			err = fmt.Errorf("%w. The shared tier could not be searched: %w", err, bucket.Err())
		}
		return removed, err
	}
	fingerprints := collect(models, func(m tier.Model) string { return m.Fingerprint })
	goes := func(fingerprint string) bool { return slices.Contains(fingerprints, fingerprint) }
	record := func(fingerprint string, _ uint64) bool { return goes(fingerprint) }
	removed = describeModels(models)

	s.origins.PurgeModels(fingerprints)
	s.notePurgedModels(fingerprints)
	err = s.budget.PurgeNamespaces(ctx, func(ns blocks.Namespace) bool { return goes(ns.Fingerprint) })
	if err := errors.Join(err, s.history.PurgeRecords(record)); err != nil {
		return removed, err
	}
	return removed, bucket.Remove(ctx, func(n *blocks.Node) bool {
		m, known := spaces[n.Space]
		return known && goes(m.Fingerprint)
	}, record)
}

// modelsNamed tries the surest reading of the name first. A refusal says that nothing was "done".
func (s *Store) modelsNamed(name string, known []tier.Model, done string) ([]tier.Model, error) {
	called := s.origins.Called(name)
	for _, fits := range []func(tier.Model) bool{
		func(m tier.Model) bool { return m.Label == name },
		func(m tier.Model) bool { return slices.Contains(called, m.Fingerprint) },
		func(m tier.Model) bool { return path.Base(m.Label) == name },
		func(m tier.Model) bool {
			return len(name) >= minFingerprintPrefix && strings.HasPrefix(m.Fingerprint, strings.ToLower(name))
		},
	} {
		found := slices.DeleteFunc(slices.Clone(known), func(m tier.Model) bool { return name == "" || !fits(m) })
		if len(found) == 0 {
			continue
		}
		// One model may have had two labels, or have two fingerprints, but not differ in both.
		for _, m := range found {
			if m.Label != found[0].Label && m.Fingerprint != found[0].Fingerprint {
				return nil, budget.Refuse("%.200q names several models, so nothing was %s; give one of %s", name, done, strings.Join(describeModels(found), ", "))
			}
		}
		return found, nil
	}
	return nil, budget.Refuse("the store has no model %.200q, so nothing was %s; it has %s", name, done, cmp.Or(strings.Join(describeModels(known), ", "), "none"))
}

func describeModels(models []tier.Model) []string {
	names := collect(models, func(m tier.Model) string { return fmt.Sprintf("%q (%.12s)", m.Label, m.Fingerprint) })
	slices.Sort(names)
	return slices.Compact(names)
}
