package openai

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/cache"
)

// fakeServer has a prompt cache, and the habits that its fields give it.
type fakeServer struct {
	honoursSalt, showsCounts, checksSaltType, refusesSalt bool
	minBytes                                              int // of a prompt that it caches
	onlyPath, dropsSaltOn                                 string

	mu      sync.Mutex
	busy    bool
	started int
	posts   int
	seen    map[string]bool
}

func (s *fakeServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.Method == http.MethodGet {
		fmt.Fprintf(w, "{\"data\":[{\"id\":\"m\"}]}\nprocess_start_time_seconds %d\n", s.started)
		return
	}
	s.posts++
	body, _ := io.ReadAll(r.Body)
	salt, prompt := gjson.GetBytes(body, "cache_salt"), gjson.GetBytes(body, "[messages,prompt,input]").Raw
	if s.honoursSalt && r.URL.Path != s.dropsSaltOn {
		prompt += salt.Raw
	}
	switch {
	case s.busy:
		w.WriteHeader(http.StatusServiceUnavailable)
	case s.onlyPath != "" && r.URL.Path != s.onlyPath:
		w.WriteHeader(http.StatusNotFound)
	case s.refusesSalt || s.checksSaltType && salt.Type != gjson.String:
		http.Error(w, `{"error":{"message":"bad cache_salt"}}`, http.StatusBadRequest)
	case s.showsCounts && s.seen[prompt] && len(prompt) > s.minBytes:
		fmt.Fprint(w, `{"usage":{"prompt_tokens_details":{"cached_tokens":128}}}`)
	case s.showsCounts:
		fmt.Fprint(w, `{"usage":{"prompt_tokens_details":{"cached_tokens":0}}}`)
	}
	s.seen[prompt] = true
}

func (s *fakeServer) change(edit func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit()
}

func envFor(t *testing.T, s *fakeServer, config backend.Config) backend.Env {
	s.seen = map[string]bool{}
	server := httptest.NewServer(s)
	t.Cleanup(server.Close)
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: 16 << 20})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { store.Close() })
	config.URL = server.URL
	return backend.Env{Config: config, Client: backend.NewClient(server.URL, ""), Store: store, Log: slog.New(slog.DiscardHandler)}
}

func attach(t *testing.T, env backend.Env) backend.Adapter {
	a := Engine.New(env)
	t.Cleanup(a.Close)
	if _, err := a.Identify(t.Context()); err != nil {
		t.Fatal(err)
	}
	return a
}

// admits gives the status that each tenant's request would get.
func admits(t *testing.T, a backend.Adapter, tenants ...string) string {
	var statuses []string
	for _, tenant := range tenants {
		_, err := a.Begin(t.Context(), backend.Request{Tenant: tenant, Model: "m", Body: []byte(`{"prompt":"hi"}`)})
		refusal, refused := errors.AsType[backend.Refusal](err)
		if !refused && err != nil {
			t.Fatal(err)
		}
		statuses = append(statuses, fmt.Sprint(max(refusal.Status, http.StatusOK)))
	}
	return strings.Join(statuses, " ")
}

func TestASecondTenantIsServedOnlyWhereIsolationIsProvedOrWaived(t *testing.T) {
	const apart, refused = "200 200 200 200", "200 403 200 403"
	for name, c := range map[string]struct {
		server *fakeServer
		config backend.Config
		want   string
	}{
		"by its counts":                 {server: &fakeServer{honoursSalt: true, showsCounts: true}, want: apart},
		"only long prompts are cached":  {server: &fakeServer{honoursSalt: true, showsCounts: true, minBytes: 4000}, want: apart},
		"no counts, but reads the salt": {server: &fakeServer{checksSaltType: true}, want: apart},
		"an embedding model":            {server: &fakeServer{checksSaltType: true, onlyPath: "/v1/embeddings"}, want: apart},
		"lacks the model":               {server: &fakeServer{onlyPath: "/none"}, want: "200 404 200 404"},
		"ignores the salt":              {server: &fakeServer{showsCounts: true}, want: refused},
		"ignores it for long prompts":   {server: &fakeServer{showsCounts: true, minBytes: 4000}, want: refused},
		"reads it, and ignores it":      {server: &fakeServer{showsCounts: true, checksSaltType: true}, want: refused},
		"shows nothing":                 {server: &fakeServer{}, want: refused},
		"never hits":                    {server: &fakeServer{showsCounts: true, minBytes: 1 << 20}, want: refused},
		"refuses the field":             {server: &fakeServer{refusesSalt: true}, want: refused},
		"is sent no salt":               {&fakeServer{honoursSalt: true, showsCounts: true}, backend.Config{SendSalt: new(false)}, refused},
		"may share":                     {&fakeServer{showsCounts: true}, backend.Config{TenantsShareCache: true}, apart},
	} {
		if got := admits(t, attach(t, envFor(t, c.server, c.config)), "ant", "bee", "ant", "bee"); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestOneTenantCostsTheServerNoProof(t *testing.T) {
	s := &fakeServer{}
	if got := admits(t, attach(t, envFor(t, s, backend.Config{})), "", "ant", "ant"); got != "200 200 200" || s.posts > 0 {
		t.Errorf("got %s after %d test requests", got, s.posts)
	}
}

func TestWithSeveralTenantsTheProofBeginsWhenTheServerAttaches(t *testing.T) {
	s := &fakeServer{showsCounts: true}
	env := envFor(t, s, backend.Config{})
	env.SeveralTenants = func() bool { return true }
	a := attach(t, env)
	a.(*adapter).provers.Wait()
	posts := s.posts
	if got := admits(t, a, "ant", "bee"); got != "200 403" || posts == 0 || s.posts != posts {
		t.Errorf("got %s, with %d test requests before and %d after", got, posts, s.posts)
	}
	if _, err := a.Check(t.Context()); err == nil || !strings.Contains(err.Error(), "tenants_share_cache") {
		t.Errorf("the check gave %v", err)
	}
}

func TestAServerStaysItsFirstTenantsUntilItRestarts(t *testing.T) {
	s := &fakeServer{showsCounts: true}
	env := envFor(t, s, backend.Config{})
	admits(t, attach(t, env), "ant")
	nextProxy := attach(t, env)
	if got := admits(t, nextProxy, "bee", "ant"); got != "403 200" {
		t.Errorf("after the proxy's restart: %s", got)
	}
	s.change(func() { s.started++ })
	if _, err := nextProxy.Identify(t.Context()); err != nil || admits(t, nextProxy, "bee", "ant") != "200 403" {
		t.Errorf("after the server's restart: %v", err)
	}
}

func TestABusyServerIsAskedAgain(t *testing.T) {
	s := &fakeServer{honoursSalt: true, showsCounts: true, busy: true}
	a := attach(t, envFor(t, s, backend.Config{}))
	whileBusy := admits(t, a, "ant", "bee")
	s.change(func() { s.busy = false })
	if after := admits(t, a, "bee"); whileBusy != "200 503" || after != "200" {
		t.Errorf("got %s, and then %s", whileBusy, after)
	}
}

func TestARouteThatDropsTheSaltIsClosedToASecondTenant(t *testing.T) {
	for _, leaky := range []string{messagesRoute, responsesRoute} {
		a := attach(t, envFor(t, &fakeServer{honoursSalt: true, showsCounts: true, dropsSaltOn: leaky}, backend.Config{}))
		for _, tenant := range []string{"ant", "bee"} {
			for _, path := range []string{probeRoutes[0], messagesRoute, responsesRoute} {
				var want error
				if tenant == "bee" && path == leaky {
					want = backend.ErrOnlyAsChat
				}
				if _, err := a.Begin(t.Context(), backend.Request{Tenant: tenant, Model: "m", Path: path, Body: []byte(`{}`)}); !errors.Is(err, want) {
					t.Errorf("where %s drops the salt, %s got %v on %s", leaky, tenant, err, path)
				}
			}
		}
	}
}

func TestNoTenantChoosesOrAvoidsItsSaltWhereAnotherIsServed(t *testing.T) {
	a := attach(t, envFor(t, &fakeServer{honoursSalt: true, showsCounts: true}, backend.Config{}))
	for _, req := range []backend.Request{
		{Tenant: "ant", Opaque: true, Salt: "s", Body: []byte(`{"cache_salt":"` + backend.EngineSalt("bee", "") + `"}`)},
		{Tenant: "bee", Opaque: true, Body: []byte("{}")},
		{Tenant: "bee", SaltRefused: true, Body: []byte("{}")},
		{Tenant: "ant", Opaque: true, Body: []byte("{}")},
	} {
		admitted, err := a.Begin(t.Context(), req)
		if err != nil || gjson.GetBytes(admitted.Body, "cache_salt").Str != backend.EngineSalt(req.Tenant, req.Salt) {
			t.Errorf("%s's %s became %s, %v", req.Tenant, req.Body, admitted.Body, err)
		}
	}
}

func TestAmongSeveralTenantsAnAdminNeedsTheProofToo(t *testing.T) {
	for want, s := range map[string]*fakeServer{"403 200": {showsCounts: true}, "200 200": {showsCounts: true, honoursSalt: true}} {
		env := envFor(t, s, backend.Config{})
		env.SeveralTenants = func() bool { return true }
		if got := admits(t, attach(t, env), "", "ant"); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
