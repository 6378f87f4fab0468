package tier

import (
	"reflect"
	"slices"
	"sync"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/identity"
)

// Stores that have never met give one model one fingerprint. So each pack carries the probes of its
// models, and serves only a store whose engines compute the same within rounding.

// probes are by fingerprint.
type probes map[string]identity.Probe

// probeSets keeps one copy of each set, since a store sends the same with pack after pack.
type probeSets struct {
	mu     sync.Mutex
	latest []probes
}

func (s *probeSets) shared(p probes) probes {
	const remembered = 256
	s.mu.Lock()
	defer s.mu.Unlock()
	if at := slices.IndexFunc(s.latest, func(other probes) bool { return reflect.DeepEqual(other, p) }); at >= 0 {
		return s.latest[at]
	}
	s.latest = append(s.latest[max(len(s.latest)-remembered+1, 0):], p)
	return p
}

// fitting cuts a match off before the first block from a pack whose engine computed other values than this store's.
func (t *Tier) fitting(fingerprint string, m blocks.Match) blocks.Match {
	own := t.probeOf(fingerprint)
	if len(own) == 0 {
		return m
	}
	t.catalog.mu.RLock()
	defer t.catalog.mu.RUnlock()
	var checked packID
	for i := len(m.Local()); i < len(m); i++ {
		if pack := t.catalog.nodes[m[i].Node().Key].pack; pack != checked || pack == "" {
			if checked = pack; !own.Near(t.catalog.probes[pack][fingerprint]) {
				return m[:i]
			}
		}
	}
	return m
}
