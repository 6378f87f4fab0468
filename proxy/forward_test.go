package proxy

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/openai"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/stats"
)

func TestRequestsAndRepliesPassUnchanged(t *testing.T) {
	const reply = `{"z":1, "choices":[],"usage":{"prompt_tokens":10,"prompt_tokens_details":{"cached_tokens":0}}}`
	b := newBench(t, answers(http.StatusOK, reply))
	body := `{ "zeta": {"b":1,"a":1e3}, "temperature": 0, "model":"m", "tools":[{"type":"function"}], "messages":[{"role":"assistant","content":null},
		{"role":"user","content":[{"type":"image_url","image_url":{"url":"data:image/png;base64,AA"}},{"type":"text","text":"\u00e9<>"}]}, 7]}`
	for _, path := range []string{chatPath, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/messages/count_tokens"} {
		if _, got := b.post(path, body); got != reply || b.lastReceived() != body {
			t.Errorf("%s: the engine got %s, and the client %s", path, b.lastReceived(), got)
		}
	}
	if got := len(b.stats().Recent); got != 4 {
		t.Errorf("%d requests were recorded, want the 4 that generate", got)
	}
}

func TestAnEnginesErrorArrivesUnchanged(t *testing.T) {
	const refusal = `{"object":"error","message":"too long","n_ctx":4}`
	for _, status := range []int{400, 404, 429, 500, 503} {
		b := newBench(t, answers(status, refusal))
		resp, got := b.post(chatPath, streamRequest, "Expect", "100-continue")
		if rec := b.latest(); resp.StatusCode != status || got != refusal || rec.Outcome != stats.Failed || len(b.received) != 1 {
			t.Errorf("%d became %d %s after %d tries, recorded as %s", status, resp.StatusCode, got, len(b.received), rec.Outcome)
		}
	}
}

func TestAnEngineWithoutAnAPIIsNamedInThatAPIsShape(t *testing.T) {
	b := newBench(t, http.NotFound)
	resp, got := b.post("/v1/messages", `{"messages":[]}`)
	if resp.StatusCode != http.StatusNotFound || gjson.Get(got, "error.type").Str != "not_found_error" || !strings.Contains(got, chatPath) {
		t.Errorf("got %d %s", resp.StatusCode, got)
	}
}

func gzipped(text string) string {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = w.Write([]byte(text))
	w.Close()
	return b.String()
}

func TestCompressedBodiesAndAByteOrderMarkReadLikePlainOnes(t *testing.T) {
	const body = `{"model":"m"}`
	b := newBench(t, answers(http.StatusOK, "{}"))
	encoder, _ := zstd.NewWriter(nil)
	for encoding, sent := range map[string]string{"gzip": gzipped(body), "ZSTD": string(encoder.EncodeAll([]byte(body), nil)), "identity": "\uFEFF" + body} {
		if resp, _ := b.post(chatPath, sent, "Content-Encoding", encoding); resp.StatusCode != http.StatusOK || b.lastReceived() != body {
			t.Errorf("%s: %d, and the engine got %q", encoding, resp.StatusCode, b.lastReceived())
		}
	}
}

func TestBadRequestsGetAnErrorInTheAPIsShapeAndNeverReachTheEngine(t *testing.T) {
	b := newBench(t, answers(http.StatusOK, "{}"), func(o *Options) { o.MaxBody, o.Routes = 64<<10, []string{"/v1/files/*"} })
	large := `{"prompt":"` + strings.Repeat("a", 64<<10) + `"}`
	for _, c := range []struct {
		name, path, body, encoding string
		status                     int
	}{
		{"malformed", chatPath, `{"model":`, "", 400},
		{"empty", chatPath, ``, "", 400},
		{"no object", chatPath, `[1]`, "", 400},
		{"trailing text", "/v1/messages", `{} x`, "", 400},
		{"deep", chatPath, `{"a":` + strings.Repeat("[", 300) + strings.Repeat("]", 300) + "}", "", 400},
		{"large", chatPath, large, "", 413},
		{"large once decompressed", "/v1/embeddings", gzipped(large), "gzip", 413},
		{"not gzip", chatPath, "{}", "gzip", 400},
		{"unknown encoding", chatPath, "{}", "br", 415},
		{"an engine's admin route", "/v1/load_lora_adapter", "{}", "", 404},
		{"an engine's slots", "/slots/0?action=erase", "{}", "", 404},
		{"out of a wildcard", "/v1/files/%2e%2e/load_lora_adapter", "{}", "", 404},
	} {
		resp, got := b.post(c.path, c.body, "Content-Encoding", c.encoding)
		anthropic := gjson.Get(got, "type").Str == "error"
		if resp.StatusCode != c.status || gjson.Get(got, "error.message").Str == "" || anthropic != (c.path == "/v1/messages") {
			t.Errorf("%s: got %d %s, want %d", c.name, resp.StatusCode, got, c.status)
		}
	}
	if got := b.lastReceived(); got != "" {
		t.Errorf("the engine got %.40s", got)
	}
	if resp, _ := b.post("/v1/files/a", "{}"); resp.StatusCode != http.StatusOK {
		t.Errorf("a route from the config gave %d", resp.StatusCode)
	}
}

func TestAnEngineThatIsDownGivesAnErrorThatNamesIt(t *testing.T) {
	b := newBench(t, answers(http.StatusOK, "{}"))
	b.post(chatPath, "{}")
	b.engine.Close()
	for range 2 { // before and after the proxy knows
		resp, got := b.post(chatPath, streamRequest)
		if status := resp.StatusCode; status != 502 && status != 503 || !strings.Contains(gjson.Get(got, "error.message").Str, b.engine.URL) {
			t.Errorf("got %d %s", status, got)
		}
	}
	for path, want := range map[string]int{"/healthz": 200, "/readyz": 503} {
		resp, err := b.client.Get(b.url + path)
		b.must(err)
		if resp.Body.Close(); resp.StatusCode != want {
			t.Errorf("%s gave %d, want %d", path, resp.StatusCode, want)
		}
	}
}

func TestModelNamesAreMappedForTheEngineOnly(t *testing.T) {
	b := newBench(t, answers(http.StatusOK, "{}"), func(o *Options) { o.Backends[0].Models = map[string]string{"fast": "small", "*": "large"} })
	for sent, want := range map[string]string{"fast": "small", "stray": "large", "m": "m"} {
		b.post(chatPath, `{"model":"`+sent+`","a":0}`)
		if got := b.lastReceived(); got != `{"model":"`+want+`","a":0}` || b.latest().Model != sent {
			t.Errorf("%s: the engine got %s", sent, got)
		}
	}
}

func TestAClientCannotSpeakToAPluginOrCallAdminRoutesFromAWebPage(t *testing.T) {
	b := newBench(t, func(_ http.ResponseWriter, r *http.Request) {
		if got := r.Header.Get("X-Rekindle-Salt"); got != "" || r.Header.Get("X-Custom") != "kept" {
			t.Errorf("the engine got the headers %v", r.Header)
		}
	})
	b.post(chatPath, "{}", "X-Rekindle-Salt", "another's", "X-Custom", "kept")
	if resp, _ := b.post("/admin/cache/purge", "", "Origin", "http://example.test"); resp.StatusCode != http.StatusForbidden {
		t.Errorf("a page's request gave %d", resp.StatusCode)
	}
}

func TestAClientThatSendsAllBeforeReadingStillGetsIts413(t *testing.T) {
	b := newBench(t, answers(http.StatusOK, "{}"), func(o *Options) { o.MaxBody = 1 << 10 })
	conn, err := net.Dial("tcp", strings.TrimPrefix(b.url, "http://"))
	b.must(err)
	defer conn.Close()
	const size = 12 << 20 // more than the sockets hold
	_, err = fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s", chatPath, size, make([]byte, size))
	b.must(err)
	if status, _ := bufio.NewReader(conn).ReadString('\n'); !strings.Contains(status, "413") {
		t.Errorf("got %q", status)
	}
}

func TestARequestWaitsWhileAnEngineThatAnswersIsBeingIdentified(t *testing.T) {
	slow := openai.Engine
	slow.Detect = func(context.Context, backend.Env) bool {
		time.Sleep(pool.ProbePatience + 200*time.Millisecond)
		return true
	}
	b := newBench(t, answers(http.StatusOK, "{}"), func(o *Options) { o.Engines = []backend.Engine{slow} })
	if resp, got := b.post(chatPath, "{}"); resp.StatusCode != http.StatusOK {
		t.Errorf("got %d %s", resp.StatusCode, got)
	}
}

func TestAMistypedPurgeParameterPurgesNothing(t *testing.T) {
	b := newBench(t, answers(http.StatusOK, "{}"))
	for query, want := range map[string]int{"?tenants=a": 400, "?tenant=a&x": 400, "?%zz": 400, "?tenant=a": 200} {
		if resp, got := b.post("/admin/cache/purge"+query, ""); resp.StatusCode != want {
			t.Errorf("%s gave %d %s", query, resp.StatusCode, got)
		}
	}
}
