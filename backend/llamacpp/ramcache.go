package llamacpp

import (
	"slices"
	"strconv"

	"rekindle/cache"
)

// ramCache mirrors the prompts that llama-server has moved from slots to its
// own RAM cache, which it does not list. Believing in an entry that has gone
// costs a whole prefill, so the mirror holds half of what the engine does, and
// is not used again once it has been wrong.
type ramCache struct {
	off       bool // known to be
	maxTokens int64
	entries   []*holding // oldest first
}

func newRAMCache(r *run) ramCache {
	const defaultMiB = 8192
	if !r.local || !r.props.marked || r.server.model != "" {
		return ramCache{}
	}
	mib := int64(defaultMiB)
	if flag, given := r.process.Option("LLAMA_ARG_CACHE_RAM", "--cache-ram", "-cram"); given {
		if mib, _ = strconv.ParseInt(flag, 10, 32); mib < 0 { // what cannot be read counts as 0
			mib = defaultMiB
		}
	}
	if mib == 0 || r.profile.Layout == nil {
		return ramCache{off: mib == 0}
	}
	return ramCache{maxTokens: mib << 20 / 2 / r.profile.Layout.tokenBytes()}
}

func (c *ramCache) stash(h *holding) {
	c.entries = append(c.entries, h)
	var total int64
	for i, entry := range slices.Backward(c.entries) {
		if total += int64(max(len(entry.tokens), 1)); total > c.maxTokens {
			c.entries = slices.Delete(c.entries, 0, i+1)
			return
		}
	}
}

// best returns the entry that the engine would bring back for a prompt, and how much of it fits.
func (c *ramCache) best(tokens []int32) (best *holding, most int) {
	for _, entry := range c.entries {
		if shared := cache.SharedTokens(entry.tokens, tokens); shared > most && mostlyKept(entry, tokens) {
			best, most = entry, shared
		}
	}
	return best, most
}

func (c *ramCache) remove(h *holding) {
	c.entries = slices.DeleteFunc(c.entries, func(entry *holding) bool { return entry == h })
}

// mostlyKept is the engine's test for using a slot as it is, without turning to its RAM cache.
func mostlyKept(h *holding, tokens []int32) bool {
	return h != nil && len(h.tokens) > 0 && 2*cache.SharedTokens(h.tokens, tokens) >= len(h.tokens)
}
