package miss

import (
	"rekindle/cache"
	"rekindle/proxy/wire"
)

// overlap is how many of a prompt's leading tokens an earlier prompt had too.
type overlap struct {
	sure   int // by the engine's counts, or by the tokens themselves
	likely int // by the text's bytes, where those do not tell all
	slack  int // by which likely may be too high
	// rendered is how many more the text would have given, had the chat template printed it as before.
	rendered int
}

// beyond gives the overlap that can be relied on, and whether clearly more of it was computed than the rest of a block.
func (o overlap) beyond(cached int) (tokens int, lost bool) {
	if o.likely-cached >= o.slack || o.sure-cached >= blockTokens {
		return o.likely, true
	}
	return o.sure, false
}

// precedent is the earlier prompt with which a request shares its longest beginning.
type precedent struct {
	nearest *cache.PrefixRecord // nil if there is none
	earlier *outline            // of nearest; may be nil
	shared  int                 // prefix hashes
}

// overlapWith takes the best evidence there is: the tokens, then the engine's counts, then the bytes.
func (d *diagnosis) overlapWith(p precedent) overlap {
	if p.nearest == nil {
		return overlap{slack: blockTokens}
	}
	o := d.overlapOfText(p)
	if p.earlier == nil || d.otherModel(p.nearest) {
		return o
	}
	same, differ := d.now.trail.shared(p.earlier.trail)
	switch {
	case !differ:
		o.sure, o.likely = max(o.sure, same), max(o.likely, same)
	case o.sure == 0 || o.sure/tokenStep != same/tokenStep: // else the count is the more exact
		rendered := o.likely - same
		if rendered < o.slack+tokenStep {
			rendered = 0
		}
		o = overlap{sure: same, likely: same, slack: blockTokens, rendered: rendered}
	}
	return o
}

func (d *diagnosis) overlapOfText(p precedent) overlap {
	counted := func(tokens int) overlap { return overlap{sure: tokens, likely: tokens, slack: blockTokens} }
	earlierTokens := 0
	if p.earlier != nil {
		earlierTokens = int(p.earlier.tokens)
	}
	switch {
	case p.shared == len(p.nearest.Hashes) && earlierTokens > 0:
		return counted(min(earlierTokens, d.PromptTokens))
	case p.shared == len(d.Request.Hashes):
		return counted(d.PromptTokens)
	}
	bytes := d.sharedBytes(p.shared)
	tokens := d.tokensIn(bytes)
	// Bytes are a rough guide to tokens. The prompt that has fewer others is the better one to go by.
	if all := cache.PrefixBytes(p.nearest.Hashes); earlierTokens > 0 && all > 0 && all < cache.PrefixBytes(d.Request.Hashes) {
		tokens = min(earlierTokens*bytes/all, d.PromptTokens)
	}
	return overlap{likely: tokens, slack: max(blockTokens, tokens/2, tokens-bytes/sparsestBytes)}
}

// sharedBytes is how much of the text under the first prefix hashes comes first in the rendered prompt too.
func (d *diagnosis) sharedBytes(hashes int) int {
	bytes, tools := cache.PrefixBytes(d.Request.Hashes[:hashes]), 0
	for i, p := range d.now.parts {
		if p.role == wire.ToolsRole {
			tools += p.bytes
			continue
		}
		// Many templates print the tools after the system prompt, so they are shared only if it is.
		if p.role == wire.SystemRole && bytes < d.Request.Parts[i].End.Bytes {
			return max(0, bytes-tools)
		}
		break
	}
	return bytes
}

// sharedHash is that of the longest beginning that an earlier prompt had, or the zero one.
func (d *diagnosis) sharedHash() cache.PrefixHash {
	if d.shared == 0 {
		return cache.PrefixHash{}
	}
	return d.Request.Hashes[d.shared-1]
}

func (d *diagnosis) tokensIn(bytes int) int {
	return d.PromptTokens * bytes / max(cache.PrefixBytes(d.Request.Hashes), 1)
}

func (d *diagnosis) otherModel(then *cache.PrefixRecord) bool {
	was, is := then.Fingerprint, d.Record.Fingerprint
	return was != is && was != "" && is != "" && (d.Storage.Fits == nil || !d.Storage.Fits(was, is))
}

func otherRun(then, now *cache.PrefixRecord) bool {
	return then.Run != now.Run && then.Run != "" && now.Run != ""
}
