package proxy

import (
	"slices"

	"rekindle/cache"
	"rekindle/proxy/wire"
)

// This file tells the store what its purges and pins need to know.

// noteRequest ties the request to its conversation, before an adapter can save anything for it.
func (x *exchange) noteRequest() {
	r := x.request
	if r.NoStore {
		return
	}
	noted := cache.Request{ID: x.record.ID, Tenant: x.who.tenant, Salt: r.Salt, Model: r.Model, Hashes: r.Hashes, Turns: r.Turns, Continues: r.PreviousID}
	if x.keeping != nil {
		noted.Continues = x.keeping.previousID // the request may have been given the whole conversation in its place
	}
	// Every conversation under a system prompt would seem to continue a request that has nothing else.
	noted.Shared = x.warming || !slices.ContainsFunc(r.Parts, wire.Part.IsTurn)
	x.proxy.store.NoteRequest(noted)
}

// noteBackends lets the pins of a backend that has left the config go stale. A proxy that serves one command has none.
func (p *Proxy) noteBackends() {
	var names []string
	for _, r := range p.pool.All() {
		names = append(names, r.Name())
	}
	if len(names) > 0 && !p.options().NoAdopt {
		p.store.NoteBackends(names)
	}
}
