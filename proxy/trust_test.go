package proxy

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

// from serves a request as if it came from peer. header holds names and values in turn.
func (b *bench) from(peer, method, url, body string, header ...string) (int, string) {
	r := httptest.NewRequestWithContext(b.Context(), method, url, strings.NewReader(body))
	r.RemoteAddr = peer + ":50000"
	for i := 0; i < len(header); i += 2 {
		r.Header.Set(header[i], header[i+1])
	}
	w := httptest.NewRecorder()
	b.proxy.ServeHTTP(w, r)
	return w.Code, w.Body.String()
}

func TestWithoutAKeyOnlyThisMachineReadsTextOrIsAnAdmin(t *testing.T) {
	const (
		nothing = iota
		figures
		everything
	)
	b := newBench(t, answers(http.StatusBadRequest, `{"error":{"message":"cannot parse hunter2"}}`))
	b.post(chatPath, streamRequest)
	for _, c := range []struct {
		peer, host string
		header     []string
		gets       int
	}{
		{"127.0.0.1", "127.0.0.1:8080", nil, everything},
		{"[::1]", "[::1]:8080", nil, everything},
		{"127.0.0.1", "LocalHost", nil, everything},
		{"192.0.2.7", "localhost:8080", nil, figures},
		{"192.0.2.7", "llm.example.test", nil, figures},
		{"127.0.0.1", "host.docker.internal:8080", nil, figures},
		{"127.0.0.1", "localhost:8080", []string{"X-Real-IP", "192.0.2.7"}, figures},
		{"127.0.0.1", "localhost:8080", []string{"X-Forwarded-For", ""}, figures},
		{"127.0.0.1", "localhost:8080", []string{"X-Forwarded-Port", "443"}, figures},
		{"127.0.0.1", "localhost:8080", []string{"X-Cluster-Client-IP", "192.0.2.7"}, figures},
		{"127.0.0.1", "localhost:8080", []string{"X-Envoy-External-Address", "192.0.2.7"}, figures},
		{"127.0.0.1", "localhost:8080", []string{"User-Agent", "Mozilla/5.0 PowerShell/7"}, everything},
		{"127.0.0.1", "localhost:8080", []string{"Via", "1.1 gateway"}, figures},
		{"127.0.0.1", "localhost:8080", []string{"Origin", "http://localhost:3000"}, figures},
		{"127.0.0.1", "page.test:8080", nil, nothing},
		{"127.0.0.1", "localhost.page.test:8080", nil, nothing},
		{"127.0.0.1", "127.0.0.1.page.test.:8080", []string{"X-Forwarded-For", "192.0.2.7"}, nothing},
	} {
		for _, prefix := range []string{"", ownPrefix} {
			base := "http://" + c.host + prefix
			for _, path := range []string{"/stats", "/stats/stored", "/metrics"} {
				status, text := b.from(c.peer, http.MethodGet, base+path, "", c.header...)
				if (status == http.StatusOK) != (c.gets >= figures) || strings.Contains(text, "hunter2") != (c.gets == everything && path == "/stats") {
					t.Errorf("%+v: %s gave %d %s", c, prefix+path, status, text)
				}
			}
			if status, _ := b.from(c.peer, http.MethodPost, base+"/admin/cache/ls", "", c.header...); (status == http.StatusOK) != (c.gets == everything) {
				t.Errorf("%+v: %s/admin gave %d", c, prefix, status)
			}
		}
	}
}

func TestAKeyCountsUnderAnyName(t *testing.T) {
	b := newBench(t, answers(http.StatusBadRequest, `{"error":{"message":"cannot parse hunter2"}}`), func(o *Options) { o.Keys = testKeys })
	b.post(chatPath, streamRequest, as("ant")...)
	for who, want := range map[string]bool{"ant": true, "admin": true, "bee": false} {
		status, text := b.from("127.0.0.1", http.MethodGet, "http://llm.example.test/stats", "", as(who)...)
		if status != http.StatusOK || strings.Contains(text, "hunter2") != want {
			t.Errorf("%s got %d %s", who, status, text)
		}
	}
}

func TestAWebPageStartsAnEngineOnlyIfItIsListed(t *testing.T) {
	const here, ask = "http://localhost:8080", `{"model":"a","messages":[]}`
	for _, origins := range [][]string{nil, {friend}} {
		b := benchOf(t, onOnePort(t, "a"), func(o *Options) { o.CORSOrigins = origins })
		for _, page := range [][]string{
			{http.MethodPost, here + chatPath, "Origin", stranger, "Content-Type", "text/plain"},
			{http.MethodPost, here + "/v1/embeddings", "Origin", "null"},
			{http.MethodPost, "http://page.test:8080" + chatPath, "Origin", "http://page.test:8080"},
			{http.MethodGet, here + "/props?model=a", "Sec-Fetch-Site", "cross-site"},
			{http.MethodGet, "http://page.test:8080/props?model=a"},
			{http.MethodGet, "http://0.0.0.0:8080/props?model=a", "User-Agent", "Mozilla/5.0"},
			{http.MethodGet, "http://laptop.local:8080/v1/embeddings?model=a", "User-Agent", "Mozilla/5.0"},
		} {
			status, text := b.from("127.0.0.1", page[0], page[1], ask, page[2:]...)
			if status != http.StatusForbidden || !strings.Contains(text, "cors_origins") || b.states() != "stopped" {
				t.Errorf("cors_origins %v: %q got %d %s, and the engine is %s", origins, page, status, text, b.states())
			}
		}
		for _, origin := range append(origins, here, "vscode-webview://1") {
			if status, text := b.from("127.0.0.1", http.MethodPost, here+chatPath, ask, "Origin", origin); status != http.StatusOK {
				t.Errorf("cors_origins %v: %s got %d %s", origins, origin, status, text)
			}
		}
		// A running engine decides for itself, unless the config does.
		if status, _ := b.from("127.0.0.1", http.MethodPost, here+chatPath, ask, "Origin", stranger); (status == http.StatusOK) != (origins == nil) {
			t.Errorf("cors_origins %v: a page got %d from a running engine", origins, status)
		}
	}
}

func TestRekindlesOwnPagesAreUnderItsPrefixAndNothingElseIs(t *testing.T) {
	b := newBench(t, answers(http.StatusOK, "{}"), func(o *Options) { o.Routes = []string{"/*"} })
	for _, path := range []string{"/", "/dashboard/main.js", "/healthz"} {
		_, want := b.read(path)
		if status, got := b.read(ownPrefix + path); status != http.StatusOK || got != want {
			t.Errorf("%s gave %d %.80s", ownPrefix+path, status, got)
		}
	}
	if _, page := b.read(ownPrefix); !strings.Contains(page, "dashboard/main.js") {
		t.Errorf("without its slash, the prefix gave %.80s", page)
	}
	if resp, _ := b.post(ownPrefix+"/errand", "[1]"); resp.StatusCode != http.StatusNotFound || b.lastReceived() != "" {
		t.Errorf("a plugin's route gave %d", resp.StatusCode)
	}
}
