package proxy

import (
	"context"
	"errors"
	"net/http"

	"rekindle/backend"
	"rekindle/internal/translate"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/wire"
)

// This file joins a request to the prefill of its next turn.

// NextTurnStats say how much was computed ahead of chats' next turns since this start, and how much of that they used.
type NextTurnStats struct {
	Prefills   int64 `json:"prefills"`
	Tokens     int64 `json:"tokens"`
	UsedTokens int64 `json:"used_tokens"`
}

// beginTurn follows the request, if what its engine computed ahead would be stored.
func (x *exchange) beginTurn() {
	p := x.proxy
	if x.turn == nil && !x.warming && p.options().PrefillNextTurn && p.whyNotSaving(x.lease.Adapter()) == "" {
		x.turn = p.nextTurns.Begin(x.request, x.who.tenant, x.original.UserAgent())
	}
}

func (x *exchange) endTurn(outcome backend.Outcome, served backend.Identity) {
	if x.turn == nil {
		return
	}
	x.turn.End(outcome, &servedBy{
		Replica: x.lease.Replica, proxy: x.proxy, fingerprint: served.Fingerprint, id: x.record.ID, tenant: x.who.tenant,
		format: x.request.Format, translated: x.translated != nil, header: upstreamHeaders(x.original, x.who),
	})
}

// servedBy implements nextturn.Engine: it sends a next turn the way that the last one went.
type servedBy struct {
	*pool.Replica
	proxy                   *Proxy
	fingerprint, id, tenant string
	format                  *wire.Format
	translated              bool
	header                  http.Header
}

var errNotWanted = errors.New("the engine has changed, or the conversation has been purged")

func (s *servedBy) WhileIdle(ctx context.Context, work func(context.Context) error) error {
	lease, idle, err := s.proxy.pool.AcquireIdle(ctx, s.Name())
	if err != nil {
		return err
	}
	defer lease.Release()
	s.Replica = lease.Replica // a reload may have replaced it
	return work(idle)
}

func (s *servedBy) Prefill(ctx context.Context, body []byte) (backend.Prefill, error) {
	defer s.Busy()()
	adapter := s.Adapter()
	if adapter == nil || s.proxy.store.Purged(s.id) {
		return backend.Prefill{}, errNotWanted
	}
	req, err := s.request(ctx, body)
	if err != nil {
		return backend.Prefill{}, err
	}
	return adapter.Prefill(ctx, *req, s.fingerprint)
}

// request has the id of the one that it follows, so that its KV belongs to that conversation.
func (s *servedBy) request(ctx context.Context, body []byte) (*backend.Request, error) {
	r, err := s.format.Parse(body, s.tenant)
	if err != nil {
		return nil, err
	}
	defer r.Release()
	req := &backend.Request{
		ID: s.id, Path: s.format.Path, Model: s.EngineModel(r.Model), Body: body, Header: s.header.Clone(),
		Tenant: s.tenant, Salt: r.Salt, NoStore: r.NoStore, Hashes: r.Hashes[:len(r.Hashes)-1], // without the stand-in's
	}
	if s.translated {
		fit := fitter{noOwnRoute: true}
		if err := fit.toChat(ctx, s.Replica, s.format, req, translate.Stored{}); err != nil {
			return nil, err
		}
	}
	if req.Model != r.Model {
		req.Body = wire.WithModel(req.Body, req.Model)
	}
	return req, nil
}
