// Package miss says why a prompt, or a part of it, had to be computed.
//
// Invariants:
//
//   - It keeps hashes and counts, never text.
//   - A prompt is compared only with those of the same tenant and cache_salt.
//   - Whether tokens were reused is the engine's word. The hashes only explain it.
//   - A reason claims no more than the evidence shows.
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
	// Record is its prefix record, not yet in the history.
	Record *cache.PrefixRecord
	// The engine's counts; -1 if it gave none.
	PromptTokens, CachedTokens int
}

// Outline is all that Diagnose needs of a prompt's text.
type Outline struct{ now, earlier *outline }

// NewOutline reads a request, given History.Last of its cuts.
func NewOutline(r *wire.Request, before []*cache.PrefixRecord) *Outline {
	var earlier *outline
	var known []part
	if n := len(before); n > 0 {
		earlier = decode(before[n-1].Note)
		if earlier != nil {
			known = earlier.parts[:min(wholeParts(r, r.Hashes[n-1]), len(earlier.parts))]
		}
	}
	return &Outline{newOutline(r, known), earlier}
}

// Finding is what Diagnose makes of a request.
type Finding struct {
	Note []byte // to keep with the request's record
	// Miss is nil if the engine gave no counts, or reused all that could be expected.
	Miss *stats.Miss
	// Twice has the tokens that were computed although the tenant had sent them to this model before.
	Twice stats.Twice
}

// Diagnose compares a request with the earlier ones. tokens are its leading ones, as far as they are known.
func Diagnose(history *cache.History, s Served, tokens []int32, storage Storage) Finding {
	d := diagnosis{Served: s, Storage: storage, history: history}
	if s.Outline == nil {
		s.Outline = NewOutline(s.Request, s.Before)
	}
	if n := len(s.Before); n > 0 {
		d.precedent = precedent{s.Before[n-1], s.Outline.earlier, n}
	}
	d.now = s.Outline.now
	d.now.tokens, d.now.cached, d.now.trail = uint32(max(s.PromptTokens, 0)), uint32(max(s.CachedTokens, 0)), newTokenTrail(tokens)
	var miss *stats.Miss
	if s.PromptTokens > 0 && s.CachedTokens >= 0 {
		miss = d.explain()
		d.noteConcurrent()
		d.inheritTrail()
	}
	return Finding{d.now.encode(), miss, d.twice}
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
	precedent
	Storage Storage
	history *cache.History
	now     *outline
	twice   stats.Twice
}

func (d *diagnosis) explain() *stats.Miss {
	lost, served := d.lostPrefix()
	computed := d.PromptTokens - d.CachedTokens
	if computed < fewTokens && computed <= d.CachedTokens {
		return nil
	}
	if d.continues() {
		return lost
	}

	kin, reusable := d.closestKin()
	tokens := reusable - d.CachedTokens
	if lost != nil {
		tokens = reusable - served
	}
	// In a short prompt, a few tokens are the whole miss.
	worthNaming := func(tokens int) bool {
		return tokens >= min(fewTokens, max(computed/2, 1)) && (lost == nil || tokens >= lost.Tokens)
	}
	if kin == nil || !worthNaming(tokens) {
		if moved := d.knownTextAfterChange(); moved != nil && worthNaming(moved.Tokens) {
			return moved
		}
	}
	switch {
	case kin != nil && worthNaming(tokens):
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
	shared := d.shared
	if shared == 0 {
		return false
	}
	if shared == len(d.Request.Hashes) || shared == len(d.nearest.Hashes) {
		return true
	}
	switch d.Request.Format {
	case wire.Completions, wire.Completion: // the text grows within its one part, whose last cut is therefore never shared
		return shared == len(d.nearest.Hashes)-1
	case wire.Infill: // the text around the cursor changes with every keystroke, which is no miss
		return cache.PrefixBytes(d.Request.Hashes[:shared]) >= d.Request.ContextBytes()
	}
	return false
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

// latest yields the latest prompts that this one may be compared with, newest first.
func (d *diagnosis) latest(yield func(*cache.PrefixRecord, header) bool) {
	for _, s := range d.history.Latest(searched) {
		h, ok := decodeHeader(s.Note)
		if ok && s.Tenant == d.Record.Tenant && h.salt == d.now.salt && !s.At.After(d.Arrived) && !yield(s, h) {
			return
		}
	}
}

// candidates are the prompt with the longest shared beginning, the latest, and for each landmark the latest that has one of ours.
func (d *diagnosis) candidates() (found []*outline) {
	if d.earlier != nil {
		found = append(found, d.earlier)
	}
	ours := make([]uint32, 0, len(d.now.parts)+1)
	for _, p := range d.now.parts {
		if ours = append(ours, p.loose); p.undated != 0 {
			ours = append(ours, p.undated)
		}
	}
	slices.Sort(ours)
	var seen [landmarkCount]bool
	latest := true
	for s, h := range d.latest {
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
