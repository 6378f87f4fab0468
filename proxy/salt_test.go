package proxy

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
)

const chatReply = `{"choices":[{"message":{"role":"assistant","content":"hi"},"finish_reason":"stop"}]}`

func TestAnOnlyTenantIsServedByAServerThatRefusesItsSalt(t *testing.T) {
	b := newBench(t, func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); gjson.GetBytes(body, "cache_salt").Exists() {
			answers(http.StatusBadRequest, `{"error":{"message":"Unrecognized request argument: cache_salt"}}`)(w, r)
			return
		}
		answers(http.StatusOK, chatReply)(w, r)
	}, func(o *Options) { o.Keys = testKeys[:1] })
	for body, want := range map[string]int{`{"model":"m","messages":[]}`: http.StatusOK, `{"model":"m","messages":[],"cache_salt":"mine"}`: http.StatusBadRequest} {
		if resp, reply := b.post(chatPath, body, as("ant")...); resp.StatusCode != want {
			t.Errorf("%s got %d %s", body, resp.StatusCode, reply)
		}
	}
}

func TestOnlyTheTenantThatMayNotUseARouteIsTranslated(t *testing.T) {
	paths := make(chan string, 8)
	b := newBench(t, func(w http.ResponseWriter, r *http.Request) {
		paths <- r.URL.Path
		answers(http.StatusOK, chatReply)(w, r)
	}, func(o *Options) { o.Keys = testKeys }, withBegin(func(req backend.Request) (backend.Admission, error) {
		if req.Tenant == "bee" && req.Path != chatPath {
			return backend.Admission{}, backend.ErrOnlyAsChat
		}
		return backend.Admission{ActiveRequest: backend.PlainRequest{}, Body: req.Body}, nil
	}))
	for _, c := range [][2]string{{"bee", chatPath}, {"ant", "/v1/messages"}} {
		resp, reply := b.post("/v1/messages", `{"model":"m","max_tokens":1,"messages":[{"role":"user","content":"hi"}]}`, as(c[0])...)
		if resp.StatusCode != http.StatusOK || len(paths) != 1 {
			t.Fatalf("%s got %d %s after %d calls", c[0], resp.StatusCode, reply, len(paths))
		}
		if got := <-paths; got != c[1] {
			t.Errorf("%s was sent to %s", c[0], got)
		}
	}
}

func TestNoEncodingOfABodyKeepsATenantsOwnSaltInIt(t *testing.T) {
	b := newBench(t, answers(http.StatusOK, "{}"), func(o *Options) { o.Keys = testKeys })
	const body = `{"model":"m","input":"a","cache_salt":"forged"}`
	if resp, _ := b.post("/v1/embeddings", "\uFEFF"+body, as("ant")...); resp.StatusCode != http.StatusOK || strings.Contains(b.lastReceived(), "forged") {
		t.Errorf("with a byte order mark: %d, and the engine got %s", resp.StatusCode, b.lastReceived())
	}
	utf16 := strings.Join(strings.Split(body, ""), "\x00") + "\x00"
	if resp, _ := b.post("/v1/embeddings", utf16, as("ant")...); resp.StatusCode != http.StatusBadRequest {
		t.Errorf("in UTF-16: %d", resp.StatusCode)
	}
}
