package proxy

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"rekindle/backend"
	"rekindle/proxy/internal/pool"
)

const friend, stranger = "http://app.test", "http://other.test"

// newCORSBench has keys, and an engine that lets pages of one origin call it. A stream waits for prefilled to close.
func newCORSBench(t *testing.T, prefilled chan struct{}, origins ...string) (*bench, *httptest.Server) {
	engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Origin") == friend {
			w.Header().Set("Access-Control-Allow-Origin", friend)
			w.Header().Set("Access-Control-Allow-Headers", r.Header.Get("Access-Control-Request-Headers"))
		}
		if r.Method == http.MethodPost {
			<-prefilled
			emit(w, wholeStream)
			return
		}
		fmt.Fprint(w, `{"data":[{"id":"m"}]}`)
	}))
	t.Cleanup(engine.Close)
	b := newBench(t, nil, func(o *Options) {
		o.Backends = []backend.Config{{URL: engine.URL, Models: map[string]string{"*": "m"}}}
		o.Keys, o.KeepAlive, o.CORSOrigins = []Key{{Token: "k", Admin: true}}, 10*time.Millisecond, origins
	})
	b.proxy.pool.Probe(t.Context(), time.Minute)
	return b, engine
}

// fromPage sends what a browser would: no key with a preflight.
func (b *bench) fromPage(origin, method, path, key string) *http.Response {
	b.Helper()
	req, err := http.NewRequestWithContext(b.Context(), method, b.url+path, strings.NewReader(streamRequest))
	b.must(err)
	req.Header.Set("Origin", origin)
	if method == http.MethodOptions {
		req.Header.Set("Access-Control-Request-Method", http.MethodPost)
		req.Header.Set("Access-Control-Request-Headers", "authorization")
	} else {
		req.Header.Set("Authorization", "Bearer "+key)
	}
	resp, err := b.client.Do(req)
	b.must(err)
	b.Cleanup(func() { resp.Body.Close() })
	return resp
}

func readableBy(resp *http.Response) string {
	return strings.Join(resp.Header.Values("Access-Control-Allow-Origin"), ",")
}

func TestPagesMayCallTheAPIAsTheEngineOrTheConfigSays(t *testing.T) {
	for allowed, origins := range map[string][]string{friend: nil, stranger: {stranger}} {
		prefilled := make(chan struct{})
		b, _ := newCORSBench(t, prefilled, origins...)
		check := func(method, path, key string, status int) {
			t.Helper()
			for _, origin := range []string{friend, stranger} {
				resp := b.fromPage(origin, method, path, key)
				if got := readableBy(resp); resp.StatusCode != status || (got != "") != (origin == allowed) || got != "" && got != origin {
					t.Errorf("cors_origins %v: %s %s from %s got %d, readable by %q", origins, method, path, origin, resp.StatusCode, got)
				}
			}
		}
		for _, path := range []string{chatPath, "/chat/completions", "/v1/models", "/v1/embeddings", "/v1/responses/resp_1"} {
			check(http.MethodOptions, path, "", http.StatusNoContent)
		}
		if got := b.fromPage(allowed, http.MethodOptions, chatPath, "").Header.Get("Access-Control-Allow-Headers"); got != "authorization" {
			t.Errorf("the preflight allows the headers %q", got)
		}
		check(http.MethodGet, "/v1/models", "k", http.StatusOK)
		check(http.MethodPost, chatPath, "wrong", http.StatusUnauthorized)
		check(http.MethodPost, chatPath, "k", http.StatusOK) // begun by a keep-alive
		close(prefilled)
		check(http.MethodPost, "/v1/embeddings", "k", http.StatusOK) // the engine's own reply
	}
}

func TestAPreflightWaitsForABusyEngineAndItsAnswerIsRememberedWhole(t *testing.T) {
	engine := newMember(t, "m")
	engine.does(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Access-Control-Allow-Origin", friend)
		w.Header().Set("Access-Control-Allow-Headers", r.Header.Get("Access-Control-Request-Headers"))
	})
	b := newFleet(t, configsOf(0, engine, newMember(t, "refuses every origin")))
	wantAllowed := func(b *bench) {
		t.Helper()
		if resp := b.fromPage(friend, http.MethodOptions, chatPath, ""); readableBy(resp) != friend || resp.Header.Get("Access-Control-Allow-Headers") != "authorization" {
			t.Errorf("got %d %v", resp.StatusCode, resp.Header)
		}
	}
	wantAllowed(b)
	b = newFleet(t, configsOf(0, engine))
	time.AfterFunc(pool.ProbePatience+time.Second/2, engine.freeze(t))
	wantAllowed(b)
	b.fromPage(friend, http.MethodGet, "/v1/models", "")
	engine.Close()
	wantAllowed(b)
}

func TestAPageCanReadWhyItsEngineIsDown(t *testing.T) {
	b, engine := newCORSBench(t, nil)
	b.fromPage(friend, http.MethodOptions, chatPath, "")
	engine.Close()
	b.proxy.pool.Probe(t.Context(), time.Minute)
	if resp := b.fromPage(friend, http.MethodGet, "/v1/models", "k"); resp.StatusCode != http.StatusServiceUnavailable || readableBy(resp) != friend {
		t.Errorf("got %d, readable by %q", resp.StatusCode, readableBy(resp))
	}
}

func TestNoOtherOriginMayUseRekindlesOwnRoutes(t *testing.T) {
	for _, origins := range [][]string{nil, {"*"}} {
		b, _ := newCORSBench(t, nil, origins...)
		for path, method := range map[string]string{"/stats": http.MethodGet, "/metrics": http.MethodGet, "/admin/cache/ls": http.MethodPost} {
			for _, method := range []string{method, http.MethodOptions} {
				if got := readableBy(b.fromPage(friend, method, path, "k")); got != "" {
					t.Errorf("%s %s is readable by %q", method, path, got)
				}
			}
		}
	}
}
