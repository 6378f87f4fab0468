package llamacpp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"

	"github.com/tidwall/gjson"
	"golang.org/x/sync/semaphore"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/cache"
)

func TestASaveInTheBackgroundWaitsWhileItsModelIsBeingUnloaded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		router := newRouter()
		router.leaving = "a"
		ended := map[string]chan struct{}{"a": make(chan struct{}), "b": make(chan struct{}), "": make(chan struct{})}
		for name, done := range ended {
			go func() {
				(&run{life: t.Context(), gate: semaphore.NewWeighted(1), model: &model{adapter: &adapter{router: router}}, server: client.Server{Model: name}}).saveWhileLoaded()
				close(done)
			}()
		}
		synctest.Wait()
		if isClosed(ended["a"]) || !isClosed(ended["b"]) || !isClosed(ended[""]) {
			t.Error("only the model that is leaving must wait")
		}
		router.change(func() { router.leaving = "" })
		<-ended["a"]
	})
}

func openStore(t *testing.T) *cache.Store {
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: 16 << 20})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { store.Close() })
	return store
}

// brokenRouter has one model, whose child answers every call about its slots with a 500.
func brokenRouter(t *testing.T) *adapter {
	engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == "/v1/models":
			fmt.Fprint(w, `{"data":[{"id":"m","status":{"value":"loaded"}}]}`)
		case r.URL.Path == "/props" && r.URL.Query().Has("model"):
			fmt.Fprint(w, `{"total_slots":1,"default_generation_settings":{"n_ctx":4096}}`)
		case r.URL.Path == "/props":
			fmt.Fprint(w, `{"role":"router"}`)
		default:
			http.Error(w, "no", http.StatusInternalServerError)
		}
	}))
	t.Cleanup(engine.Close)
	a := Engine.New(backend.Env{Client: backend.NewClient(engine.URL, ""), Store: openStore(t), Log: slog.New(slog.DiscardHandler), Persist: true})
	t.Cleanup(a.Close)
	if _, err := a.Identify(t.Context()); err != nil {
		t.Fatal(err)
	}
	return a.(*adapter)
}

func TestAfterARoutersRefusalNoRequestReusesWhatATenantMayHaveLeft(t *testing.T) {
	a := brokenRouter(t)
	for i, c := range []struct {
		tenant, model string
		afresh        bool
	}{{"", "m", false}, {"a", "m", true}, {"", "m", true}, {"b", "unlisted", true}} {
		admitted, err := a.Begin(t.Context(), backend.Request{Path: "/v1/completions", Model: c.model, Tenant: c.tenant, Body: []byte(`{"prompt":"x"}`)})
		if err != nil {
			t.Fatal(err)
		}
		if afresh := gjson.GetBytes(admitted.Body, "cache_prompt").Type == gjson.False; afresh != c.afresh {
			t.Errorf("request %d is sent as %s", i, admitted.Body)
		}
		admitted.Finish(backend.NoCounts)
	}
	_, err := a.Begin(t.Context(), backend.Request{Path: "/v1/embeddings", Model: "m", Tenant: "a", Opaque: true, Body: []byte(`{"input":"x"}`)})
	if !errors.Is(err, errCannotIsolate) {
		t.Errorf("a route that ignores cache_prompt got %v", err)
	}
}

func TestAModelNameThatTheRouterDoesNotListLeavesNothingBehind(t *testing.T) {
	a := brokenRouter(t)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for i, ctx := range []context.Context{t.Context(), cancelled} {
		if admitted, err := a.Begin(ctx, backend.Request{Path: "/v1/completions", Model: fmt.Sprint("unlisted", i), Body: []byte(`{}`)}); err == nil {
			admitted.Finish(backend.NoCounts)
		}
	}
	if len(a.models) > 1 || a.models["m"] == nil || len(a.router.users) > 0 {
		t.Errorf("it keeps %v and %v", a.models, a.router.users)
	}
}
