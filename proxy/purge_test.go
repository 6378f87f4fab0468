package proxy

import (
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"rekindle/cache"
)

// files has all that is in the cache directory, once the history is written.
func (b *bench) files() map[string]string {
	b.proxy.store.History().Flush()
	found := map[string]string{}
	b.must(filepath.WalkDir(b.proxy.store.Dir(), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			content, _ := os.ReadFile(path) // it may have just gone
			found[filepath.Base(path)] = string(content)
		}
		return err
	}))
	return found
}

// placesWith lists the files and routes that have a text.
func (b *bench) placesWith(text string) []string {
	places := b.files()
	for _, route := range []string{"/stats", "/stats/stored", "/metrics"} {
		_, places[route] = b.fetch(route, "root")
	}
	_, places["ls"] = b.call("root", http.MethodPost, "/admin/cache/ls", "")
	maps.DeleteFunc(places, func(_, content string) bool { return !strings.Contains(content, text) })
	return slices.Sorted(maps.Keys(places))
}

func TestAPurgeLeavesAMarkerInNoFileAndNoRoute(t *testing.T) {
	const text, tenant, hint = "MARKED-TEXT", "marked-tenant", "MARKED-HINT"
	for _, kind := range []string{"all", "tenant", "conversation", "model"} {
		t.Run(kind, func(t *testing.T) {
			b := benchOf(t, onOnePort(t, "a"), keepsResponses, func(o *Options) {
				o.Keys = []Key{{Tenant: tenant, Token: "marked"}, {Tenant: "other", Token: "other"}, {Token: "root", Admin: true}}
			})
			ask := func(key, fields string) (id, reply string) {
				resp, reply := b.post(chatPath, `{"model":"a","messages":[{"role":"user","content":"`+text+`"}]`+fields+`}`, "X-Api-Key", key)
				return resp.Header.Get("X-Request-Id"), reply
			}
			id, _ := ask("marked", "")
			b.post(chatPath, `{"model":"a","messages":[]}`, "X-Api-Key", "other")
			if _, reply := ask("marked", `,"crash":true`); strings.Contains(reply, text) {
				t.Errorf("an error quotes the log of an engine that all tenants use: %s", reply)
			}
			b.awaitStats("root", func(s Stats) bool { return !s.Backends[0].Up && s.Backends[0].State != "running" })
			ask("marked", `,"refuse":true`)
			store := b.proxy.store
			chain := cache.Chain{Namespace: cache.Namespace{Fingerprint: "f", Tenant: tenant, Label: "stored"}, BlockTokens: 4, Tokens: []int32{1, 2, 3, 4}}
			b.must(store.Save(cache.ForRequest(t.Context(), id), chain, func(int) ([]byte, error) { return []byte(text), nil }))
			store.History().TenantNotes("test", cache.HintNotes).Of(tenant).SetNote("n", []byte(hint))
			query := map[string]string{"tenant": "?tenant=" + tenant, "conversation": "?conversation=" + id, "model": "?model=stored"}[kind]
			if kind == "all" || kind == "tenant" {
				b.must(store.Pin(t.Context(), "pin", chain))
				b.post(responsesPath, `{"model":"`+text+`","input":"`+text+`"}`, "X-Api-Key", "marked")
			}
			// The route, the store, and the logs of the engine that died and of the one that runs.
			if places := b.placesWith(text); len(places) < 4 {
				t.Fatalf("before the purge the marker is only in %v", places)
			}

			if status, reply := b.call("root", http.MethodPost, "/admin/cache/purge"+query, ""); status != http.StatusOK {
				t.Fatalf("got %d %s", status, reply)
			}
			gone := []string{text, hint}
			if kind == "tenant" {
				gone = append(gone, tenant)
			}
			for _, marker := range gone {
				if places := b.placesWith(marker); len(places) > 0 {
					t.Errorf("%s is still in %v", marker, places)
				}
			}
			if !slices.Contains(b.placesWith(`"tenant":"other"`), "history.db") {
				t.Error("another tenant's figures have gone")
			}
			b.mu.Lock()
			defer b.mu.Unlock()
			if log := b.log.String(); strings.Contains(strings.ReplaceAll(log, "model="+text, ""), text) {
				t.Errorf("rekindle's own log has the text:\n%s", log)
			}
		})
	}
}
