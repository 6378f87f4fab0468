// Package miss says why a prompt, or a part of it, had to be computed.
//
// Invariants:
//
//   - It keeps hashes and counts, never text.
//   - A prompt is compared only with those of the same tenant and cache_salt.
//   - Whether tokens were reused is the engine's word. The hashes only explain it.
package miss

import (
	"slices"
	"time"

	"rekindle/cache"
	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

const (
	// searched is how many of the latest prompts may be found without a shared beginning.
	searched = 256
	// fewTokens are not worth a reason.
	fewTokens = 64
	// blockTokens may be lost to an engine that reuses whole blocks only.
	blockTokens = 128
	// sparsestBytes a token are more than any ordinary text has.
	sparsestBytes = 8
)

// Served is a request that an engine has been through.
type Served struct {
	Request *wire.Request
	Arrived time.Time
	// Before is History.Last of the request's cuts, when it arrived.
	Before []*cache.PrefixRecord
	// Outline is NewOutline of those two. If it is nil, the request must not have been released.
	Outline *Outline
	// Serving is its record, not yet in the history.
	Serving *cache.PrefixRecord
	// The engine's counts; -1 if it gave none.
	PromptTokens, CachedTokens int
}

// Outline is all that Explain needs of a prompt's text.
type Outline struct{ now, earlier *outline }

// NewOutline reads a request, given History.Last of its cuts.
func NewOutline(r *wire.Request, before []*cache.PrefixRecord) *Outline {
	var earlier *outline
	var known []part
	if n := len(before); n > 0 {
		earlier = decode(before[n-1].Note)
		if earlier != nil {
			known = earlier.parts[:min(wholeParts(r, r.Cuts[n-1]), len(earlier.parts))]
		}
	}
	return &Outline{newOutline(r, known), earlier}
}

// Explain returns the note to keep with the request's record, and its miss. There
// is none if the engine gave no counts, or reused all that could be expected.
func Explain(history *cache.History, s Served) (note []byte, miss *stats.Miss) {
	d := diagnosis{Served: s, history: history}
	if s.Outline == nil {
		s.Outline = NewOutline(s.Request, s.Before)
	}
	if n := len(s.Before); n > 0 {
		d.nearest = s.Before[n-1]
	}
	d.now, d.earlier = s.Outline.now, s.Outline.earlier
	d.now.tokens = uint32(max(s.PromptTokens, 0))
	if s.PromptTokens > 0 && s.CachedTokens >= 0 {
		miss = d.explain()
	}
	return d.now.encode(), miss
}

// wholeParts counts the parts that are certainly the same in a prompt that shares a cut.
func wholeParts(r *wire.Request, shared cache.PrefixHash) (n int) {
	for i, p := range r.Parts {
		// A part that ends on a whole KiB may go on in the other prompt.
		if p.End.Bytes > shared.Bytes || p.End.Bytes == shared.Bytes && (p.End != shared || (p.End.Bytes-bytesBefore(r, i))%1024 == 0) {
			break
		}
		n++
	}
	return n
}

type diagnosis struct {
	Served
	history *cache.History
	now     *outline
	nearest *cache.PrefixRecord // shares the longest beginning; may be nil
	earlier *outline            // of nearest; may be nil
}

func (d *diagnosis) explain() *stats.Miss {
	computed := d.PromptTokens - d.CachedTokens
	if computed < fewTokens && computed <= d.CachedTokens {
		return nil
	}
	served, slack := d.servedBefore()
	var lost *stats.Miss
	if served-d.CachedTokens >= slack {
		lost = &stats.Miss{Reason: stats.Reason{Cause: d.whyLost()}, Tokens: served - d.CachedTokens}
	}
	if d.continues() {
		if at, ok := d.templateDroppedReasoning(); ok && lost != nil && lost.Cause != stats.ModelChanged {
			lost.Reason = stats.Reason{Cause: stats.Diverged, At: stats.InMessage, Pattern: stats.ReasoningStripped}
			lost.Message = new(d.Request.Parts[at].Index)
		}
		return lost
	}

	kin, reusable := d.closestKin()
	tokens := reusable - d.CachedTokens
	if lost != nil {
		tokens = reusable - served
	}
	switch {
	case kin != nil && tokens >= fewTokens && (lost == nil || tokens >= lost.Tokens):
		miss := &stats.Miss{Reason: kin.Reason, Tokens: tokens}
		if (kin.At == stats.InMessage || kin.At == stats.InSystem) && d.Request.Parts[kin.first].Kind == wire.Message {
			miss.Message = new(d.Request.Parts[kin.first].Index)
		}
		return miss
	case lost != nil:
		return lost
	case kin != nil && kin.whole && d.CachedTokens >= fewTokens: // the engine overlooked the difference
		return nil
	}
	return &stats.Miss{Reason: stats.Reason{Cause: stats.NewPrompt}, Tokens: computed}
}

// continues reports whether the prompt is an earlier one again, or the start of one, or its next turn.
func (d *diagnosis) continues() bool {
	shared := len(d.Before)
	if shared == 0 {
		return false
	}
	// A text completion grows within its one part, whose last cut is therefore never shared.
	return shared == len(d.Request.Cuts) || shared == len(d.nearest.Cuts) ||
		d.Request.Format == wire.Completions && shared == len(d.nearest.Cuts)-1
}

// servedBefore is how many of the prompt's leading tokens an engine has computed
// before, and by how many the cached count may fall short of that with nothing lost.
func (d *diagnosis) servedBefore() (tokens, slack int) {
	shared := len(d.Before)
	if shared > 0 && shared == len(d.nearest.Cuts) && d.earlier != nil && d.earlier.tokens > 0 {
		return min(int(d.earlier.tokens), d.PromptTokens), blockTokens
	}
	bytes, tools := cache.PrefixBytes(d.Request.Cuts[:shared]), 0
	for i, p := range d.now.parts {
		if p.role == wire.ToolsRole {
			tools += p.bytes
			continue
		}
		// Many templates print the tools after the system prompt, so they are shared only if it is.
		if p.role == wire.SystemRole && bytes < d.Request.Parts[i].End.Bytes {
			bytes = max(0, bytes-tools)
		}
		break
	}
	// Bytes are a rough guide to tokens: the new part may be far denser than the shared one.
	tokens = d.tokensIn(bytes)
	return tokens, max(blockTokens, tokens/2, tokens-bytes/sparsestBytes)
}

func (d *diagnosis) tokensIn(bytes int) int {
	return d.PromptTokens * bytes / max(cache.PrefixBytes(d.Request.Cuts), 1)
}

func (d *diagnosis) whyLost() stats.Cause {
	switch then, now := d.nearest, d.Serving; {
	case then.Fingerprint != now.Fingerprint && then.Fingerprint != "" && now.Fingerprint != "":
		return stats.ModelChanged
	case then.Backend != now.Backend:
		return stats.OtherBackend
	case then.Run != now.Run && then.Run != "" && now.Run != "":
		return stats.Restarted
	}
	return stats.Evicted
}

// templateDroppedReasoning finds where a next turn stops matching although the
// client changed nothing: many templates print only the reasoning that follows
// the user's last message. The engine's count must bear that out.
func (d *diagnosis) templateDroppedReasoning() (at int, ok bool) {
	isUser := func(p part) bool { return p.role == wire.UserRole }
	if d.earlier == nil || len(d.earlier.parts) >= len(d.now.parts) || !slices.ContainsFunc(d.now.parts[len(d.earlier.parts):], isUser) {
		return 0, false
	}
	for i := len(d.earlier.parts) - 1; i >= 0 && !isUser(d.now.parts[i]); i-- {
		if d.now.parts[i].reasoning {
			at, ok = i, true
		}
	}
	return at, ok && d.CachedTokens >= max(fewTokens, d.tokensIn(bytesBefore(d.Request, at))*3/4)
}

// closestKin finds the earlier prompt that would have spared the most tokens, had this one not differed from it.
func (d *diagnosis) closestKin() (closest *kinship, reusable int) {
	for _, earlier := range d.candidates() {
		k := compare(d.now, earlier)
		if k == nil {
			continue
		}
		tokens := d.tokensIn(bytesBefore(d.Request, k.reach))
		if counted := int(earlier.tokens); counted > 0 && (counted < tokens || k.whole && k.At != stats.InMessage) {
			tokens = min(counted, d.PromptTokens)
		}
		if k.closerThan(closest) {
			closest, reusable = k, tokens
		}
	}
	return closest, reusable
}

// candidates are the prompt with the longest shared beginning, the latest, and for each landmark the latest that has one of ours.
func (d *diagnosis) candidates() (found []*outline) {
	if d.earlier != nil {
		found = append(found, d.earlier)
	}
	ours := make([]uint32, len(d.now.parts))
	for i := range ours {
		ours[i] = d.now.parts[i].loose
	}
	slices.Sort(ours)
	var seen [landmarkCount]bool
	latest := true
	for _, s := range d.history.Latest(searched) {
		h, ok := decodeHeader(s.Note)
		if !ok || s.Tenant != d.Serving.Tenant || h.salt != d.now.salt || s.At.After(d.Arrived) {
			continue
		}
		take := latest
		for i, landmark := range h.landmarks {
			if !seen[i] && landmark != 0 {
				_, seen[i] = slices.BinarySearch(ours, landmark)
				take = take || seen[i]
			}
		}
		latest = false
		if take && s != d.nearest {
			if o := decode(s.Note); o != nil {
				found = append(found, o)
			}
		}
	}
	return found
}
