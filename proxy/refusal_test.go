package proxy

import (
	"context"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/openai"
)

// admitting is a plain adapter with another Begin.
type admitting struct {
	backend.Adapter
	begin func(backend.Request) (backend.Admission, error)
}

func (a admitting) Begin(_ context.Context, req backend.Request) (backend.Admission, error) {
	return a.begin(req)
}

func withBegin(begin func(backend.Request) (backend.Admission, error)) func(*Options) {
	engine := openai.Engine
	engine.New = func(env backend.Env) backend.Adapter { return admitting{openai.Engine.New(env), begin} }
	return func(o *Options) { o.Engines = []backend.Engine{engine} }
}

var cannotIsolate = backend.Refusal{Status: http.StatusConflict, Message: "It cannot be isolated."}

func TestARefusalIsAnsweredInTheCallersFormatAndLeavesTheEngineUp(t *testing.T) {
	var asked atomic.Int32
	b := newBench(t, answers(http.StatusOK, "{}"), withBegin(func(backend.Request) (backend.Admission, error) {
		asked.Add(1)
		return backend.Admission{}, cannotIsolate
	}))
	resp, body := b.post("/v1/messages", `{"model":"m","messages":[]}`)
	if resp.StatusCode != cannotIsolate.Status || gjson.Get(body, "type").Str != "error" || gjson.Get(body, "error.message").Str != cannotIsolate.Message {
		t.Errorf("the client got %d %s", resp.StatusCode, body)
	}
	if up := b.stats().Backends[0].Up; !up || asked.Load() != 1 || b.lastReceived() != "" {
		t.Errorf("up: %t, asked %d times, and the engine got %q", up, asked.Load(), b.lastReceived())
	}
}

func TestARefusedRequestGoesToAnotherReplica(t *testing.T) {
	other := httptest.NewServer(answers(http.StatusOK, `{"data":[{"id":"m"}]}`))
	t.Cleanup(other.Close)
	var asked atomic.Int32
	b := newBench(t, answers(http.StatusOK, "{}"), withBegin(func(req backend.Request) (backend.Admission, error) {
		if asked.Add(1) == 1 {
			return backend.Admission{}, cannotIsolate
		}
		return backend.Admission{ActiveRequest: backend.PlainRequest{}, Body: req.Body}, nil
	}), func(o *Options) { o.Backends = append(o.Backends, backend.Config{URL: other.URL}) })
	for _, r := range b.proxy.pool.All() {
		r.Probe(t.Context())
	}
	if resp, body := b.post(chatPath, `{"model":"m","messages":[]}`); resp.StatusCode != http.StatusOK || asked.Load() != 2 {
		t.Errorf("after %d attempts the client got %d %s", asked.Load(), resp.StatusCode, body)
	}
}
