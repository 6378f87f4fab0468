package profile

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/cache"
)

func TestAPurgedTenantLeavesTheProfileAndItsEngineIsThenDistrusted(t *testing.T) {
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: 16 << 20})
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	p := Profile{Boot: "b", Scope: &placement.Scope{Tenant: "acme-corp", Salt: "s"}}
	p.Keep(store, "engine")
	if got := Load(store, "engine"); *got.Scope != *p.Scope || got.MultiScope {
		t.Errorf("before the purge: %+v", got)
	}
	if err := store.Purge(t.Context(), &p.Scope.Tenant); err != nil {
		t.Fatal(err)
	}
	for _, p.MultiScope = range []bool{false, true} {
		p.Keep(store, "engine") // a run still has it in memory
		store.History().Flush()
		file, err := os.ReadFile(filepath.Join(store.Dir(), "history.db"))
		if got := Load(store, "engine"); err != nil || bytes.Contains(file, []byte("acme-corp")) || !got.MultiScope || got.Boot != "b" {
			t.Errorf("after the purge: %+v, %v; or the file has the name", got, err)
		}
	}
}
