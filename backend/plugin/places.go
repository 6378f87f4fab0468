package plugin

import (
	"cmp"
	"sync"

	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

// place is snapshots.Place on the wire.
type place struct {
	At      int  `json:"at"`
	Lasting bool `json:"lasting,omitempty"`
}

// places tells a plugin where to take snapshots while it computes the chain, which is a whole prompt.
func (c *session) places(req *request, chain cache.Chain, call message) (places []place) {
	if req == nil || req.ticket.NoStore {
		return nil
	}
	c.server.mu.Lock()
	req.reuse.Snapshots = true
	c.server.mu.Unlock()
	align := func(at int) int {
		if call.Aligned {
			return at - at%chain.BlockTokens
		}
		return at
	}
	seen := c.server.sizes.of(chain)
	wanted := snapshots.Places(snapshots.Prompt{
		Tokens: len(chain.Tokens), Resumed: call.Have, SystemEnd: align(call.SystemEnd),
		LastMessageEnd: align(call.LastMessageEnd), Fork: align(max(c.fork(req, chain, call), call.Fork)), Opening: req.opening,
		StateBytes: cmp.Or(call.StateBytes, seen.state), TokenBytes: cmp.Or(call.TokenBytes, seen.token),
	})
	if req.recomputes != nil {
		wanted = req.recomputes.places
	}
	for _, p := range wanted {
		at, last := align(p.At), len(places)-1
		if last >= 0 && places[last].At == at {
			places[last].Lasting = places[last].Lasting || p.Lasting
		} else if at > call.Have {
			places = append(places, place{at, p.Lasting})
		}
	}
	return places
}

// fork is how much of the chain an earlier prompt shared.
func (c *session) fork(req *request, chain cache.Chain, call message) int {
	if !call.Blocks { // a model without rows leaves no chain in the store to compare with
		return c.server.repeats.seenTwice(chain)
	}
	return max(req.adapter.findRows(chain).Tokens-call.Lookahead, 0)
}

// modelSize is the bytes of one snapshot, and of one token's rows.
type modelSize struct{ state, token int64 }

// modelSizes learns each fingerprint's sizes from its saves, for the plugins that do not state them.
type modelSizes struct {
	mu      sync.Mutex
	largest map[string]modelSize // a window's snapshot grows until the window is full, and a last block may be short
}

func (m *modelSizes) note(chain cache.Chain, saved modelSize) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.largest == nil {
		m.largest = map[string]modelSize{}
	}
	known := m.largest[chain.Namespace.Fingerprint]
	m.largest[chain.Namespace.Fingerprint] = modelSize{max(known.state, saved.state), max(known.token, saved.token)}
}

func (m *modelSizes) of(chain cache.Chain) modelSize {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.largest[chain.Namespace.Fingerprint]
}
