package bench

import (
	"fmt"
	"strconv"
)

// The states that a replay sets up.
const (
	Cold    = "cold"
	Prefix  = "prefix"
	Warm    = "warm"
	Restart = "restart"
)

// States lists them in the order of a table's rows.
var States = []string{Cold, Prefix, Warm, Restart}

// Row is one state at one context size.
type Row struct {
	Context int    `json:"context"`
	State   string `json:"state"` // what the replay set up; Observed is what came of it
	Persist bool   `json:"persist"`
	Trials  int    `json:"trials"`
	TTFT    Spread `json:"ttft_ms,omitzero"`

	// The engine's counts in the trial that reused least. -1 is not reported.
	PromptTokens int `json:"prompt_tokens"`
	CachedTokens int `json:"cached_tokens"`

	// The proxy's verdicts, joined by "+" where trials differ.
	Observed string `json:"observed,omitempty"`
	Source   string `json:"source,omitempty"`

	ITL     Spread  `json:"itl_ms,omitzero"`
	Restore Spread  `json:"restore_ms,omitzero"`
	Speedup float64 `json:"speedup,omitempty"` // the cold row's median TTFT ÷ this row's

	// Identical says whether every restored reply equalled the memory hit's. It is nil where none was restored.
	Identical *bool `json:"identical,omitempty"`
	// Reason says why a row has no trials.
	Reason string `json:"reason,omitempty"`
}

// ContextLabel writes 2048 as "2K".
func ContextLabel(tokens int) string {
	if tokens%1024 == 0 {
		return fmt.Sprint(tokens/1024, "K")
	}
	return strconv.Itoa(tokens)
}

// OnOff names a persistence mode.
func OnOff(on bool) string {
	if on {
		return "on"
	}
	return "off"
}
