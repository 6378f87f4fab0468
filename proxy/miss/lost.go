package miss

import (
	"slices"
	"time"

	"rekindle/cache"
	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

// This file is about tokens that an engine computed although an earlier prompt had them.

// Storage is what is known of the store's part in a request.
type Storage struct {
	Off       bool        // nothing of this backend's is saved
	Evicted   bool        // the nearest earlier prompt was saved, and the store has evicted since
	QuotaFull bool        // the tenant has little or none of its quota left
	DiskFull  bool        // it is the disk that bounds the store, and not its max_size
	Snapshots bool        // the model resumes only where a snapshot stands
	Refused   cache.Limit // what kept the nearest earlier prompt off the disk
	// Fits, if set, reports whether the KV under an earlier fingerprint serves the model with another.
	Fits func(then, now string) bool
}

// lostPrefix gives the miss of a prompt whose beginning had been served, if that was not reused, and how many tokens it had.
func (d *diagnosis) lostPrefix() (lost *stats.Miss, served int) {
	o := d.overlapWith(d.precedent)
	served, isLost := o.beyond(d.CachedTokens)
	if isLost {
		lost = &stats.Miss{Reason: d.whyLost(), Tokens: served - d.CachedTokens}
		if d.countChanged() && lost.Cause != stats.ModelChanged && lost.Pattern != stats.NothingSaved {
			lost.Reason = stats.Reason{Cause: stats.Diverged, At: stats.InTemplate}
		}
	}
	if lost != nil && lost.Cause == stats.ModelChanged {
		return lost, served
	}
	// Where the tokens part is the template's doing. Without them, the whole loss may be.
	rendered := &stats.Miss{Reason: stats.Reason{Cause: stats.Diverged, At: stats.InTemplate}, Tokens: served + o.rendered - max(served, d.CachedTokens)}
	at, dropped := d.templateDroppedReasoning()
	if dropped {
		rendered.Reason = stats.Reason{Cause: stats.Diverged, At: stats.InMessage, Pattern: stats.ReasoningStripped}
		rendered.Message = new(d.Request.Parts[at].Index)
	}
	switch {
	case lost != nil && lost.Cause == stats.Diverged:
		return lost, served
	case lost != nil && dropped && o.rendered == 0 && !d.tokensBearOut(served):
		rendered.Tokens = lost.Tokens
		return rendered, served
	case lost != nil:
		d.noteTwice(lost.Reason, served)
	case d.nearest != nil && !d.otherModel(d.nearest):
		d.noteTwice(d.whyShort(), served)
		// The rest of a block is a miss only where it is most of the prompt.
		if 2*d.twice.Tokens >= d.PromptTokens {
			lost = &stats.Miss{Reason: d.twice.Reason, Tokens: served - d.CachedTokens}
		}
	case d.nearest != nil && 2*(served-d.CachedTokens) >= d.PromptTokens:
		return &stats.Miss{Reason: d.whyLost(), Tokens: served - d.CachedTokens}, served
	}
	if rendered.Tokens >= blockTokens && (lost == nil || rendered.Tokens > lost.Tokens) {
		return rendered, served + o.rendered
	}
	return lost, served
}

// noteTwice counts the served tokens that were not reused. The last of a prompt is none of them: an engine must compute that to answer.
func (d *diagnosis) noteTwice(why stats.Reason, served int) {
	if tokens := min(served, d.PromptTokens-max(d.Request.Prompts, 1)) - d.CachedTokens; tokens > d.twice.Tokens {
		d.twice = stats.Twice{Reason: why, Tokens: tokens}
	}
}

func (d *diagnosis) whyLost() stats.Reason {
	then, now := d.nearest, d.Record
	why := stats.Reason{Cause: stats.Evicted}
	switch {
	case d.otherModel(then):
		return stats.Reason{Cause: stats.ModelChanged}
	case d.Request.NoReuse:
		return stats.Reason{Cause: stats.ReuseOff}
	case d.Storage.Refused != "" && !d.Storage.Off && !then.Volatile:
		return stats.Reason{Cause: stats.NotSaved, Pattern: limitPatterns[d.Storage.Refused]}
	case d.lacksSnapshot():
		return stats.Reason{Cause: stats.NoSnapshot}
	case d.Storage.Evicted && !d.Storage.Off:
	case then.Backend != now.Backend:
		why.Cause = stats.OtherBackend
	case otherRun(then, now):
		why.Cause = stats.Restarted
	}
	switch {
	case d.Storage.Off || then.Volatile:
		why.Pattern = stats.NothingSaved
	case day(then.At) != day(now.At) && !d.tokensBearOut(d.CachedTokens+blockTokens):
		why.Pattern = stats.AnotherDay
	case d.Storage.QuotaFull && why.Cause != stats.OtherBackend:
		why.Pattern = stats.QuotaFull
	case d.Storage.Evicted && d.Storage.DiskFull:
		why.Pattern = stats.DiskFull
	case d.Storage.Evicted:
		why.Pattern = stats.StoreFull
	}
	return why
}

var limitPatterns = map[cache.Limit]stats.Pattern{
	cache.DailyWritesLimit: stats.DailyWrites, cache.SizeLimit: stats.StoreFull, cache.DiskLimit: stats.DiskFull,
	cache.QuotaLimit: stats.QuotaFull, cache.SaveFailed: stats.SaveFailed,
}

// lacksSnapshot reports whether the prompt is the first to leave the earlier one at this place, where a model with state cannot resume.
func (d *diagnosis) lacksSnapshot() bool {
	if !d.Storage.Snapshots || d.Storage.Off || d.Record.Volatile || d.nearest.Volatile || d.earlier == nil || d.shared == len(d.nearest.Hashes) {
		return false
	}
	o := d.overlapWith(d.precedent)
	// The hashes of a text completion that has grown look the same, and only its tokens show that it has not.
	grown := d.continues() && d.shared < len(d.Request.Hashes) && o.sure+tokenStep >= int(d.earlier.tokens)
	// One stood there if the earlier prompt resumed from it, or if all that is shared is the system prompt and tools.
	_, short := o.beyond(int(d.earlier.cached))
	turn := slices.IndexFunc(d.now.parts, func(p part) bool { return !p.instructs() })
	_, pastInstructions := o.beyond(d.tokensIn(bytesBefore(d.Request, max(turn, 0))))
	// With nothing at all reused after an eviction, that is the likelier cause.
	return !grown && short && pastInstructions && (!d.Storage.Evicted || d.CachedTokens >= fewTokens)
}

func day(t time.Time) string { return t.Local().Format(time.DateOnly) }

// whyShort is the reason for a few tokens, which any engine may compute again.
func (d *diagnosis) whyShort() stats.Reason {
	if why := d.whyLost(); (why.Pattern == stats.NothingSaved && why.Cause != stats.Evicted || why.Cause == stats.NotSaved || why.Cause == stats.ReuseOff) && 2*d.CachedTokens < d.PromptTokens {
		return why
	}
	return stats.Reason{Cause: stats.Remainder}
}

// tokensBearOut reports whether the prompt's first tokens are known to be the earlier prompt's, to within a block.
func (d *diagnosis) tokensBearOut(tokens int) bool {
	if d.earlier == nil {
		return false
	}
	same, _ := d.now.trail.shared(d.earlier.trail)
	return same > max(d.CachedTokens, tokens-blockTokens)
}

// countChanged reports whether the very same request has come to another number of tokens.
func (d *diagnosis) countChanged() bool {
	return d.shared == len(d.Request.Hashes) && d.shared == len(d.nearest.Hashes) &&
		d.earlier != nil && d.earlier.tokens > 0 && d.earlier.tokens != d.now.tokens && !d.tokensBearOut(0)
}

// templateDroppedReasoning finds where a next turn stops matching although the
// client changed nothing: many templates print only the reasoning that follows
// the user's last message. The engine's count must bear that out.
func (d *diagnosis) templateDroppedReasoning() (at int, ok bool) {
	isUser := func(p part) bool { return p.role == wire.UserRole }
	if !d.continues() || d.earlier == nil || len(d.earlier.parts) >= len(d.now.parts) || !slices.ContainsFunc(d.now.parts[len(d.earlier.parts):], isUser) {
		return 0, false
	}
	for i := len(d.earlier.parts) - 1; i >= 0 && !isUser(d.now.parts[i]); i-- {
		if d.now.parts[i].reasoning {
			at, ok = i, true
		}
	}
	return at, ok && d.CachedTokens >= max(fewTokens, d.tokensIn(bytesBefore(d.Request, at))*3/4)
}

// noteConcurrent counts a beginning that another request, which ended while this one ran, computed as well.
func (d *diagnosis) noteConcurrent() {
	if d.PromptTokens-d.CachedTokens-d.twice.Tokens < blockTokens {
		return
	}
	last := d.history.Last(d.Request.Hashes)
	if len(last) <= d.shared {
		return
	}
	other := precedent{nearest: last[len(last)-1], shared: len(last)}
	other.earlier = decode(other.nearest.Note)
	if other.earlier == nil || d.otherModel(other.nearest) {
		return
	}
	// What the other one reused, it may have had from this one.
	reused := max(d.CachedTokens, int(other.earlier.cached))
	served, lost := d.overlapWith(other).beyond(reused)
	if lost {
		d.noteTwice(stats.Reason{Cause: stats.Concurrent}, served-reused+d.CachedTokens)
	}
}

// inheritTrail gives a prompt whose tokens are unknown those of its earlier turn, as far as the engine has reused them.
func (d *diagnosis) inheritTrail() {
	if len(d.now.trail) > 0 || d.earlier == nil || d.otherModel(d.nearest) {
		return
	}
	if sure := d.overlapOfText(d.precedent).sure; sure-d.CachedTokens < blockTokens {
		d.now.trail = d.earlier.trail[:min(min(sure, d.CachedTokens)/tokenStep, len(d.earlier.trail))]
	}
}
