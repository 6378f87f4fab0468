package llamacpp

import (
	"testing"
	"time"

	"golang.org/x/sync/semaphore"

	"rekindle/backend"
)

func TestThePrefillRateCountsOnlyWhatTheRequestItselfComputed(t *testing.T) {
	for prefilled, want := range map[int]time.Duration{0: time.Millisecond, 3000: 4 * time.Millisecond, 3999: 0} {
		r := &run{life: t.Context(), gate: semaphore.NewWeighted(1), store: openStore(t)}
		active := &turn{req: &request{run: r, reading: semaphore.NewWeighted(1), release: func() {}}, prefilled: prefilled, ended: make(chan struct{})}
		active.Finish(backend.Outcome{Complete: true, PromptTokens: 4000, Prefill: 4 * time.Second})
		if got := r.rates.PrefillTime(1); got != want {
			t.Errorf("with %d tokens prefilled ahead, one takes %v", prefilled, got)
		}
	}
}

func TestAPromptCountsOnceHoweverManyChoicesItHas(t *testing.T) {
	for path, counted := range map[string]int{"/completion": 300, "/infill": 300, "/v1/completions": 100} {
		r := &run{life: t.Context(), store: openStore(t)}
		active := &turn{req: newRequest(r, backend.Request{Path: path, Body: []byte(`{"prompt":"x","n":3}`)}, func() {}), ended: make(chan struct{})}
		active.Finish(backend.Outcome{Complete: true, PromptTokens: counted})
		if got := active.counts().PromptTokens; got != 100 {
			t.Errorf("%s: a prompt of 100 tokens is taken to have %d", path, got)
		}
	}
}
