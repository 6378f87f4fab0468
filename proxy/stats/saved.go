package stats

import "math"

// Saved estimates the prefill time that reuse has spared: the reused tokens, at
// the median speed measured on misses of the same model and, if there were any,
// the same context size.
type Saved struct {
	DiskMillis   float64 `json:"disk_ms"`   // by tokens from the store, less the time spent restoring
	MemoryMillis float64 `json:"memory_ms"` // by tokens that the engine still held
	// UnpricedTokens are left out: no miss of their model has been timed yet.
	UnpricedTokens int64 `json:"unpriced_tokens"`
}

// prefillMillis is the wait for the first token that restoring does not explain.
func (r *Request) prefillMillis() float64 { return max(0, r.TTFT-r.Restore) }

// prefillPace is the time for a computed token, or 0 if the request is no fair sample of it.
func (r *Request) prefillPace() float64 {
	const enough = 128 // fewer would mostly measure the request's fixed cost
	computed := r.PromptTokens - r.CachedTokens
	if !r.Timed() || r.State == Unknown || computed < max(enough, r.CachedTokens) {
		return 0
	}
	return r.prefillMillis() / float64(computed)
}

// price gives a miss its share of the request's prefill or, with no first token to go by, the usual pace.
func (r *Request) price(usual func() float64) {
	m := r.Miss
	m.Summary = m.summary(m.Message)
	if r.TTFT > 0 {
		m.Millis = r.prefillMillis() * float64(m.Tokens) / float64(max(r.PromptTokens-r.CachedTokens, m.Tokens, 1))
	} else {
		m.Millis = min(r.Total, usual()*float64(m.Tokens))
	}
	m.Millis = math.Round(m.Millis*1000) / 1000
}

func (ts tallies) pace() (pace sketch) {
	for _, t := range ts {
		pace.merge(t.Pace)
	}
	return pace
}

func estimateSaved(rows map[cellKey]tallies) (s Saved) {
	byModel := map[string]sketch{}
	for key, row := range rows {
		pace := byModel[key.Model]
		pace.merge(row.pace())
		byModel[key.Model] = pace
	}
	for key, row := range rows {
		pace := row.pace().median()
		if pace == 0 {
			pace = byModel[key.Model].median()
		}
		for _, t := range row {
			if pace == 0 {
				s.UnpricedTokens += t.CachedTokens
				continue
			}
			s.DiskMillis += pace*float64(t.RestoredTokens) - t.RestoreMillis
			s.MemoryMillis += pace * float64(t.CachedTokens-t.RestoredTokens)
		}
	}
	s.DiskMillis, s.MemoryMillis = math.Round(s.DiskMillis), math.Round(s.MemoryMillis)
	return s
}
