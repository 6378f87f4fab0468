package playback

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/DataDog/sketches-go/ddsketch"
	"github.com/tidwall/gjson"

	"rekindle/bench"
)

const (
	// Unknown is the state of a reply without a count of cached tokens.
	Unknown = "unknown"

	maxCauses = 10
	accuracy  = 0.002 // of a quantile, relative
)

// Result is what a played trace measured. Failed requests count only in Requests, Errors and Failures.
type Result struct {
	Requests int     `json:"requests"`
	Errors   int     `json:"errors"`
	Seconds  float64 `json:"seconds"` // without a restart

	PromptTokens int64 `json:"prompt_tokens"`
	CachedTokens int64 `json:"cached_tokens"`
	OutputTokens int64 `json:"output_tokens"`
	// HitRate is nil if no reply counted its cached tokens. Some servers leave out only a count of 0.
	HitRate *float64 `json:"token_hit_rate"`

	RequestsPerSecond     float64 `json:"requests_per_s"`
	OutputTokensPerSecond float64 `json:"output_tokens_per_s"`

	TTFT Quantiles `json:"ttft_ms,omitzero"`
	ITL  Quantiles `json:"itl_ms,omitzero"`
	// Delay is the part of TTFT that passed between a request's recorded time and its sending.
	Delay  Quantiles        `json:"send_delay_ms,omitzero"`
	States map[string]State `json:"states"`

	Failures []Failure `json:"failures,omitempty"`
	Notes    []string  `json:"notes,omitempty"`

	// For the method: the engine's version, and whether the recorded times were kept.
	Model, Engine string `json:"-"`
	Timed         bool   `json:"-"`
}

// State is the requests of one cache state.
type State struct {
	Count        int       `json:"count"`
	PromptTokens int64     `json:"prompt_tokens"`
	CachedTokens int64     `json:"cached_tokens"`
	TTFT         Quantiles `json:"ttft_ms,omitzero"`
}

// Quantiles are in milliseconds.
type Quantiles struct {
	P50 float64 `json:"p50"`
	P95 float64 `json:"p95"`
	P99 float64 `json:"p99"`
}

// Failure is one cause of failed requests.
type Failure struct {
	Cause string `json:"cause"`
	Count int    `json:"count"`
	Line  int    `json:"first_line"`
}

type timings struct{ sketch *ddsketch.DDSketch }

func (t *timings) add(d time.Duration) {
	if t.sketch == nil {
		t.sketch, _ = ddsketch.NewDefaultDDSketch(accuracy) // a valid accuracy
	}
	_ = t.sketch.Add(bench.Millis(d)) // every duration is in range
}

func (t *timings) quantiles() Quantiles {
	if t.sketch == nil {
		return Quantiles{}
	}
	at := func(q float64) float64 {
		// The nearest rank, so that the tail of a few samples is their largest.
		n := t.sketch.GetCount()
		value, _ := t.sketch.GetValueAtQuantile(min(1, (math.Ceil(q*n)-0.5)/max(n-1, 1))) // it is not empty
		return math.Round(value*1000) / 1000
	}
	return Quantiles{at(0.5), at(0.95), at(0.99)}
}

type tally struct {
	sums             Result
	requests         int
	countsCached     bool
	ttft, itl, delay timings
	byState          map[string]*timings
	model            string
}

func newTally() *tally {
	return &tally{sums: Result{States: map[string]State{}}, byState: map[string]*timings{}}
}

func (t *tally) add(j *job, elapsed time.Duration) {
	t.requests++
	t.sums.Seconds = elapsed.Seconds()
	if j.err != nil {
		t.fail(j)
		return
	}
	reply, name := j.reply, stateOf(j)
	t.model, t.sums.Engine = cmp.Or(t.model, gjson.GetBytes(j.Body, "model").Str), cmp.Or(reply.Fingerprint, t.sums.Engine)
	if j.verdict.State != "" && name != Unknown {
		reply.CachedTokens = j.verdict.CachedTokens // less any that a plugin failed to load
	}
	state := t.sums.States[name]
	state.Count++
	state.PromptTokens += int64(max(reply.PromptTokens, 0))
	if reply.CachedTokens >= 0 && reply.PromptTokens > 0 {
		state.CachedTokens += int64(reply.CachedTokens)
		t.countsCached = true
	}
	t.sums.States[name] = state
	t.sums.OutputTokens += int64(max(reply.CompletionTokens, 0))
	if reply.TTFT == 0 {
		return // an empty reply
	}
	if !j.due.IsZero() {
		t.delay.add(j.sent.Sub(j.due))
		reply.TTFT += j.sent.Sub(j.due)
	}
	t.byState[name] = cmp.Or(t.byState[name], &timings{})
	t.byState[name].add(reply.TTFT)
	t.ttft.add(reply.TTFT)
	for _, gap := range reply.Gaps {
		t.itl.add(gap)
	}
}

func stateOf(j *job) string {
	switch {
	case slices.Contains(bench.States, j.verdict.State):
		return j.verdict.State
	case j.reply.CachedTokens < 0 || j.reply.PromptTokens <= 0:
		return Unknown
	case 2*j.reply.CachedTokens >= j.reply.PromptTokens:
		return bench.Prefix
	}
	return bench.Cold
}

func (t *tally) fail(j *job) {
	t.sums.Errors++
	cause := fmt.Sprintf("%.300s", j.err)
	if bench.TooLong(j.err) {
		cause = "too long for the server's context; raise that, or lower --scale"
	}
	find := func() int { return slices.IndexFunc(t.sums.Failures, func(f Failure) bool { return f.Cause == cause }) }
	if find() < 0 && len(t.sums.Failures) >= maxCauses {
		cause = "other causes"
	}
	if find() < 0 {
		t.sums.Failures = append(t.sums.Failures, Failure{Cause: cause, Line: j.Line})
	}
	t.sums.Failures[find()].Count++
}

func (t *tally) result() Result {
	r := t.sums
	r.Requests, r.TTFT, r.ITL, r.Delay = t.requests, t.ttft.quantiles(), t.itl.quantiles(), t.delay.quantiles()
	for name, state := range r.States {
		r.PromptTokens, r.CachedTokens = r.PromptTokens+state.PromptTokens, r.CachedTokens+state.CachedTokens
		state.TTFT = cmp.Or(t.byState[name], &timings{}).quantiles()
		r.States[name] = state
	}
	if t.countsCached {
		r.HitRate = new(float64(r.CachedTokens) / float64(r.PromptTokens))
	}
	if r.Seconds > 0 {
		r.RequestsPerSecond, r.OutputTokensPerSecond = float64(r.Requests-r.Errors)/r.Seconds, float64(r.OutputTokens)/r.Seconds
	}
	return r
}
