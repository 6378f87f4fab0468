package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

// statsFrom runs the command on a proxy that has one answer.
func statsFrom(t *testing.T, status int, body string, args ...string) string {
	s := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		fmt.Fprint(w, body)
	}))
	defer s.Close()
	return execute(t, append([]string{"stats", "--url", s.URL}, args...)...)
}

func TestStatsShowsATenantItsShareAndNoCountThatItWasNotGiven(t *testing.T) {
	for quota, want := range map[int]string{0: "Stored for a: 1.0 MiB, no quota", 4 << 20: "Stored for a: 1.0 MiB of a quota of 4.0 MiB"} {
		got := statsFrom(t, http.StatusOK, fmt.Sprintf(`{"states":{},"restarts":{},"tenant":"a","cache":{"bytes":1048576,"max_bytes":%d}}`, quota))
		if !strings.Contains(got, want) || strings.Contains(got, "written") {
			t.Errorf("want %q in:\n%s", want, got)
		}
	}
}

func TestStatsSaysWhyARowHasNoTimeOrNoState(t *testing.T) {
	got := statsFrom(t, http.StatusOK, `{"states":{"unknown":{"count":9,"timed":3,"failed":4,"cancelled":2}},"restarts":{}}`)
	if !strings.Contains(got, "2 requests were cancelled") || !strings.Contains(got, "no count of cached tokens for 3 replies") || strings.Contains(got, "no first token") {
		t.Error(got)
	}
}

func TestStatsBlamesTheFlagForAPeriodThatTheProxyRefuses(t *testing.T) {
	got := statsFrom(t, http.StatusBadRequest, `{"error":{"message":"since: that day is yet to come"}}`, "--since", "2999-01-01")
	if got != "--since: that day is yet to come" {
		t.Error(got)
	}
}
