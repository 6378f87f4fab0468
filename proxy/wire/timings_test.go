package wire

import (
	"testing"
	"time"
)

func TestTimingsIncludeWhatWasPrefilledAheadOfTheRequest(t *testing.T) {
	r := Chat.NewReader(false, 900)
	r.AddPrefillTime(450 * time.Millisecond)
	got := r.Whole([]byte(`{"timings":{"cache_n":900,"prompt_n":100,"prompt_ms":50,"prompt_per_token_ms":0.4,"prompt_per_second":2500}}`))
	if want := `{"timings":{"cache_n":0,"prompt_n":1000,"prompt_ms":500,"prompt_per_token_ms":0.5,"prompt_per_second":2000}}`; string(got) != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if r.Recomputed != 0 {
		t.Errorf("%d tokens count as computed again", r.Recomputed)
	}
	if r.Prefill != 50*time.Millisecond {
		t.Errorf("the request's own prefill took %v", r.Prefill)
	}
}

func TestPrefilledTokensThatTheEngineComputedAgainAreNoticed(t *testing.T) {
	r := Chat.NewReader(false, 900)
	r.Whole([]byte(`{"usage":{"prompt_tokens":1000,"prompt_tokens_details":{"cached_tokens":100}}}`))
	if r.Recomputed != 800 || r.CachedTokens != 0 {
		t.Errorf("got %+v", r.Reply)
	}
}
