package run

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"

	"rekindle/backend"
)

// echoing returns a server that says who it is and what it got.
func echoing(t *testing.T, name string) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if name == "host" && string(body) == "crash" {
			panic(http.ErrAbortHandler)
		} else if name == "host" && string(body) == "stranger" {
			w.WriteHeader(http.StatusMisdirectedRequest)
		}
		fmt.Fprint(w, strings.Join(strings.Fields(fmt.Sprintf("%s %s %s %s%s %s", name, r.RequestURI, body, r.Header.Get(peerHeader), r.Header.Get("X-Rekindle-Ticket"), r.Header.Get("X-Forwarded-For"))), " "))
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func TestTheFrontGivesEachRequestToWhoeverMayHaveIt(t *testing.T) {
	closed := func(_, path string) *backend.Refusal {
		return map[string]*backend.Refusal{"/closed": {Status: http.StatusNotImplemented}}[path]
	}
	f := newFront(&backend.Relocation{Keys: []string{"key"}, Prefix: "/p", Closed: closed}, echoing(t, "engine"))
	f.host.Store(backend.NewClient(echoing(t, "host")+"/secret", ""))
	close(f.settled)
	for _, c := range []struct{ method, target, key, body, want string }{
		{"POST", "/p/v1/completions?a=%2F;b", "key", "text", "host /secret/v1/completions?a=%2F;b text client:1 origin"},
		{"POST", "/p/v1/completions", "wrong", "text", "engine /p/v1/completions text origin"},
		{"POST", "/p/v1/completions", "key", "crash", "engine /p/v1/completions crash origin"},
		{"POST", "/p/v1/completions", "key", "stranger", "engine /p/v1/completions stranger origin"},
		{"GET", "/p/a%2Fb", "key", "", "engine /p/a%2Fb origin"},
		{"GET", "/metrics", "key", "", "engine /metrics origin"},
		{"POST", "/p//x/../%63losed", "key", "", `{"error":{"code":501`},
		{"GET", "/rekindle/", "", "", "host /secret/rekindle/ client:1 origin"},
		{"GET", "/rekindle/stats", "", "", `{"error":{"code":401`},
		{"POST", "/rekindle/admin/cache/purge", "", "", `{"error":{"code":401`},
		{"GET", "/v1/responses/..%2F..%2Frekindle", "", "", "404"},
	} {
		r, w := httptest.NewRequest(c.method, c.target, strings.NewReader(c.body)), httptest.NewRecorder()
		r.RemoteAddr = "client:1"
		r.Header = http.Header{"X-Api-Key": {c.key}, peerHeader: {"127.0.0.1:1"}, "X-Rekindle-Ticket": {"forged"}, "X-Forwarded-For": {"origin"}}
		if f.ServeHTTP(w, r); !strings.HasPrefix(w.Body.String(), c.want) {
			t.Errorf("%s %s with %q: got %q, want %q", c.method, c.target, c.key, w.Body, c.want)
		}
	}
}

// Go's server closes a request's body once the reply begins, and a read after that would cut the engine's stream.
func TestAWholeBodyIsNotReadAgain(t *testing.T) {
	engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }))
	defer engine.Close()
	r := httptest.NewRequest(http.MethodPost, "/api/chat", io.MultiReader(strings.NewReader("{}"), iotest.ErrReader(http.ErrBodyReadAfterClose)))
	r.ContentLength = 2
	w, client := httptest.NewRecorder(), backend.NewClient(engine.URL, "")
	defer client.Close()
	if err := relay(w, r, client, r.URL.Path, ""); err != nil || w.Body.String() != "{}" {
		t.Errorf("got %q, %v", w.Body, err)
	}
}
