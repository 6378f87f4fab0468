package proxy

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"
	"time"

	"rekindle/proxy/stats"
)

const wholeRequest = `{"model":"m","messages":[{"role":"user","content":"hi"}]}`

func wholeReply(choices, timings string) string {
	return `{"choices":[` + choices + `],"usage":{"prompt_tokens":1000,"completion_tokens":11,"prompt_tokens_details":{"cached_tokens":0}}` + timings + `}`
}

func TestAnUnstreamedReplyIsTimedByWhatItsEngineSays(t *testing.T) {
	const choice, timings = `{"message":{"content":"hi"}}`, `,"timings":{"prompt_ms":20,"predicted_ms":100}`
	for name, c := range map[string]struct {
		reply string
		holds func(stats.Request) bool
	}{
		"a wait in its queue counts": {wholeReply(choice, timings), func(r stats.Request) bool {
			return r.TTFT >= 200 && r.TTFT <= r.Total-100 && r.Prefill == 20 && r.ITL == 10
		}},
		"a later choice's wait does not": {wholeReply(choice+","+choice, timings), func(r stats.Request) bool { return r.TTFT >= 20 && r.TTFT <= r.Total-280 }},
		"no time lies beyond the reply":  {wholeReply(choice, `,"timings":{"prompt_ms":9e8}`), func(r stats.Request) bool { return r.TTFT <= r.Total && r.Prefill <= r.TTFT }},
		"nothing tells":                  {wholeReply(choice, ""), func(r stats.Request) bool { return r.TTFT == 0 && r.Prefill == 0 && r.Total >= 300 }},
	} {
		b := newBench(t, func(w http.ResponseWriter, r *http.Request) {
			time.Sleep(300 * time.Millisecond)
			answers(http.StatusOK, c.reply)(w, r)
		})
		resp, got := b.post(chatPath, wholeRequest)
		rec, cold := b.latest(), b.stats().States[stats.Cold]
		if got != c.reply || b.lastReceived() != wholeRequest || !c.holds(rec) {
			t.Errorf("%s: the client got %s, and the record is %+v", name, got, rec)
		}
		if timed := rec.TTFT > 0; strings.Contains(resp.Header.Get("Server-Timing"), "ttft") != timed || cold.Timed > 0 != timed || cold.Total.P50 == 0 {
			t.Errorf("%s: Server-Timing is %s, and the figures %+v", name, resp.Header.Get("Server-Timing"), cold)
		}
	}
}

func TestStatsGiveAPeriodAndATenantNothingOfTheOperators(t *testing.T) {
	b := newBench(t, answers(http.StatusOK, wholeReply("{}", "")), func(o *Options) {
		o.Keys = []Key{{Tenant: "a", Token: "ka"}, {Token: "root", Admin: true}}
	})
	for range 2 { // the second is a miss that only the operator can help
		b.post(chatPath, strings.Replace(wholeRequest, "hi", strings.Repeat("long ", 800), 1), "X-Api-Key", "ka")
	}
	for key, isOperator := range map[string]bool{"ka": false, "root": true} {
		_, text := b.fetch("/stats?since=7d", key)
		var s Stats
		b.must(json.Unmarshal([]byte(text), &s))
		if s.Period == nil || len(s.Days) == 0 || s.States[stats.Cold].Count != 2 {
			t.Errorf("%s: %s", key, text)
		}
		if strings.Contains(text, b.engine.URL) != isOperator || strings.Contains(text, "Tell whoever runs") == isOperator {
			t.Errorf("%s sees %s", key, text)
		}
	}
	for _, since := range []string{"", "7", "-1d", "soon", "2026-13-01", "2999-01-01"} {
		if resp, text := b.fetch("/stats?since="+since, "ka"); resp.StatusCode != http.StatusBadRequest || !strings.Contains(text, "7d") {
			t.Errorf("since=%s: %s %s", since, resp.Status, text)
		}
	}
}

func TestATenantIsNotToldWhereTheEngineIsThatFailedIt(t *testing.T) {
	b := newBench(t, countedReply, func(o *Options) { o.Keys = []Key{{Tenant: "a", Token: "ka"}, {Token: "root", Admin: true}} })
	b.post(chatPath, streamRequest, "X-Api-Key", "ka")
	b.engine.Close()
	address := b.engine.Listener.Addr().String()
	for _, key := range []string{"ka", "root"} { // the tenant's first request finds the engine gone, and the others find it marked down
		for _, path := range []string{chatPath, "/v1/messages", "/v1/embeddings"} {
			resp, text := b.post(path, streamRequest, "X-Api-Key", key)
			if resp.StatusCode < http.StatusBadGateway || strings.Contains(text, address) != (key == "root") || strings.Contains(text, "whoever runs") != (key == "ka") {
				t.Errorf("%s, with %s: %s %s", path, key, resp.Status, text)
			}
		}
	}
	if _, text := b.fetch("/stats", "ka"); strings.Contains(text, address) || !strings.Contains(text, "No engine can take the request") {
		t.Errorf("the tenant sees %s", text)
	}
	if _, text := b.fetch("/stats", "root"); strings.Contains(text, "whoever runs") {
		t.Errorf("the admin sees %s", text)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if !strings.Contains(b.log.String(), `tenant=a why="No engine can take the request (`+b.engine.URL) {
		t.Errorf("the log has %s", &b.log)
	}
}
