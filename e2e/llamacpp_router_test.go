//go:build e2e

package e2e

import (
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
)

// startRouter has the models a and b, and room for one.
func startRouter(t *testing.T, prewarm bool) *rig.Rig {
	t.Helper()
	models := t.TempDir()
	copyModel(t, "dense-a.gguf", filepath.Join(models, "a.gguf"))
	copyModel(t, "dense-b.gguf", filepath.Join(models, "b.gguf"))
	engine := enginetest.LlamaCpp(t, "dense-a.gguf", "--models-max", "1")
	at := slices.Index(engine.Command, "-m")
	engine.Command[at], engine.Command[at+1] = "--models-dir", models
	return start(t, rig.Options{Prewarm: prewarm, Backends: []backend.Config{engine}, Env: []string{"LLAMA_CACHE=" + t.TempDir()}})
}

func TestAConversationComesBackFromDiskAfterARouterSwapsModels(t *testing.T) {
	r := startRouter(t, false)
	ask := func(model string) answered {
		t.Helper()
		a, err := tryChat(t, r, model, userSays(tinyText(1, 300)))
		must(t, err)
		return a
	}
	ask("a").is(t, "cold", "none", 0)
	hit := ask("a").is(t, "prefix", "memory", 300)
	ask("b").is(t, "cold", "none", 0)
	ask("a").is(t, "restart", "disk", 300).says(t, hit)
	ask("b").is(t, "restart", "disk", 300)
	if _, err := tryChat(t, r, "c", userSays(" hi")); err == nil || !strings.Contains(err.Error(), "not found") {
		t.Errorf("an unknown model gave %v, want the router's own error", err)
	}
	if strings.Contains(r.Log(), "cannot follow a link") {
		t.Error("the router's children were handed their slots through files")
	}
	wantNoCacheTrouble(t, r)
}

func TestStoredConversationsOfTwoModelsThatArriveTogetherBothHit(t *testing.T) {
	r := startRouter(t, false)
	for round := range 4 {
		var both sync.WaitGroup
		for _, model := range []string{"a", "b"} {
			both.Go(func() {
				if got, err := tryChat(t, r, model, userSays(tinyText(1, 300))); err != nil || round > 0 && got.CachedTokens < 300 {
					t.Errorf("round %d, model %s: %+v, %v", round, model, got, err)
				}
			})
		}
		both.Wait()
	}
	wantNoCacheTrouble(t, r)
}

func TestAModelIsPrewarmedWhenTheRouterLoadsIt(t *testing.T) {
	r := startRouter(t, true)
	ask := func() answered {
		got, err := tryChat(t, r, "a", userSays(tinyText(1, 300)))
		must(t, err)
		return got
	}
	ask()
	hit := ask()
	crash(t, r)
	post(t, r.Backends[0].URL, "/models/load", object{"model": "a"})
	until(t, func() bool { return gjson.GetBytes(settledStats(t, r).Raw, "cache.bytes_read").Int() > 0 })
	got := ask().is(t, "restart", "disk", 300)
	if got.says(t, hit); got.Restore != 0 {
		t.Errorf("the request waited %.1f ms for a restore", got.Restore)
	}
}
