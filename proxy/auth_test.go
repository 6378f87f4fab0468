package proxy

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/cache"
)

var testKeys = []Key{{Tenant: "ant", Token: "token-of-ant"}, {Tenant: "bee", Token: "token-of-bee"}, {Token: "token-of-admin", Admin: true}}

func as(who string) []string { return []string{"Authorization", "Bearer token-of-" + who} }

func TestWithKeysOnlyTheProbesAndThePageAreOpen(t *testing.T) {
	engine := newMember(t, "m")
	b := newFleet(t, configsOf(0, engine), testKeys...)
	for _, header := range [][]string{nil, as("an"), as("ant2"), as("ANT"), {"Authorization", "Bearer "}, {"Authorization", "Basic token-of-ant"}, {"X-Api-Key", "x"}} {
		for _, path := range []string{chatPath, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/admin/cache/purge"} {
			if resp, _ := b.post(path, streamRequest, header...); resp.StatusCode != http.StatusUnauthorized {
				t.Errorf("%s with %q got %d", path, header, resp.StatusCode)
			}
		}
		for path, want := range map[string]int{"/stats": 401, "/metrics": 401, "/v1/models": 401, "/v1/models/m": 401, "/healthz": 200, "/": 200} {
			if got, _ := b.read(path, header...); got != want {
				t.Errorf("%s with %q got %d", path, header, got)
			}
		}
	}
	if status, _ := b.read("/readyz"); status != http.StatusOK || engine.posts.Load() != 0 {
		t.Errorf("/readyz got %d, and %d requests reached the engine", status, engine.posts.Load())
	}
	for _, header := range [][]string{as("ant"), {"Authorization", "bearer  token-of-ant"}, {"X-Api-Key", "token-of-ant", "Authorization", "Bearer unused"}} {
		b.servedBy(streamRequest, header...)
	}
}

func TestAClientsKeyReachesNoBackendAndNoLog(t *testing.T) {
	for _, enginesKey := range []string{"", "the-engines-own"} {
		engine := newMember(t, "m")
		configs := configsOf(0, engine)
		configs[0].APIKey = enginesKey
		b := newFleet(t, configs, testKeys...)
		var shown string
		for _, who := range []string{"ant", "admin", "nobody"} {
			header := append(as(who), "X-Api-Key", "token-of-"+who, "Api-Key", "token-of-"+who)
			for _, path := range []string{chatPath, "/v1/messages", "/v1/embeddings", "/v1/unknown"} {
				_, text := b.post(path, streamRequest, header...)
				shown += text
			}
			for _, path := range []string{"/v1/models", "/stats", "/metrics"} {
				_, text := b.read(path, header...)
				shown += text
			}
		}
		engine.mu.Lock()
		b.mu.Lock()
		seen, log := engine.seen.String(), b.log.String()
		b.mu.Unlock()
		engine.mu.Unlock()
		if !strings.Contains(log, "tenant=ant") || !strings.Contains(seen, "/v1/embeddings") || !strings.Contains(seen, enginesKey) {
			t.Errorf("too little happened: the log has %s, and the engine saw %s", log, seen)
		}
		if all := seen + log + shown; strings.Contains(all, "token-of-") {
			t.Errorf("a key got out: %s", all)
		}
	}
}

func TestAPlainServerGetsASaltThatNoOtherTenantCanChoose(t *testing.T) {
	b := newBench(t, streams(wholeStream), func(o *Options) { o.Keys = testKeys })
	salt := func(who, own string) (last string) {
		b.post(chatPath, `{"cache_salt":"`+own+`",`+streamRequest[1:], as(who)...)
		for name, value := range gjson.Parse(b.lastReceived()).ForEach {
			if name.Str == "cache_salt" {
				last = value.Str
			}
		}
		return last
	}
	ants := salt("ant", "")
	if ants == "" || salt("ant", "") != ants || salt("ant", "own") == ants || salt("bee", "") == ants || salt("bee", ants) == ants {
		t.Errorf("the salts do not keep tenants apart; the last request was %s", b.lastReceived())
	}
	configs := b.proxy.options().Backends
	configs[0].SendSalt = new(false)
	b.proxy.Reload(configs, testKeys)
	if got := salt("ant", "own"); got != "own" {
		t.Errorf("with send_salt off, the engine got %q", got)
	}
}

func TestATenantSeesOnlyItsOwnFiguresAndCanBePurged(t *testing.T) {
	b := newBench(t, streams(wholeStream), func(o *Options) { o.Keys = testKeys })
	store := b.proxy.store
	store.SetQuotas(map[string]int64{"ant": 500_000})
	chainOf := func(tenant string) cache.Chain {
		return cache.Chain{Namespace: cache.Namespace{Fingerprint: "f", Tenant: tenant}, Tokens: make([]int32, 10*cache.DefaultBlockTokens)}
	}
	for _, tenant := range []string{"ant", "bee"} {
		b.servedBy(chatBody(tenant+"s-model", "x"), as(tenant)...)
		b.must(store.Save(t.Context(), chainOf(tenant), func(int) ([]byte, error) { return make([]byte, 100_000), nil }))
	}
	view := func(who, path string) string {
		_, text := b.read(path, as(who)...)
		return text
	}
	for _, path := range []string{"/stats", "/stats?tenant=bee", "/metrics"} {
		if own := view("ant", path); !strings.Contains(own, "ants-model") || strings.Contains(own, "bees-model") || strings.Contains(own, `"bee"`) {
			t.Errorf("ant's %s: %s", path, own)
		}
		if all := view("admin", path); !strings.Contains(all, "ants-model") || !strings.Contains(all, "bees-model") {
			t.Errorf("the admin's %s: %s", path, all)
		}
	}
	ant, bee := gjson.Get(view("ant", "/stats"), "cache"), gjson.Get(view("bee", "/stats"), "cache")
	if used := ant.Get("bytes").Int(); used < 300_000 || used > 500_000 || ant.Get("max_bytes").Int() != 500_000 || ant.Get("bytes_written").Int() != 0 {
		t.Errorf("ant's share: %s", ant)
	}
	if used := bee.Get("bytes").Int(); used < 1_000_000 || used > 1_200_000 || gjson.Get(view("admin", "/stats"), "tenants.bee.bytes").Int() != used {
		t.Errorf("bee's share: %s", bee)
	}
	if metrics := view("ant", "/metrics"); !strings.Contains(metrics, "rekindle_cache_max_bytes 500000") || !strings.Contains(metrics, "rekindle_cache_bytes "+ant.Get("bytes").Raw) {
		t.Errorf("ant's metrics: %s", metrics)
	}

	const purge = "/admin/cache/purge?tenant=bee"
	if resp, _ := b.post(purge, "", as("ant")...); resp.StatusCode != http.StatusForbidden || store.Match(chainOf("bee")).Tokens == 0 {
		t.Errorf("a tenant's purge got %d", resp.StatusCode)
	}
	b.post(purge, "", as("admin")...)
	left := view("admin", "/stats") + view("admin", "/metrics")
	if strings.Contains(left, "bees-model") || strings.Contains(left, `"bee"`) || store.Match(chainOf("bee")).Tokens > 0 || store.Match(chainOf("ant")).Tokens == 0 {
		t.Errorf("after the purge: %s", left)
	}
}

func TestEachTenantGetsAReplicaOfItsOwnWhereNoneProvesIsolation(t *testing.T) {
	b := newFleet(t, nil)
	b.proxy.Reload(configsOf(0, newMember(t, "m"), newMember(t, "m")), append([]Key{{Tenant: "cat", Token: "token-of-cat"}}, testKeys...))
	b.proxy.pool.Probe(t.Context(), time.Minute)
	ants := b.servedBy(streamRequest, as("ant")...)
	if bees := b.servedBy(streamRequest, as("bee")...); bees == ants || b.servedBy(streamRequest, as("ant")...) != ants {
		t.Errorf("both tenants were served by %s", bees)
	}
	for _, path := range []string{chatPath, "/v1/embeddings"} {
		if resp, text := b.post(path, streamRequest, as("cat")...); resp.StatusCode != http.StatusForbidden || !strings.Contains(text, "whoever runs this proxy") {
			t.Errorf("a third tenant's %s got %d %s", path, resp.StatusCode, text)
		}
	}
}
