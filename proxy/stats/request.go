// Package stats classifies finished requests and keeps their figures.
//
// Invariants: a state follows from the engine's own count of cached tokens,
// never from its speed; and only whole, successful replies enter the timings.
package stats

import (
	"math"
	"time"

	"rekindle/cache"
)

// State says where a prompt's KV was when the request came.
type State string

// The states; see Classify.
const (
	Cold    State = "cold"
	Prefix  State = "prefix"
	Warm    State = "warm"
	Restart State = "restart"
	Unknown State = "unknown"
)

// The figures keep a Restart under one of these, since a hit and a miss have nothing in common. No request has them as its State.
const (
	Restored    State = "restored"
	NotRestored State = "not_restored"
)

// States lists them in the order of the tables.
var States = []State{Cold, Prefix, Warm, Restart, Unknown}

// Source says where the reused tokens came from.
type Source string

// The sources.
const (
	None   Source = "none"
	Memory Source = "memory"
	Disk   Source = "disk"
)

// Outcome says how a request ended.
type Outcome string

// The outcomes.
const (
	OK        Outcome = "ok"
	Failed    Outcome = "failed"
	Cancelled Outcome = "cancelled"
)

// Request is the record of one response. It holds no prompt text, but for what Error may quote.
type Request struct {
	ID      string    `json:"id"`
	Time    time.Time `json:"time"` // of its arrival
	Tenant  string    `json:"tenant,omitempty"`
	API     string    `json:"api"`
	Model   string    `json:"model"`
	Backend string    `json:"backend"`
	Stream  bool      `json:"stream"`
	Status  int       `json:"status"`
	Outcome Outcome   `json:"outcome"`
	State   State     `json:"state"`
	Source  Source    `json:"source"`
	// ServedModel is the proxy's own name for the model that answered, where the client gave another.
	ServedModel string `json:"served_model,omitempty"`
	// NotRestored marks a Restart that reused less than half of its tokens. Record sets it.
	NotRestored bool `json:"not_restored,omitempty"`

	PromptTokens     int `json:"prompt_tokens"`
	CachedTokens     int `json:"cached_tokens"`
	RestoredTokens   int `json:"restored_tokens"` // the part of CachedTokens that came from the store
	CompletionTokens int `json:"completion_tokens"`
	// PrefilledTwice is the request's share of Reuse.PrefilledTwice.
	PrefilledTwice int    `json:"prefilled_twice"`
	TwiceReason    Reason `json:"prefilled_twice_reason,omitzero"`

	// LeftOut counts the parts of a translated request that the model could not be given.
	LeftOut int `json:"left_out,omitempty"`

	TTFT            float64 `json:"ttft_ms"`
	Restore         float64 `json:"restore_ms"`
	Prefill         float64 `json:"prefill_ms"` // the part of TTFT in which the engine computed the prompt
	ITL             float64 `json:"itl_ms"`     // the mean gap between tokens
	TokensPerSecond float64 `json:"tokens_per_second"`
	Total           float64 `json:"total_ms"`

	Miss *Miss `json:"miss,omitempty"`
	// Error is the message that the client of a failed request got. An engine's may quote the prompt, so it is never logged or stored.
	Error string `json:"error,omitempty"`
	// TenantError is what a tenant got instead, if Error is the operator's business.
	TenantError string `json:"-"`

	Hashes  []cache.PrefixHash `json:"-"` // for observers; not kept
	NoStore bool               `json:"-"`
	// HeldTokens are those of RestoredTokens that the engine's memory would have served too.
	HeldTokens int `json:"-"`
	// PrefillGuessed means that the engine did not say how long it took, so Prefill has any wait in the engine's own queue.
	PrefillGuessed bool `json:"-"`
}

// Timed reports whether the request belongs in the timings.
func (r *Request) Timed() bool { return r.Outcome == OK && r.TTFT > 0 }

// row is the state that the request is counted under.
func (r *Request) row() State {
	switch {
	case r.State != Restart:
		return r.State
	case mostlyReused(r.CachedTokens, r.PromptTokens):
		return Restored
	}
	return NotRestored
}

func mostlyReused[N int | int64](cached, prompt N) bool { return 2*cached >= prompt }

// Context is the prompt's size class: the nearest power of two, from 256 up, or 0 if it is unknown.
func (r *Request) Context() int {
	const smallest = 8
	if r.PromptTokens <= 0 {
		return 0
	}
	return 1 << max(smallest, int(math.Round(math.Log2(float64(r.PromptTokens)))))
}

// Millis is d as the figures give it.
func Millis(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

// Evidence is what a request is classified by.
type Evidence struct {
	PromptTokens, CachedTokens int // the engine's; -1 if it gave none
	RestoredTokens             int
	// EarlierRun: at least half of the prompt's bytes were last served by an
	// earlier run of this backend with this model.
	EarlierRun bool
}

// Classify gives the first state that fits, and the source.
func Classify(e Evidence) (State, Source) {
	// Any two chat prompts share the template's opening; that is no hit.
	const templateTokens = 64
	if e.PromptTokens <= 0 || e.CachedTokens < 0 {
		return Unknown, None
	}
	hit := mostlyReused(e.CachedTokens, e.PromptTokens)
	source := None
	switch {
	case !hit && e.CachedTokens < min(templateTokens, max(e.RestoredTokens, 1)):
	case e.RestoredTokens > 0:
		source = Disk
	case hit || e.CachedTokens >= templateTokens:
		source = Memory
	}
	switch {
	case e.EarlierRun:
		return Restart, source
	case !hit:
		return Cold, source
	case 2*e.RestoredTokens >= e.CachedTokens:
		return Warm, source
	}
	return Prefix, source
}
