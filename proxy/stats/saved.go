package stats

import (
	"cmp"
	"math"
)

// Saved estimates the prefill that reuse has spared: the reused tokens, at what
// the engine took for each on misses of the same model. No wait is part of it.
type Saved struct {
	DiskMillis   float64 `json:"disk_ms"`   // by tokens from the store, less the time spent restoring
	MemoryMillis float64 `json:"memory_ms"` // by tokens that the engine still held
	// UnpricedTokens are left out: no miss of their model has been timed yet.
	UnpricedTokens         int64 `json:"unpriced_tokens"`
	UnpricedRestoredTokens int64 `json:"unpriced_restored_tokens"` // the part of them that came from the store
}

func (s *Saved) add(o Saved) {
	s.DiskMillis, s.MemoryMillis = s.DiskMillis+o.DiskMillis, s.MemoryMillis+o.MemoryMillis
	s.UnpricedTokens, s.UnpricedRestoredTokens = s.UnpricedTokens+o.UnpricedTokens, s.UnpricedRestoredTokens+o.UnpricedRestoredTokens
}

// prices say what a token's prefill costs, for each model and context size.
type prices struct {
	bySize  map[cellKey]*prefills
	byModel map[string]*prefills
}

func pricesOf(rows table) prices {
	p := prices{map[cellKey]*prefills{}, map[string]*prefills{}}
	for key, row := range rows {
		size := &prefills{}
		for _, t := range row {
			size.merge(t.prefills)
		}
		p.bySize[key], p.byModel[key.Model] = size, cmp.Or(p.byModel[key.Model], &prefills{})
		p.byModel[key.Model].merge(*size)
	}
	return p
}

// of is in ms a token, and 0 if there is nothing to go by. Longer prompts cost more for each token, so it takes the
// prefills of this size that ran alone, unless they are too few to speak for the others. Then it takes the model's mean.
func (p prices) of(key cellKey) float64 {
	const telling = 3
	size, model := cmp.Or(p.bySize[key], &prefills{}), cmp.Or(p.byModel[key.Model], &prefills{})
	switch lone := int64(size.LonePace.count()); {
	case lone > 0 && lone >= min(telling, size.Samples):
		return size.LonePace.median()
	case model.PrefillMillis > 0:
		return model.PrefillMillis / float64(model.ComputedTokens)
	}
	return cmp.Or(size.WaitPace.median(), model.WaitPace.median())
}

// price gives a miss its share of the request's prefill or, if that was not timed or ran beside others, the usual price.
func (r *Request) price(sample prefill, usual func() float64) {
	m := r.Miss
	if m.Summary = m.summary(m.Message); m.Change != "" {
		m.Summary += ": " + m.Change
	}
	m.Millis = r.Prefill * float64(m.Tokens) / float64(max(r.PromptTokens-r.CachedTokens, m.Tokens, 1))
	if !sample.alone {
		if each := usual(); each > 0 {
			m.Millis = min(cmp.Or(m.Millis, r.Total), each*float64(m.Tokens))
		}
	}
	m.Millis = toMicros(m.Millis)
}

// estimateSaved goes by the rows' own misses, and for a model that has none by those of all time.
func estimateSaved(rows table, allTime prices) (s Saved) {
	own := pricesOf(rows)
	for key, row := range rows {
		each := cmp.Or(own.of(key), allTime.of(key))
		for _, t := range row {
			if each == 0 {
				s.UnpricedTokens, s.UnpricedRestoredTokens = s.UnpricedTokens+t.CachedTokens, s.UnpricedRestoredTokens+t.RestoredTokens
				continue
			}
			fromDisk := t.RestoredTokens - t.HeldTokens
			s.DiskMillis += each*float64(fromDisk) - t.RestoreMillis
			s.MemoryMillis += each * float64(t.CachedTokens-fromDisk)
		}
	}
	s.DiskMillis, s.MemoryMillis = math.Round(s.DiskMillis), math.Round(s.MemoryMillis)
	return s
}
