package proxy

import (
	"net/http"
	"strings"
	"testing"
)

func TestWhatClientsAskOfAnEngineOutsideV1IsServedUnderTheSameKeys(t *testing.T) {
	engine := newMember(t, "m")
	b := newFleet(t, configsOf(0, engine), Key{Token: "k", Admin: true})
	for path, withoutKey := range map[string]int{"/health": 200, "/v1/health": 200, "/models": 401, "/props": 401} {
		open, _ := b.read(path)
		if keyed, _ := b.read(path, "X-Api-Key", "k"); open != withoutKey || keyed != http.StatusOK {
			t.Errorf("%s got %d without a key and %d with one", path, open, keyed)
		}
	}
	if resp, _ := b.post("/chat/completions", streamRequest); resp.StatusCode != http.StatusUnauthorized {
		t.Errorf("a chat without a key got %d", resp.StatusCode)
	}
	if resp, _ := b.post("/props", "{}", "X-Api-Key", "k"); resp.StatusCode == http.StatusOK || engine.posts.Load() > 0 {
		t.Error("the engine's settings can be changed")
	}
	_, text := b.post("/chat/completions", streamRequest, "X-Api-Key", "k")
	_, figures := b.read("/stats", "X-Api-Key", "k")
	engine.mu.Lock()
	seen := engine.seen.String()
	engine.mu.Unlock()
	if !strings.HasSuffix(text, doneEvent) || !strings.Contains(seen, chatPath) || !strings.Contains(figures, `"cached_tokens":900`) {
		t.Errorf("got %q, and the figures %s", text, figures)
	}
	engine.unwell.Store(true)
	b.proxy.pool.Probe(t.Context(), clientPatience)
	if status, _ := b.read("/health"); status != http.StatusServiceUnavailable {
		t.Errorf("with the engine down, /health got %d", status)
	}
}
