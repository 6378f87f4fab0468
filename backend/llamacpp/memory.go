package llamacpp

import (
	"slices"

	"rekindle/cache"
)

// llama-server lists neither what its slots hold nor what it has moved from them to its
// RAM cache. This file mirrors both, and its rules for them, to tell what the engine would
// reuse by itself. Where in doubt it hopes for more: the request then fares as on the bare engine.

// holding is a prompt in the engine's memory.
type holding struct {
	scope      scope
	cuts       []cache.PrefixHash
	tokens     []int32
	bytes      int64
	restored   bool // from the store, and not yet used
	shortReply bool // most of it is known to be its prompt
	// replaces is the reply in whose place this was computed ahead. Only the next turn shows which of the two it begins with.
	replaces *holding

	// Of a model with state.
	checkpoints []int
	shortest    int  // the shortest prefix that the live state can be cut back to
	adopted     bool // it was in the engine before rekindle, so where it was last loaded is not known
	selfServing bool // the engine's own checkpoints are all that its next turn needs
}

// usable is how many of req's tokens a holding spares the engine.
func (r *run) usable(h *holding, req *request) int {
	if h == nil || h.scope != req.scope {
		return 0
	}
	shared := req.whole(cache.SharedTokens(h.tokens, req.tokens))
	if !r.stateful() {
		return shared
	}
	shared = min(shared, req.resumable())
	if shared >= h.shortest {
		return shared
	}
	return h.checkpointBy(shared)
}

// checkpointBy is the last checkpoint within the first n tokens, or 0.
func (h *holding) checkpointBy(n int) (last int) {
	for _, at := range h.checkpoints {
		if at <= n {
			last = max(last, at)
		}
	}
	return last
}

// misleads reports whether the engine would take h's window for whole though rows of it are missing. With
// --swa-full it keeps no checkpoints and cuts any slot back, also one that came from a file with the last window alone.
func (r *run) misleads(h *holding, req *request) bool {
	switch {
	case r.profile.Window == 0 || r.profile.Checkpoints:
		return false
	case h == nil || len(h.tokens) == 0:
		return true // it may have what the mirror does not know of
	}
	shared := min(cache.SharedTokens(h.tokens, req.tokens), req.resumable())
	return shared < h.shortest && h.shortest > r.profile.Window && (h.adopted || shared > h.shortest-r.profile.Window)
}

// expectedHolding is what req leaves in its slot, until a copy tells better.
func (r *run) expectedHolding(req *request) *holding {
	h := &holding{scope: req.scope, cuts: req.cuts, tokens: req.tokens, selfServing: req.selfServing, replaces: req.replaces, shortReply: req.hasShortReply()}
	h.bytes = int64(len(req.tokens)) * r.profile.Rows.tokenBytes()
	if req.from != nil {
		shared := cache.SharedTokens(req.from.tokens, req.tokens)
		h.checkpoints = slices.DeleteFunc(slices.Clone(req.from.checkpoints), func(at int) bool { return at > shared })
		h.bytes = max(h.bytes, req.from.bytes)
	}
	resumed := r.usable(req.from, req)
	h.adopted = resumed > 0 && req.from.adopted
	for _, at := range r.enginesPlaces(len(req.tokens)) {
		if at >= resumed {
			h.checkpoints = append(h.checkpoints, at)
		}
	}
	h.shortest = r.shortestPrefix(req, len(req.tokens), 0)
	return h
}

// enginesPlaces is where the engine takes checkpoints near the end of a prompt.
func (r *run) enginesPlaces(tokens int) []int {
	const margin = 4
	if r.profile.Window > 0 && !r.profile.Checkpoints {
		return nil
	}
	return []int{tokens - min(r.settings.Batch, r.settings.MicroBatch+margin), tokens - margin}
}

// copiedHolding is what a copy of req's slot shows.
func (r *run) copiedHolding(req *request, f *slotFile) *holding {
	h := r.expectedHolding(req)
	h.tokens, h.bytes = f.tokens, f.size
	var last state
	if r.profile.Checkpoints {
		h.checkpoints = nil
		for _, last = range f.checkpoints {
			h.checkpoints = append(h.checkpoints, last.tokens)
		}
	}
	h.shortest = r.shortestPrefix(req, len(f.tokens), last.next-last.oldest)
	if window := r.profile.Window; window > 0 {
		h.shortest = max(h.shortest, last.oldest+window)
	}
	return h
}

// shortestPrefix says how far back the live state of req's slot goes. Recurrent state does not go back at
// all. A window's cache has room for a batch more than the window, or was last seen to hold kept rows.
func (r *run) shortestPrefix(req *request, tokens, kept int) int {
	switch p := r.profile; {
	case !p.Sliding:
		return tokens
	case p.Window > 0 && !p.Checkpoints: // it keeps every row, from where it was loaded on
		if req.from == nil || r.usable(req.from, req) == 0 {
			return 0
		}
		return req.from.shortest
	}
	return tokens - max(kept-r.profile.Window, r.settings.MicroBatch)
}

// enginesSlot is the one that the engine would give req.
func (r *run) enginesSlot(req *request) int {
	best, most := r.spareSlot(), 0
	for _, i := range r.idleSlots() {
		if h := r.slots[i].held; similar(h, req.tokens) && cache.SharedTokens(h.tokens, req.tokens) > most {
			best, most = i, cache.SharedTokens(h.tokens, req.tokens)
		}
	}
	return best
}

// turnsToRAM reports whether the engine would move a slot's content to its RAM cache for req, and look there for better.
func (r *run) turnsToRAM(at int, req *request, pinned bool) bool {
	h := r.slots[at].held
	if pinned && (h == nil || r.profile.Packed == 0) { // older builds take a chosen slot as it is
		return false
	}
	return !similar(h, req.tokens) || !mostlyKept(h, req.tokens)
}

// startsFrom is what the engine would have in a slot when it begins on req there.
func (r *run) startsFrom(at int, req *request, pinned bool) *holding {
	if r.turnsToRAM(at, req, pinned) && !r.ramMisled.Load() {
		return r.ram.best(r.slots[at].held, req.tokens)
	}
	return r.slots[at].held
}

// similar is the engine's test for preferring a slot to an empty one.
func similar(h *holding, tokens []int32) bool {
	return h != nil && 10*cache.SharedTokens(h.tokens, tokens) > len(tokens)
}

// mostlyKept is the engine's test for using a slot as it is, without turning to its RAM cache.
func mostlyKept(h *holding, tokens []int32) bool {
	return h != nil && len(h.tokens) > 0 && 2*cache.SharedTokens(h.tokens, tokens) >= len(h.tokens)
}

// ramCache is the mirror of the RAM cache. Believing in an entry that has gone costs a whole
// prefill, so it holds half of what the engine does, and is not used again once it has been wrong.
type ramCache struct {
	off     bool       // known to be
	limit   int64      // the engine's, in bytes
	entries []*holding // oldest first
}

func newRAMCache(r *run) ramCache {
	if !r.settings.Known || !r.props.marked {
		return ramCache{}
	}
	return ramCache{off: r.settings.CacheRAM == 0, limit: max(r.settings.CacheRAM, 0)}
}

// stash notes that the engine has put h in its RAM cache, which keeps no prompt that another begins with.
func (r *run) stash(h *holding) {
	c := &r.ram
	if h == nil || len(h.tokens) == 0 || slices.ContainsFunc(c.entries, func(e *holding) bool { return begins(e, h) }) {
		return
	}
	if r.profile.Window > 0 {
		h.shortest = max(h.shortest, len(h.tokens)) // only the window's own rows go along
	}
	c.entries = append(slices.DeleteFunc(c.entries, func(e *holding) bool { return begins(h, e) }), h)
	c.entries = slices.Delete(c.entries, 0, c.overflow(c.limit/2))
}

// overflow is how many of the oldest entries must go for the rest to fit in so many bytes.
func (c *ramCache) overflow(room int64) int {
	for i, entry := range slices.Backward(c.entries) {
		room -= max(entry.bytes, 1<<20)
		if room < 0 {
			return i + 1
		}
	}
	return 0
}

func begins(h, with *holding) bool {
	return cache.SharedTokens(h.tokens, with.tokens) == len(with.tokens)
}

// best returns the entry that the engine would load in place of held, or else held.
// It takes one that shares more with the prompt and also loses less of itself.
func (c *ramCache) best(held *holding, tokens []int32) *holding {
	best, most, kept, entries := held, 0, -1.0, c.entries
	if held != nil && len(held.tokens) > 0 {
		most = cache.SharedTokens(held.tokens, tokens)
		kept = float64(most) / float64(len(held.tokens))
		entries = entries[c.overflow(c.limit-held.bytes):] // it makes room for held before it looks
	}
	for _, e := range entries {
		shared := cache.SharedTokens(e.tokens, tokens)
		if keeps := float64(shared) / float64(len(e.tokens)); keeps >= 0.25 && keeps > kept && shared > most && (held == nil || !begins(held, e)) {
			best, most, kept = e, shared, keeps
		}
	}
	return best
}

func (c *ramCache) remove(h *holding) {
	c.entries = slices.DeleteFunc(c.entries, func(entry *holding) bool { return entry == h })
}
