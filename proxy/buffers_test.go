package proxy

import (
	"context"
	"net/http"
	"strings"
	"testing"

	"rekindle/backend"
	"rekindle/backend/openai"
)

// hoarder keeps each body, as an adapter does that saves after the reply.
type hoarder struct {
	backend.Adapter
	bodies chan []byte
}

func (h hoarder) Begin(_ context.Context, req backend.Request) (backend.Admission, error) {
	h.bodies <- req.Body
	return backend.Admission{ActiveRequest: backend.PlainRequest{}, Body: req.Body}, nil
}

func longRequest(i int) string {
	return `{"model":"m","messages":[{"content":"` + strings.Repeat(string(rune('a'+i)), 3*minPooled/2-i) + `"}]}`
}

func TestABodyThatAnAdapterKeepsIsNotReused(t *testing.T) {
	const requests = 20
	bodies, engine := make(chan []byte, requests), openai.Engine
	engine.New = func(env backend.Env) backend.Adapter { return hoarder{openai.Engine.New(env), bodies} }
	b := newBench(t, answers(http.StatusOK, "{}"), func(o *Options) { o.Engines = []backend.Engine{engine} })
	for i := range requests {
		b.post(chatPath, longRequest(i))
	}
	for i := range requests {
		if string(<-bodies) != longRequest(i) {
			t.Fatalf("body %d has changed", i)
		}
	}
}

func TestReusedMemoryCarriesNothingIntoTheNextRequest(t *testing.T) {
	b := newBench(t, answers(http.StatusOK, "{}"))
	for i := range 20 {
		if b.post(chatPath, longRequest(i)); b.lastReceived() != longRequest(i) {
			t.Fatalf("the engine got another body %d", i)
		}
	}
}
