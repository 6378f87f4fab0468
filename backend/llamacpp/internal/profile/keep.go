package profile

import (
	"encoding/json"

	"rekindle/backend/llamacpp/internal/digest"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/cache"
)

// A profile outlasts every purge, as the engine's memory does. So a scope that has a tenant or a salt is a note of
// its own, which goes with that tenant. Once it has gone, the engine's memory counts as that of several scopes.

// kept is a Profile as its note has it.
type kept struct {
	Profile
	ScopeDigest string `json:",omitempty"` // in place of Scope
}

func profiles(store cache.KV) cache.Notes { return store.History().Notes("llamacpp/profile") }

func scopes(store cache.KV) cache.TenantNotes {
	return store.History().TenantNotes("llamacpp/scope", cache.RequestNotes)
}

func (p Profile) digestOf(s placement.Scope) string {
	return digest.Of(p.Boot, s.Tenant, s.Salt, s.Variant)
}

func read(store cache.KV, engine string) (k kept) {
	_ = json.Unmarshal(profiles(store).Note(engine), &k) // none is the zero profile
	return k
}

// Load gives the zero Profile if there is none for this engine.
func Load(store cache.KV, engine string) Profile {
	k := read(store, engine)
	if k.ScopeDigest == "" {
		return k.Profile
	}
	for _, note := range scopes(store).All() {
		var scope placement.Scope
		if json.Unmarshal(note, &scope) == nil && k.digestOf(scope) == k.ScopeDigest {
			k.Scope = &scope
			return k.Profile
		}
	}
	k.MultiScope = true
	return k.Profile
}

// Keep stores p.
func (p Profile) Keep(store cache.KV, engine string) {
	k := kept{Profile: p}
	if s := p.Scope; s != nil && (s.Tenant != "" || s.Salt != "") {
		k.Scope = &placement.Scope{}
		if !p.MultiScope { // with several, it does not matter which came first
			k.ScopeDigest = p.digestOf(*s)
		}
		// It is written only once, so that it does not come back after a purge.
		if k.ScopeDigest != "" && k.ScopeDigest != read(store, engine).ScopeDigest {
			scope, _ := json.Marshal(s) // plain data
			scopes(store).Of(s.Tenant).SetNote(engine, scope)
		}
	}
	encoded, _ := json.Marshal(k) // plain data
	profiles(store).SetNote(engine, encoded)
}
