package proxy

import (
	"cmp"
	"strconv"
	"time"

	"rekindle/backend"
	"rekindle/proxy/stats"
)

// This file turns the moments of a request into its timings.

func (x *exchange) setTimings(reuse backend.Reuse) {
	rec := &x.record
	rec.Total = stats.Millis(time.Since(x.arrived))
	if x.chunks == 0 && rec.Outcome == stats.OK {
		if x.lastToken.Before(x.sent) { // it was a stream with no token
			x.lastToken = time.Now()
		}
		x.firstToken = x.unseenFirstToken(reuse)
	}
	if x.firstToken.IsZero() {
		return
	}
	rec.TTFT = stats.Millis(x.firstToken.Sub(x.arrived))
	prefill := cmp.Or(x.reader.Prefill, reuse.Prefill)
	if rec.PrefillGuessed = prefill <= 0; rec.PrefillGuessed {
		prefill = max(0, x.firstToken.Sub(x.sent)-max(0, reuse.Took-x.restoring))
	}
	rec.Prefill = min(stats.Millis(x.prefilling+prefill), rec.TTFT)
	// A chunk may hold several tokens, so the engine's count is the better one.
	gaps, span := max(rec.CompletionTokens, x.chunks)-1, x.lastToken.Sub(x.firstToken)
	if gaps > 0 && span > 0 {
		rec.ITL = stats.Millis(span / time.Duration(gaps))
		rec.TokensPerSecond = float64(int(10*float64(gaps)/span.Seconds())) / 10
	}
}

// unseenFirstToken is when the engine had the first token of a reply that showed none. It is zero if nothing tells.
func (x *exchange) unseenFirstToken(reuse backend.Reuse) time.Time {
	reply, at := x.reader.Reply, reuse.FirstToken
	if at.IsZero() && reply.Prefill > 0 {
		// Counting back from the end takes in a wait in the engine's queue, as a stream's first token does.
		// Of several results, though, the last may have begun long after the first.
		at = x.sent.Add(reply.Prefill)
		if fromEnd := x.lastToken.Add(-reply.Generation); reply.Generation > 0 && !reply.Several && fromEnd.After(at) {
			at = fromEnd
		}
	}
	switch {
	case at.Before(x.sent):
		return time.Time{}
	case at.After(x.lastToken): // the engine's clock is another
		return x.lastToken
	}
	return at
}

// serverTiming gives what is known so far: a stream's header has the start, and its trailer the rest.
func (x *exchange) serverTiming() string {
	b := make([]byte, 0, 192)
	duration := func(name string, ms float64) {
		b = append(strconv.AppendFloat(append(append(b, name...), ";dur="...), ms, 'f', -1, 64), ", "...)
	}
	description := func(name, text string) {
		b = append(append(append(append(b, name...), `;desc="`...), text...), `", `...)
	}
	rec := &x.record
	duration("queue", stats.Millis(x.sent.Sub(x.arrived)-x.restoring))
	duration("restore", max(rec.Restore, stats.Millis(x.restoring)))
	if !x.firstToken.IsZero() {
		duration("ttft", stats.Millis(x.firstToken.Sub(x.arrived)))
	}
	if x.finished {
		if rec.ITL > 0 {
			duration("itl", rec.ITL)
			description("tps", strconv.FormatFloat(rec.TokensPerSecond, 'f', -1, 64))
		}
		duration("total", rec.Total)
		description("state", string(rec.State))
		description("source", string(rec.Source))
	}
	return string(b[:len(b)-2])
}
