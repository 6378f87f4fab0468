package cache

import (
	"slices"
	"time"

	"rekindle/cache/internal/blocks"
)

// unmatchedAfter is how long no engine must have had a model before its KV is evicted ahead of all other. It spans a weekend.
const unmatchedAfter = 3 * 24 * time.Hour

// Fits reports whether the KV under one fingerprint serves the model that has the other now.
func (s *Store) Fits(then, now string) bool {
	m, _ := s.Model(now)
	return then == now || slices.Contains(m.StoredUnder(), then)
}

// Changes says in words how the model with one fingerprint differs from that with another. It is empty if either is not known.
func (s *Store) Changes(then, now string) string {
	before, found := s.Model(then)
	if after, foundAfter := s.Model(now); found && foundAfter {
		return before.Changes(after)
	}
	return ""
}

// WhyUnused says what keeps the backends from using the KV under a fingerprint, if one of them has that model or its successor.
func (s *Store) WhyUnused(fingerprint string) string {
	if before, found := s.Model(fingerprint); found && s.origins.Stale(fingerprint) {
		for _, now := range s.ModelsOf("") {
			if succeeds(now, before) {
				return before.Changes(now)
			}
		}
	}
	return ""
}

// LastChange says why now cannot use the latest KV that was stored for it as it was, or is empty if there is none such.
func (s *Store) LastChange(now Model) string {
	for _, before := range s.Models() {
		if s.lost(before, now) {
			return before.Changes(now)
		}
	}
	return ""
}

// succeeds reports whether a user would take now for before, changed.
func succeeds(now, before Model) bool {
	return before.SameModel(now) || before.Engine == now.Engine && before.Label == now.Label
}

func (s *Store) lost(before, now Model) bool {
	return succeeds(now, before) && s.origins.Stale(before.Fingerprint()) && slices.ContainsFunc(before.StoredUnder(), s.holds)
}

// logChange tells of a model that has come back otherwise than it was last seen. known is the table as it was before.
func (s *Store) logChange(backend string, known []Model, now Model) {
	// A model that has stored nothing does not hide the one before it.
	at := slices.IndexFunc(known, func(m Model) bool {
		return succeeds(now, m) && (m.Fits(now) || slices.ContainsFunc(m.StoredUnder(), s.holds))
	})
	if at < 0 || !s.lost(known[at], now) {
		return
	}
	// An engine may go back and forth between two, as when requests name its adapters.
	if _, told := s.changesTold.LoadOrStore([2]string{known[at].Fingerprint(), now.Fingerprint()}, true); !told {
		s.opts.Log.Warn("the model has changed, so its stored KV no longer fits", "backend", backend, "model", now.Label, "change", known[at].Changes(now))
	}
}

// unmatched lists the roots of the namespaces that no engine has used, or could have, for long.
func (s *Store) unmatched() []uint64 {
	lastSeen := s.models.LastSeen()
	return s.blocks.SpacesWhere(func(ns blocks.Namespace, used time.Time) bool {
		return min(time.Since(used), time.Since(lastSeen[ns.Fingerprint])) > s.unmatchedAfter
	})
}
