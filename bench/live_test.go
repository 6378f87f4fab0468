package bench

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"rekindle/bench/rig"
)

func TestAReplayStoresOnlyWhatCostsNobodyElseTheirKV(t *testing.T) {
	l := live{tokenBytes: 1000}
	for want, c := range map[string][4]int64{
		"":                 {10e6, 100e6, 0, 0},
		"too full":         {79e6, 100e6, 0, 0},
		"max_daily_writes": {10e6, 100e6, 4e6, 10e6},
	} {
		var s rig.Stats
		s.Cache.Bytes, s.Cache.MaxBytes, s.Cache.DailyWrites, s.Cache.MaxDailyWrites = c[0], c[1], c[2], c[3]
		if got := l.whyNotStore(s, 1000); !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("%v: got %q, want %q", c, got, want)
		}
	}
}

func TestAReplayOnWhatIsNoOpenProxySaysWhatToDo(t *testing.T) {
	plan := Plan{Contexts: []int{512}, States: []string{Cold}, Trials: 1, ColdTrials: 1, MaxTokens: 1}
	for status, want := range map[int]string{http.StatusNotFound: "rekindle run", http.StatusOK: "rekindle run", http.StatusUnauthorized: "--api-key"} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method != http.MethodGet {
				t.Errorf("it was sent %s %s", r.Method, r.URL)
			}
			w.WriteHeader(status)
			_, _ = io.WriteString(w, "{}")
		}))
		if _, err := ReplayOn(t.Context(), server.URL, "", plan, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("status %d: %v", status, err)
		}
		server.Close()
	}
}
