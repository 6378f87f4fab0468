package bench

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"rekindle/backend"
	"rekindle/bench/rig"
)

func TestRestoredReplyThatDiffersFailsTheReplay(t *testing.T) {
	r := replay{
		Plan:   Plan{Contexts: []int{1024}, Persist: []bool{true}, States: States},
		trials: map[cell][]trial{}, memoryHits: map[uint64]string{},
	}
	record := func(state, source, text string, ttft time.Duration) {
		r.record(step{cell{1024, state, true}, 1}, trial{reply: Reply{Text: text, TTFT: ttft}, verdict: rig.Request{Source: source}})
	}
	record(Cold, "none", "a recomputed reply may differ", time.Second)
	record(Prefix, "memory", "same", time.Millisecond)
	record(Warm, "disk", "same", 10*time.Millisecond)
	record(Warm, "disk", "same", 30*time.Millisecond)
	if r.mismatch != nil {
		t.Fatal(r.mismatch)
	}
	record(Restart, "disk", "other", time.Millisecond)

	rows := r.rows()
	if warm := rows[2]; !*warm.Identical || warm.Speedup != 50 || warm.TTFT != (Spread{20, 29, 10, 30}) {
		t.Errorf("%+v", warm)
	}
	if r.mismatch == nil || *rows[3].Identical {
		t.Errorf("%v, %+v", r.mismatch, rows[3])
	}
}

func TestModelIsTheOneThatTheCommandServes(t *testing.T) {
	client := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"data":[{"id":"first"},{"id":"second"}]}`)
	})
	for want, b := range map[string]backend.Config{
		"first":    {Command: []string{"engine"}},
		"second":   {Command: []string{"engine", "--model", "path", "--alias", "second"}},
		"unlisted": {Command: []string{"engine", "--model=unlisted"}},
		"mapped":   {Command: []string{"engine", "second"}, Models: map[string]string{"mapped": "second"}},
	} {
		if got := ChooseModel(t.Context(), client, b); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
