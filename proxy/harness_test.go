package proxy

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"rekindle/backend"
	"rekindle/backend/openai"
	"rekindle/cache"
	"rekindle/proxy/stats"
)

func TestMain(m *testing.M) {
	if len(os.Args) == 4 && os.Args[1] == "engine" {
		runFakeEngine(os.Args[2], os.Args[3])
	}
	goleak.VerifyTestMain(m)
}

const chatPath = "/v1/chat/completions"

// bench is a proxy in front of a fake engine.
type bench struct {
	*testing.T
	url    string
	engine *httptest.Server
	proxy  *Proxy
	client *http.Client

	mu       sync.Mutex
	log      bytes.Buffer
	received []string // the bodies that reached the engine
}

func (b *bench) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.log.Write(line)
}

// newBench has reply answer every POST that reaches the engine.
func newBench(t *testing.T, reply http.HandlerFunc, edits ...func(*Options)) *bench {
	b := &bench{T: t, client: &http.Client{Transport: &http.Transport{}}}
	b.engine = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			fmt.Fprint(w, `{"data":[{"id":"m"}]}`)
			return
		}
		body, _ := io.ReadAll(r.Body)
		b.mu.Lock()
		b.received = append(b.received, string(body))
		b.mu.Unlock()
		r.Body = io.NopCloser(bytes.NewReader(body))
		reply(w, r)
	}))
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: 16 << 20})
	b.must(err)
	opts := Options{
		Store: store, Engines: []backend.Engine{openai.Engine}, Backends: []backend.Config{{URL: b.engine.URL}},
		Log: slog.New(slog.NewTextHandler(b, nil)),
	}
	for _, edit := range edits {
		edit(&opts)
	}
	// The fake engines have no cache to keep apart, and a proof would count among their requests.
	for i := range opts.Backends {
		opts.Backends[i].TenantsShareCache = len(newKeyring(opts.Keys, "").tenants().Names) > 1
	}
	b.proxy = New(opts)
	front := httptest.NewServer(b.proxy)
	b.url = front.URL
	t.Cleanup(func() {
		b.client.CloseIdleConnections()
		front.Close()
		b.proxy.Close(context.Background())
		b.must(store.Close())
		b.engine.Close()
	})
	return b
}

func (b *bench) must(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

// open sends a request; header holds names and values in turn.
func (b *bench) open(ctx context.Context, path, body string, header ...string) *http.Response {
	b.Helper()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, b.url+path, strings.NewReader(body))
	b.must(err)
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	resp, err := b.client.Do(req)
	b.must(err)
	b.Cleanup(func() { resp.Body.Close() })
	return resp
}

func (b *bench) post(path, body string, header ...string) (*http.Response, string) {
	b.Helper()
	resp := b.open(b.Context(), path, body, header...)
	text, err := io.ReadAll(resp.Body)
	b.must(err)
	return resp, string(text)
}

func (b *bench) lastReceived() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.received) == 0 {
		return ""
	}
	return b.received[len(b.received)-1]
}

func (b *bench) stats() (s Stats) {
	b.Helper()
	resp, err := b.client.Get(b.url + "/stats")
	b.must(err)
	defer resp.Body.Close()
	b.must(json.NewDecoder(resp.Body).Decode(&s))
	return s
}

// latest waits for the first record: that of a broken or cancelled request may trail its connection.
func (b *bench) latest() stats.Request {
	b.Helper()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if recent := b.stats().Recent; len(recent) > 0 {
			return recent[0]
		}
	}
	b.Fatal("no request was recorded")
	return stats.Request{}
}

func emit(w http.ResponseWriter, text string) {
	w.Header().Set("Content-Type", "text/event-stream")
	fmt.Fprint(w, text)
	w.(http.Flusher).Flush()
}

func streams(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { emit(w, text) }
}

func answers(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		fmt.Fprint(w, body)
	}
}

const (
	streamRequest = `{"model":"m","stream":true,"messages":[{"role":"user","content":"a secret question"}]}`
	roleEvent     = `data: {"choices":[{"delta":{"role":"assistant","content":""}}]}` + "\n\n"
	tokenEvent    = `data: {"choices":[{"delta":{"content":"hi"},"finish_reason":null}]}` + "\n\n"
	finishEvent   = `data: {"choices":[{"delta":{},"finish_reason":"stop"}]}` + "\n\n"
	usageEvent    = `data: {"choices":[],"usage":{"prompt_tokens":1000,"completion_tokens":2,"prompt_tokens_details":{"cached_tokens":900}}}` + "\n\n"
	doneEvent     = "data: [DONE]\n\n"
)
