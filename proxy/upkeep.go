package proxy

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"rekindle/cache"
	"rekindle/proxy/wire"
)

// This file lists, unpins and purges for the admin routes, and tells the store what those need to know.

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

// Listing is one namespace's KV, and the pins in it.
type Listing struct {
	cache.Holding
	Pins []cache.PinHolding `json:"pins,omitempty"`
}

func (p *Proxy) list(ctx context.Context) ([]Listing, error) {
	pins, err := p.store.ListPins(ctx)
	if err != nil {
		return nil, err
	}
	holdings, err := p.store.List(ctx)
	listings := make([]Listing, 0, len(holdings))
	for _, h := range holdings {
		listings = append(listings, Listing{Holding: h})
	}
	for _, pin := range pins {
		at := slices.IndexFunc(listings, func(l Listing) bool {
			return l.Fingerprint == pin.Fingerprint && l.Tenant == pin.Tenant && l.Salted == pin.Salted
		})
		if at < 0 { // all of its KV has been lost
			empty := cache.Holding{Model: pin.Model, Fingerprint: pin.Fingerprint, Tenant: pin.Tenant, Salted: pin.Salted, LastUsed: pin.Created}
			at, listings = len(listings), append(listings, Listing{Holding: empty})
		}
		listings[at].Pins = append(listings[at].Pins, pin)
	}
	return listings, err
}

// Unpinned is the result of an unpinning.
type Unpinned struct {
	Name string `json:"name"`
}

func (p *Proxy) unpin(ctx context.Context, name string) (Unpinned, error) {
	return Unpinned{name}, notFoundIfRefused(p.store.Unpin(ctx, name))
}

func notFoundIfRefused(err error) error {
	if errors.Is(err, cache.ErrRefused) {
		return wire.Error{Status: http.StatusNotFound, Code: "not_in_store", Message: err.Error()}
	}
	return err
}

// Purged is the result of a purge.
type Purged struct {
	Resize
	Models       []string       `json:"models,omitempty"` // the labels and fingerprints that a model's name stood for
	Conversation *cache.Removed `json:"conversation,omitempty"`
}

// purge takes the route's query as it came: one that cannot be read must not pass for none, which purges everything.
func (p *Proxy) purge(ctx context.Context, rawQuery string) (result Purged, err error) {
	query, err := url.ParseQuery(rawQuery)
	tenants, models, conversations := query["tenant"], query["model"], query["conversation"]
	understood := err == nil && len(query) == 1 && (len(tenants) > 0 || len(models) == 1 || len(conversations) == 1)
	if rawQuery != "" && !understood {
		return result, wire.Error{Status: http.StatusBadRequest, Code: "unknown_parameter", Message: "A purge takes tenants, or one model, or one conversation, " +
			"and no other parameter. With none, everything is purged. Nothing was removed."}
	}
	result.Resize, err = p.resize(func() (err error) {
		switch {
		case len(models) > 0:
			result.Models, err = p.store.PurgeModel(ctx, models[0])
		case len(conversations) > 0:
			result.Conversation, err = p.purgeConversation(ctx, strings.TrimSpace(conversations[0]))
		default:
			err = p.purgeTenants(ctx, tenants)
		}
		return err
	})
	return result, notFoundIfRefused(err)
}

func (p *Proxy) purgeConversation(ctx context.Context, requestID string) (*cache.Removed, error) {
	removed, err := p.store.PurgeConversation(ctx, requestID)
	if !errors.Is(err, cache.ErrRefused) {
		p.nextTurns.Drop() // one of them may hold its text
	}
	for _, id := range removed.Responses {
		err = errors.Join(err, p.responses.Delete(removed.Tenant, id))
	}
	return &removed, err
}

// purgeTenants takes the tenants given, with their figures, or else all KV, prefix records and responses.
func (p *Proxy) purgeTenants(ctx context.Context, tenants []string) error {
	p.nextTurns.Drop()
	// A save that is on its way would put back what was purged.
	settling, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	p.pool.AwaitSaves(settling)
	if err := p.responses.Purge(tenants...); err != nil {
		return err
	}
	if len(tenants) == 0 {
		return p.store.Purge(ctx, nil)
	}
	for _, tenant := range tenants {
		p.recorder.Forget(tenant)
		p.exporter.Forget(tenant)
		p.nextTurns.Forget(tenant)
		if err := p.store.Purge(ctx, &tenant); err != nil {
			return err
		}
	}
	return nil
}
