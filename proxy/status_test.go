package proxy

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"rekindle/proxy/dashboard"
	"rekindle/proxy/wire"
)

func (b *bench) fetch(path, key string) (*http.Response, string) {
	b.Helper()
	req, err := http.NewRequest(http.MethodGet, b.url+path, nil)
	b.must(err)
	req.Header.Set("X-Api-Key", key)
	resp, err := b.client.Do(req)
	b.must(err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	b.must(err)
	return resp, string(text)
}

func (b *bench) scrape(key string, wants ...string) string {
	b.Helper()
	_, text := b.fetch("/metrics", key)
	if problems, err := promlint.New(strings.NewReader(text)).Lint(); err != nil || len(problems) > 0 {
		b.Errorf("/metrics: %v %v", problems, err)
	}
	for _, want := range wants {
		if !strings.Contains(text, want+"\n") {
			b.Errorf("/metrics lacks %s:\n%s", want, text)
		}
	}
	return text
}

func withModel(model string) string {
	quoted, _ := json.Marshal(model)
	return strings.Replace(streamRequest, `"m"`, string(quoted), 1)
}

var countedReply = streams(tokenEvent + tokenEvent + finishEvent + usageEvent + doneEvent)

func TestMetricsCountWhatStatsDo(t *testing.T) {
	b := newBench(t, countedReply)
	b.post(chatPath, streamRequest)
	b.post(chatPath, streamRequest)
	b.post(chatPath, "not JSON")
	b.scrape("",
		`gen_ai_server_time_to_first_token_seconds_count{gen_ai_request_model="m",state="prefix",tenant=""} 2`,
		`gen_ai_server_request_duration_seconds_count{gen_ai_request_model="(other)",outcome="failed",tenant=""} 1`,
		`rekindle_requests_total{api="/v1/chat/completions",gen_ai_request_model="m",outcome="ok",source="memory",state="prefix",tenant=""} 2`,
		`rekindle_tokens_total{gen_ai_request_model="m",kind="cached",tenant=""} 1800`,
		`rekindle_miss_tokens_total{cause="new_prompt",gen_ai_request_model="m",pattern="",tenant=""} 100`,
		`rekindle_backend_up{backend="`+b.engine.URL+`"} 1`, "rekindle_cache_errors_total 0")
}

func TestModelNamesStayTextAndBoundedInMetricsAndTheLog(t *testing.T) {
	b := newBench(t, countedReply)
	b.post(chatPath, withModel("x\"} 1\nforged 1\\\x1b[2J"))
	for i := range 150 {
		b.post(chatPath, withModel(fmt.Sprint("m", i)))
	}
	text := b.scrape("", `gen_ai_server_time_to_first_token_seconds_count{gen_ai_request_model="(other)",state="prefix",tenant=""} 87`)
	b.mu.Lock()
	defer b.mu.Unlock()
	if log := b.log.String(); strings.Contains(text+log, "\nforged") || strings.Contains(log, "\x1b") || !strings.Contains(text, `x\"} 1\nforged`) {
		t.Errorf("a name broke out:\n%s\n%s", text, log)
	}
}

func TestATenantsMetricsAreItsOwnAndOnlyThePageNeedsNoKey(t *testing.T) {
	b := newBench(t, countedReply, func(o *Options) {
		o.Keys = []Key{{Tenant: "a", Token: "ka"}, {Tenant: "b", Token: "kb"}, {Token: "root", Admin: true}}
	})
	b.post(chatPath, withModel("of-a"), "X-Api-Key", "ka")
	b.post(chatPath, withModel("of-b"), "X-Api-Key", "kb")
	const ofA, ofB = `{gen_ai_request_model="of-a",kind="prompt",tenant="a"} 1000`, `{gen_ai_request_model="of-b",kind="prompt",tenant="b"} 1000`
	b.scrape("root", ofA, ofB)
	own := b.scrape("ka", ofA)
	for _, secret := range []string{"of-b", `"b"`, "rekindle_backend", "go_goroutines", "rekindle_cache_written"} {
		if strings.Contains(own, secret) {
			t.Errorf("tenant a is shown %s", secret)
		}
	}
	b.post("/admin/cache/purge?tenant=b", "", "X-Api-Key", "root")
	if strings.Contains(b.scrape("root", ofA), "of-b") {
		t.Error("a purged tenant is still shown")
	}
	if resp, _ := b.fetch("/metrics", ""); resp.StatusCode != http.StatusUnauthorized {
		t.Errorf("/metrics without a key: %s", resp.Status)
	}
	for path := range dashboard.Routes {
		resp, text := b.fetch(path, "")
		if resp.StatusCode != http.StatusOK || text == "" || !strings.HasPrefix(resp.Header.Get("Content-Security-Policy"), "default-src 'none'") {
			t.Errorf("%s: %s, %v", path, resp.Status, resp.Header)
		}
	}
}

func TestStabilisersReachTheEngineOnInferenceAndCountingRoutesAlike(t *testing.T) {
	const body = `{"model":"m","system":"x-anthropic-billing-header: cch=1;\nBe brief.","messages":[]}`
	for want, stabilise := range map[string]wire.Stabilisers{body: {}, `{"model":"m","system":"Be brief.","messages":[]}`: {DropBillingHeader: true}} {
		b := newBench(t, answers(http.StatusOK, "{}"), func(o *Options) { o.Stabilise = stabilise })
		for _, path := range []string{"/v1/messages?beta=true", "/v1/messages/count_tokens?beta=true"} {
			if b.post(path, body); b.lastReceived() != want {
				t.Errorf("%s: the engine got %s, want %s", path, b.lastReceived(), want)
			}
		}
	}
}
