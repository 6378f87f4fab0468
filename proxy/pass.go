package proxy

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"path"
	"strings"

	"github.com/labstack/echo/v4"

	"rekindle/backend"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/wire"
)

// pass forwards a request that is neither hashed nor timed.
func (p *Proxy) pass(c echo.Context, who caller) error {
	r := c.Request()
	if clean := path.Clean(r.URL.Path); clean != strings.TrimSuffix(r.URL.Path, "/") {
		return echo.ErrNotFound // dot segments would lead out of a wildcard
	}
	memory := p.newReservation()
	defer memory.release()
	body, err := readBody(c.Response(), r, p.options().MaxBody, &memory)
	counted := countedAPIs[r.URL.Path]
	if r.Method != http.MethodPost {
		counted = nil
	}
	if err == nil && counted != nil {
		err = memory.growForTree(body)
	} else if err == nil {
		err = memory.grow(wire.MeasureTree(body))
	}
	if err != nil {
		return err
	}
	body = p.stabilise(r.Header, r.URL.Path, wire.Unambiguous(body))
	var owner, previousID string
	if counted == wire.Responses {
		body, owner, previousID, err = p.withKeptConversation(who, body)
		if err != nil {
			return err
		}
	}
	inForm, _ := formModel(r.Header, body)
	query := pool.Query{Model: cmp.Or(wire.ModelOf(body), inForm, c.QueryParam("model")), Only: cmp.Or(guestOf(r), owner), NoStart: who.page}
	query.Passive = query.Model == "" && r.Method != http.MethodPost
	return p.pool.FailOver(r.Context(), query, func(ctx context.Context, on *pool.Lease, isLast func() bool) error {
		r, sent, out := r, body, newDownstream(c.Response())
		if name := on.EngineModel(query.Model); name != query.Model && query.Model != "" {
			r, sent = withEngineModel(r, body, query.Model, name)
			out.alias = query.Model
		}
		forward := send
		if counted != nil {
			forward = sendCount
		}
		req := backend.Request{Path: r.URL.Path, Model: on.EngineModel(query.Model), Body: sent, Header: upstreamHeaders(r, who), Tenant: who.tenant}
		if takesSlot := on.Status().Engine.TakesSlot; r.Method == http.MethodPost && takesSlot != nil && takesSlot(req.Path) {
			return passOpaque(ctx, on, r, req, out, isLast)
		}
		resp, err := forward(ctx, on, r, req.Header, sent)
		if errors.Is(err, errLacksRoute) && previousID != "" {
			return p.noPrevious(previousID)
		}
		if errors.Is(err, errLacksRoute) {
			return countAsChat(ctx, on, counted, c.Response(), &req, isLast)
		}
		if err != nil {
			return err
		}
		return relayUnread(resp, out, isLast)
	})
}

func relayUnread(resp *http.Response, out *downstream, isLast func() bool) error {
	defer resp.Body.Close()
	if turnedAway(resp.StatusCode) && !isLast() {
		return pool.ErrTryAnother
	}
	if out.alias != "" {
		showAlias(resp, out.alias)
	}
	out.copy(resp)
	return nil
}
