package openai

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"rekindle/backend"
	"rekindle/cache"
)

func TestAServerThatWantsAKeyIsNotTakenForOneThatCannotSave(t *testing.T) {
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: 1 << 30})
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	const chat = "/v1/chat/completions"
	for _, c := range []struct {
		closed    []string
		key, want string
	}{
		{[]string{"/metrics", chat}, "", "set api_key in"},   // as llama.cpp does
		{[]string{"/v1/models", chat}, "", "set api_key in"}, // as vLLM and vllm-mlx do
		{[]string{"/v1/models", chat}, "wrong", "refuses the backend's api_key"},
		{[]string{"/v1/models", chat}, "right", "cannot hand its KV over"},
		{[]string{"/metrics"}, "", "cannot hand its KV over"},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if slices.Contains(c.closed, r.URL.Path) && r.Header.Get("Authorization") != "Bearer right" {
				w.WriteHeader(http.StatusUnauthorized)
			}
		}))
		a := Engine.New(backend.Env{Client: backend.NewClient(server.URL, c.key), Store: store, Log: slog.New(slog.DiscardHandler)})
		if _, err := a.Identify(t.Context()); err != nil || !strings.Contains(a.WhyNotSaving(), c.want) {
			t.Errorf("%+v: %v, %q", c, err, a.WhyNotSaving())
		}
		a.Close()
		server.Close()
	}
}
