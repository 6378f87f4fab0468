package stats

// This file reads the figures that earlier releases stored.

// legacyPrefills is the measure of prefill of those releases. Nothing is added to it.
type legacyPrefills struct {
	// WaitPace is in ms a token, with any wait before the prefill. It is the price only until a miss has been timed anew.
	WaitPace sketch `json:"pace,omitzero"`
}

// divideRestarts moves the one tally that those releases had for all restarts to the row that most of its tokens belong in.
func (ts tallies) divideRestarts() {
	t := ts[Restart]
	if t == nil {
		return
	}
	row := NotRestored
	if mostlyReused(t.CachedTokens, t.PromptTokens) {
		row = Restored
	}
	ts.of(row).merge(t)
	delete(ts, Restart)
}
