package plugin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"rekindle/backend"
	"rekindle/backend/internal/cost"
	"rekindle/backend/internal/pending"
	"rekindle/cache"
)

// A plugin dials ten times a second, so an engine that stays silent this long has none.
const pluginGrace = time.Second

const pollEvery = 10 * time.Millisecond

// Dialect is how one kind of engine carries a ticket to its plugin.
type Dialect interface {
	// Tag adds the ticket to a request, in place of any that the client sent.
	// A ticket without an ID is for an engine with no plugin in it, and carries only the salt.
	Tag(outgoing *backend.Request, ticket Ticket)
	// Errand delivers a ticket of the proxy's own, with the tokens of a prefix
	// to prewarm. It returns once the engine has acted on it.
	Errand(ctx context.Context, ticket Ticket, tokens []int32) error
	// Model is a name that the engine answers to.
	Model(ctx context.Context) (string, error)
}

// BootReader is a Dialect whose engine says which plugin it holds, with no request to its model.
type BootReader interface {
	// Boot is that of the engine's plugin. An engine that does not say gives a backend.StatusError.
	Boot(ctx context.Context) (string, error)
}

type adapter struct {
	hub     *Hub
	server  *server
	env     backend.Env
	kind    string
	url     string
	dialect Dialect
	plain   backend.Adapter // identifies an engine that has no plugin, and keeps its tenants apart
	rates   cost.Rates
	saves   pending.Saves
	alone   *semaphore.Weighted // held while the engine computes ahead, if it can then serve nobody else

	// Guarded by the server's mu.
	boot          string          // of the plugin that the engine named, or that last took up a ticket
	probed        map[string]bool // boots that a probe has had the chance to reach
	absent        bool            // the engine runs without a plugin
	active        int
	timesPrefills bool // the plugin says how long they take
	prewarmed     prewarmed
	renaming      renaming
}

// Adapter adapts an engine whose plugin announces itself as kind. While there is
// no plugin, requests are still salted, and plain tells the engine's runs apart.
func (h *Hub) Adapter(env backend.Env, kind string, dialect Dialect, plain backend.Adapter) backend.Adapter {
	url := canonical(env.Config.URL)
	return &adapter{hub: h, server: h.join(env, url), env: env, kind: kind, url: url, dialect: dialect, plain: plain, alone: semaphore.NewWeighted(1)}
}

func canonical(url string) string { return strings.ToLower(backend.Config{URL: url}.Name()) }

func (a *adapter) Close() {
	a.plain.Close()
	a.hub.leave(a.server, a.url)
}

// plugin is this backend's, or nil. The caller holds mu.
func (a *adapter) plugin() *announcement {
	p := a.server.newest(func(p *announcement) bool {
		return p.Engine == a.kind && (p.Backend == a.url || p.Boot == a.boot)
	})
	if p != nil {
		a.noteModel(p)
	}
	return p
}

func (a *adapter) current() (p *announcement, absent bool) {
	a.server.mu.Lock()
	defer a.server.mu.Unlock()
	return a.plugin(), a.absent
}

func (p *announcement) identity() backend.Identity {
	identity := backend.Identity{Run: p.Boot}
	if len(p.Fingerprints) > 0 {
		identity.Fingerprint = p.Fingerprints[0]
	}
	return identity
}

func (a *adapter) Identify(ctx context.Context) (backend.Identity, error) {
	p, err := a.find(ctx)
	if p != nil && err == nil {
		return p.identity(), nil
	}
	identity, plainErr := a.plain.Identify(ctx) // it must see outages too, to notice a restart
	return identity, cmp.Or(err, plainErr)
}

// find returns the running engine's plugin, or nil if it has none.
func (a *adapter) find(ctx context.Context) (p *announcement, err error) {
	_, wasAbsent := a.current()
	if _, err = a.env.Client.Get(ctx, "/health"); err == nil {
		p, err = a.await(ctx)
	}
	if ctx.Err() != nil {
		return p, err
	}
	absent := err == nil && p == nil
	a.server.mu.Lock()
	a.absent = absent
	a.server.mu.Unlock()
	if absent && !wasAbsent {
		a.env.Log.Warn("timing only: " + a.missingPlugin().Error())
	}
	return p, err
}

func (a *adapter) await(ctx context.Context) (*announcement, error) {
	for deadline := time.Now().Add(pluginGrace); ; {
		a.probe(ctx)
		if p, absent := a.current(); p != nil || absent || time.Now().After(deadline) {
			return p, nil
		}
		if err := backend.Sleep(ctx, pollEvery); err != nil {
			return nil, err
		}
	}
}

// probe finds out whether a plugin that names no known backend is this one's: its
// engine may not know the URL that the proxy reaches it by.
func (a *adapter) probe(ctx context.Context) {
	s := a.server
	strangers, unprobed, needsErrand := map[string]bool{}, false, false
	s.mu.Lock()
	mine := a.plugin()
	for _, p := range s.plugins {
		if p.Engine == a.kind && s.backends[p.Backend] == 0 && (mine == nil || p.Started > mine.Started) {
			strangers[p.Boot] = true
			if !a.probed[p.Boot] {
				unprobed, needsErrand = true, needsErrand || !p.Findable
			}
		}
	}
	s.mu.Unlock()
	if !unprobed {
		return
	}
	err := a.readBoot(ctx)
	if err != nil && needsErrand { // then the plugin that takes up a ticket is this one's
		_, err = a.sendInternal(ctx, internalProbe, cache.Chain{})
	}
	var refusal *backend.StatusError
	if err == nil || errors.Is(err, errUnheard) || errors.As(err, &refusal) {
		s.mu.Lock()
		a.probed = strangers
		s.mu.Unlock()
	}
}

func (a *adapter) readBoot(ctx context.Context) error {
	reader, ok := a.dialect.(BootReader)
	if !ok {
		return errUnheard
	}
	boot, err := reader.Boot(ctx)
	if err == nil {
		a.server.mu.Lock()
		a.boot = boot
		a.server.mu.Unlock()
	}
	return err
}

// WhyNotSaving implements backend.Adapter.
func (a *adapter) WhyNotSaving() string {
	p, absent := a.current()
	switch {
	case p != nil:
		return p.Declined
	case absent:
		return a.missingPlugin().Error()
	}
	return ""
}

func (a *adapter) missingPlugin() error {
	a.server.mu.Lock()
	defer a.server.mu.Unlock()
	if err := a.server.listenErr; err != nil {
		return fmt.Errorf("the engine's plugin cannot reach the store: %w", err)
	}
	if err := a.server.refusal; err != nil {
		return err
	}
	return fmt.Errorf("the engine has no rekindle plugin connected to %s, so its KV is not kept; "+
		"start it as `rekindle engine %s --config FILE -- ARGS`, with this config", a.env.Store.Dir(), a.kind)
}

func (a *adapter) Begin(ctx context.Context, outgoing backend.Request) (backend.Admission, error) {
	if err := a.awaitAhead(ctx); err != nil {
		return backend.Admission{}, err
	}
	p, identity, err := a.admit(ctx, &outgoing)
	if err != nil {
		return backend.Admission{}, err
	}
	var active backend.ActiveRequest = backend.PlainRequest{Engine: identity}
	ticket := Ticket{Salt: backend.EngineSalt(outgoing.Tenant, outgoing.Salt)}
	if !outgoing.Opaque {
		req := a.requestFor(&outgoing)
		req.identity, active = identity, req
		if opened := a.open(req); p == nil || !p.Detached {
			ticket = opened
		}
	}
	if !outgoing.Opaque || outgoing.Tenant != "" {
		outgoing.Header = outgoing.Header.Clone() // Tag may set one
		a.dialect.Tag(&outgoing, ticket)
	}
	return backend.Admission{ActiveRequest: active, Body: outgoing.Body, Header: outgoing.Header}, nil
}

// admit returns the engine's plugin, which keeps tenants apart. An engine without one is a plain server,
// whose adapter salts the request or refuses it. The engine is asked only if it has just lost its plugin.
func (a *adapter) admit(ctx context.Context, outgoing *backend.Request) (*announcement, backend.Identity, error) {
	p, absent := a.current()
	if p == nil && !absent {
		if _, err := a.Identify(ctx); err != nil {
			return nil, backend.Identity{}, err
		}
		p, _ = a.current()
	}
	if p != nil {
		return p, p.identity(), nil
	}
	plain, err := a.plain.Begin(ctx, *outgoing)
	if err != nil {
		return nil, backend.Identity{}, err
	}
	plain.Finish(backend.NoCounts)
	*outgoing = plain.Apply(*outgoing)
	return nil, plain.Identity(), nil
}

func (a *adapter) newRequest(space cache.Namespace) *request {
	return &request{adapter: a, ticket: newTicket(space), space: space, began: time.Now(), settled: make(chan struct{})}
}

func (a *adapter) requestFor(outgoing *backend.Request) *request {
	req := a.newRequest(cache.Namespace{Tenant: outgoing.Tenant, Salt: outgoing.Salt})
	req.id, req.listed = outgoing.ID, outgoing.Prompts
	if outgoing.FromStore { // the salt divides only the engine's memory, and the store goes by req.space
		req.ticket.Salt = backend.EngineSalt(outgoing.Tenant, req.ticket.ID)
	}
	req.ticket.NoStore, req.opening = outgoing.NoStore || !a.env.Persist, outgoing.Opening
	return req
}

func (a *adapter) open(req *request) Ticket {
	a.server.mu.Lock()
	defer a.server.mu.Unlock()
	a.server.requests[req.ticket.ID] = req
	a.active++
	return req.ticket
}

// exchange sends a request of the proxy's own, and finishes it.
func (a *adapter) exchange(ctx context.Context, req *request, path string, body map[string]any) ([]byte, backend.Reuse, error) {
	text, _ := json.Marshal(body) // plain data
	outgoing := &backend.Request{Path: path, Body: text, Header: http.Header{}}
	a.dialect.Tag(outgoing, a.open(req))
	reply, err := a.env.Client.Send(ctx, outgoing)
	return reply, req.Finish(backend.NoCounts), err
}

var errUnheard = errors.New("the engine answered, but its plugin did not")

func (a *adapter) sendInternal(ctx context.Context, what string, chain cache.Chain) (backend.Reuse, error) {
	req := a.newRequest(chain.Namespace)
	req.ticket.Errand, req.ticket.NoStore, req.forced = what, true, true
	err := a.dialect.Errand(ctx, a.open(req), chain.Tokens)
	reuse := req.Finish(backend.NoCounts)
	if err == nil && req.Identity().Run == "" {
		err = errUnheard
	}
	return reuse, err
}

// AwaitSaves returns once the engine holds no memory for this backend's finished requests. A plugin holds that until their KV is committed.
func (a *adapter) AwaitSaves(ctx context.Context) error { return a.saves.Await(ctx) }

func (a *adapter) Forget(ctx context.Context) error {
	p, err := a.find(ctx)
	if err != nil {
		return err
	}
	if p == nil {
		return a.missingPlugin()
	}
	if p.Detached {
		return fmt.Errorf("the engine runs without the plugin, which is what empties its memory: %s", p.Declined)
	}
	if err := a.AwaitSaves(ctx); err != nil {
		return err
	}
	if _, err := a.sendInternal(ctx, internalForget, cache.Chain{}); err != nil {
		return err
	}
	a.server.mu.Lock()
	defer a.server.mu.Unlock()
	a.prewarmed = nil
	return nil
}
