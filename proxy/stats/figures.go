package stats

import (
	"encoding/json"
	"math"

	"github.com/DataDog/sketches-go/ddsketch"
	"github.com/DataDog/sketches-go/ddsketch/store"
)

// accuracy is the relative error of a quantile. Sketches merge only if it is the same, so it is part of the stored format.
const accuracy = 0.01

// sketch is a distribution in bounded memory. The zero sketch is empty.
type sketch struct{ dd *ddsketch.DDSketch }

func (s *sketch) ensure() *ddsketch.DDSketch {
	if s.dd == nil {
		s.dd, _ = ddsketch.NewDefaultDDSketch(accuracy) // fails only for an accuracy outside (0, 1)
	}
	return s.dd
}

func (s *sketch) add(value float64) {
	if value > 0 {
		_ = s.ensure().Add(value) // fails only for NaN and infinities
	}
}

func (s *sketch) merge(other sketch) {
	if other.dd != nil {
		_ = s.ensure().MergeWith(other.dd) // fails only for another accuracy
	}
}

func (s sketch) MarshalJSON() ([]byte, error) {
	var encoded []byte
	if s.dd != nil {
		s.dd.Encode(&encoded, false)
	}
	return json.Marshal(encoded)
}

func (s *sketch) UnmarshalJSON(data []byte) (err error) {
	var encoded []byte
	if err = json.Unmarshal(data, &encoded); err == nil && len(encoded) > 0 {
		s.dd, err = ddsketch.DecodeDDSketch(encoded, store.DefaultProvider, nil)
	}
	return err
}

// Quantiles are within 1% of the true values, and 0 where there are none.
type Quantiles struct {
	P50 float64 `json:"p50"`
	P95 float64 `json:"p95"`
	P99 float64 `json:"p99"`
}

func (s sketch) quantiles() Quantiles {
	if s.dd == nil || s.dd.IsEmpty() {
		return Quantiles{}
	}
	count := s.dd.GetCount()
	// By nearest rank: the sketch rounds down, which would make the p99 of two values the smaller.
	at := func(q float64) float64 {
		v, _ := s.dd.GetValueAtQuantile(min(1, (math.Ceil(q*count)-0.5)/max(count-1, 1)*min(count-1, 1))) // within [0, 1]
		return math.Round(v*1000) / 1000
	}
	return Quantiles{at(0.5), at(0.95), at(0.99)}
}

func (s sketch) median() float64 {
	if s.dd == nil || s.dd.IsEmpty() {
		return 0
	}
	v, _ := s.dd.GetValueAtQuantile(0.5) // within [0, 1]
	return v
}

// Totals are the sums over some requests.
type Totals struct {
	Count          int64 `json:"count"`
	Timed          int64 `json:"timed"` // the whole, successful streams among them
	Failed         int64 `json:"failed"`
	Cancelled      int64 `json:"cancelled"`
	PromptTokens   int64 `json:"prompt_tokens"`
	CachedTokens   int64 `json:"cached_tokens"`
	RestoredTokens int64 `json:"restored_tokens"`
}

func (t *Totals) add(o Totals) {
	t.Count += o.Count
	t.Timed += o.Timed
	t.Failed += o.Failed
	t.Cancelled += o.Cancelled
	t.PromptTokens += o.PromptTokens
	t.CachedTokens += o.CachedTokens
	t.RestoredTokens += o.RestoredTokens
}

// tally is the stored form of Figures.
type tally struct {
	Totals
	TTFT  sketch `json:"ttft"`
	ITL   sketch `json:"itl"`
	Speed sketch `json:"speed"`

	Pace          sketch     `json:"pace"` // of prefill, in ms a token
	RestoreMillis float64    `json:"restore_ms"`
	Misses        missTotals `json:"misses"`
	Reuse         Reuse      `json:"reuse"`
}

func (t *tally) record(r *Request) {
	t.add(Totals{Count: 1, PromptTokens: int64(r.PromptTokens), CachedTokens: int64(r.CachedTokens), RestoredTokens: int64(r.RestoredTokens)})
	t.Pace.add(r.prefillPace())
	t.Reuse.add(reuseOf(r))
	if r.Source == Disk {
		t.RestoreMillis += r.Restore
	}
	if m := r.Miss; m != nil {
		t.Misses.add(MissTotals{Reason: m.Reason, Count: 1, Tokens: int64(m.Tokens), Millis: m.Millis})
	}
	switch {
	case r.Outcome == Failed:
		t.Failed++
	case r.Outcome == Cancelled:
		t.Cancelled++
	case r.Timed():
		t.Timed++
		t.TTFT.add(r.TTFT)
		t.ITL.add(r.ITL)
		t.Speed.add(r.TokensPerSecond)
	}
}

func (t *tally) merge(o *tally) {
	t.add(o.Totals)
	t.TTFT.merge(o.TTFT)
	t.ITL.merge(o.ITL)
	t.Speed.merge(o.Speed)
	t.Pace.merge(o.Pace)
	t.RestoreMillis += o.RestoreMillis
	t.Reuse.add(o.Reuse)
	for _, m := range o.Misses {
		t.Misses.add(m)
	}
}

// Figures describe the requests in one state.
type Figures struct {
	Totals
	TTFT            Quantiles `json:"ttft_ms"`
	ITL             Quantiles `json:"itl_ms"`
	TokensPerSecond Quantiles `json:"tokens_per_second"`
}

// tallies has a tally for each state that has occurred.
type tallies map[State]*tally

func (ts tallies) of(s State) *tally {
	if ts[s] == nil {
		ts[s] = &tally{}
	}
	return ts[s]
}

func (ts tallies) merge(other tallies) {
	for state, t := range other {
		ts.of(state).merge(t)
	}
}

func (ts tallies) figures() map[State]Figures {
	figures := map[State]Figures{}
	for _, state := range States {
		t := ts.of(state)
		figures[state] = Figures{t.Totals, t.TTFT.quantiles(), t.ITL.quantiles(), t.Speed.quantiles()}
	}
	return figures
}
