package stats

import (
	"encoding/json"
	"maps"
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

func (s sketch) count() float64 {
	if s.dd == nil {
		return 0
	}
	return s.dd.GetCount()
}

// nth is the value of a rank, from 1 to the count. The sketch rounds a rank down, so it is asked for the middle of one.
func (s sketch) nth(rank float64) float64 {
	v, _ := s.dd.GetValueAtQuantile(min(1, (rank-0.5)/max(s.count()-1, 1))) // within [0, 1]
	return v
}

// median is the mean of the two middle values if their count is even, and 0 if there are none.
func (s sketch) median() float64 {
	n := s.count()
	if n == 0 {
		return 0
	}
	return (s.nth(math.Ceil(n/2)) + s.nth(math.Floor(n/2)+1)) / 2
}

func (s sketch) quantiles() Quantiles {
	n := s.count()
	if n == 0 {
		return Quantiles{}
	}
	return Quantiles{toMicros(s.median()), toMicros(s.nth(math.Ceil(0.95 * n))), toMicros(s.nth(math.Ceil(0.99 * n)))}
}

func toMicros(ms float64) float64 { return math.Round(ms*1000) / 1000 }

// Totals are the sums over some requests.
type Totals struct {
	Count          int64 `json:"count"`
	Timed          int64 `json:"timed"` // the whole, successful replies among them whose first token was seen or reported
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
	Total sketch `json:"total"`

	prefills
	HeldTokens    int64      `json:"held_tokens,omitempty"`
	RestoreMillis float64    `json:"restore_ms"`
	Misses        missTotals `json:"misses"`
	Reuse         Reuse      `json:"reuse"`
}

func (t *tally) record(r *Request, sample prefill) {
	t.add(Totals{Count: 1, PromptTokens: int64(r.PromptTokens), CachedTokens: int64(r.CachedTokens), RestoredTokens: int64(r.RestoredTokens)})
	t.prefills.record(sample)
	t.HeldTokens += int64(r.HeldTokens)
	t.Reuse.add(reuseOf(r))
	if r.Source == Disk {
		t.RestoreMillis += r.Restore
	}
	if m := r.Miss; m != nil {
		t.Misses.add(MissTotals{Reason: m.Reason, Count: 1, Tokens: int64(m.Tokens), Millis: m.Millis})
	}
	if r.Outcome == OK {
		t.Total.add(r.Total)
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
	t.Total.merge(o.Total)
	t.prefills.merge(o.prefills)
	t.HeldTokens += o.HeldTokens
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
	Total           Quantiles `json:"total_ms"` // of the whole, successful replies, timed or not
}

// Breakdown has the figures of each state. Restarts divides those of Restart into Restored and NotRestored.
type Breakdown struct {
	States   map[State]Figures `json:"states"`
	Restarts map[State]Figures `json:"restarts"`
}

// Rows lists the states as the tables show them.
var Rows = []State{Cold, Prefix, Warm, Restored, NotRestored, Unknown}

// Row gives the figures of one of Rows.
func (b Breakdown) Row(s State) Figures {
	if f, ok := b.Restarts[s]; ok {
		return f
	}
	return b.States[s]
}

// tallies has a tally for each of Rows that has occurred.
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

// sum merges the tallies of some states.
func (ts tallies) sum(states ...State) *tally {
	var all tally
	for _, state := range states {
		if t := ts[state]; t != nil {
			all.merge(t)
		}
	}
	return &all
}

func (t *tally) figures() Figures {
	return Figures{t.Totals, t.TTFT.quantiles(), t.ITL.quantiles(), t.Speed.quantiles(), t.Total.quantiles()}
}

func (ts tallies) breakdown() Breakdown {
	b := Breakdown{map[State]Figures{Restart: ts.sum(Restored, NotRestored).figures()}, map[State]Figures{}}
	for _, state := range Rows {
		if f := ts.of(state).figures(); state == Restored || state == NotRestored {
			b.Restarts[state] = f
		} else {
			b.States[state] = f
		}
	}
	return b
}

// decodeTallies returns nil for a note that cannot be read.
func decodeTallies(note []byte) (ts tallies) {
	if json.Unmarshal(note, &ts) != nil {
		return nil
	}
	maps.DeleteFunc(ts, func(_ State, t *tally) bool { return t == nil })
	ts.divideRestarts()
	return ts
}
