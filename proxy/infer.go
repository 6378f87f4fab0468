package proxy

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/labstack/echo/v4"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/proxy/miss"
	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

// exchange is one inference request, from its arrival to its record.
type exchange struct {
	proxy    *Proxy
	who      caller
	original *http.Request
	request  *wire.Request
	loans    loans
	out      *downstream
	arrived  time.Time
	// before has, for each leading cut, the request that had last served it when this one arrived.
	before  []*cache.Serving
	outline *miss.Outline

	// Of the current attempt.
	lease      *lease
	turn       backend.Turn
	reader     wire.Reader
	noUsage    bool // the engine refused to be asked for it
	restoring  time.Duration
	sent       time.Time
	firstToken time.Time
	lastToken  time.Time
	chunks     int

	record   stats.Request
	finished bool
}

// infer is a request's whole story.
func (p *Proxy) infer(c echo.Context, who caller, format *wire.Format) error {
	x := &exchange{proxy: p, who: who, original: c.Request(), out: newDownstream(c.Response()), arrived: time.Now()}
	x.record = stats.Request{ID: newRequestID(), Time: x.arrived, Tenant: who.tenant, API: format.Path}
	x.reader = format.NewReader(false, 0)
	c.Response().Header().Set("X-Request-Id", x.record.ID)

	body, err := readBody(c.Response(), x.original, p.opts.MaxBody, &x.loans)
	if err == nil {
		x.request, err = format.Parse(p.opts.Stabilise.Apply(format.Path, body), who.tenant)
	}
	if err == nil {
		x.before = p.opts.Store.History().Last(x.request.Cuts)
		if x.request.Stream && p.opts.KeepAlive > 0 {
			x.out.keepAlive(p.opts.KeepAlive)
			defer x.out.stopKeepAlive()
		}
		err = p.failOver(x.original.Context(), want{model: x.request.Model, request: x.request}, x.attempt)
	}
	if err != nil {
		x.refuse(format, err)
	}
	return nil
}

// attempt restores, forwards and relays, on one backend.
func (x *exchange) attempt(ctx context.Context, on *lease, isLast func() bool) (err error) {
	req, hideUsage := x.requestFor(on)
	x.lease = on
	x.turn, err = on.Adapter().Begin(ctx, req)
	if x.loans.kept = x.loans.kept || !req.DoneWithBody; err != nil {
		x.turn = nil
		return err
	}
	defer x.endTurn(backend.NoCounts)
	x.reader, x.restoring, x.sent = x.request.Format.NewReader(hideUsage, req.Prefilled), req.Restoring, time.Now()
	x.reader.AddPrefillTime(req.PrefillTook)

	resp, err := send(ctx, on, x.original, req.Header, req.Body)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	switch {
	case turnedAway(resp.StatusCode) && !isLast():
		return errTryAnother
	case resp.StatusCode == http.StatusOK && strings.HasPrefix(resp.Header.Get("Content-Type"), "text/event-stream"):
		return x.relayStream(resp)
	}
	return x.relayWhole(resp, hideUsage)
}

func (x *exchange) requestFor(on *lease) (_ *backend.Request, hideUsage bool) {
	r := x.request
	req := &backend.Request{
		ID: x.record.ID, Path: r.Format.Path, Model: on.engineModel(r.Model), Body: r.Body, Header: upstreamHeaders(x.original, x.who),
		Tenant: x.who.tenant, Salt: r.Salt, NoStore: r.NoStore, Cuts: r.Cuts,
	}
	if req.Model != r.Model {
		req.Body = wire.WithModel(req.Body, req.Model)
	}
	ask := on.Config().AskUsage
	if hideUsage = r.LacksUsage() && !x.noUsage && (ask == nil || *ask) && !on.status().Engine.CountsUnasked; hideUsage {
		req.Body = r.AskUsage(req.Body, x.loans.take)
	}
	return req, hideUsage
}

// endTurn does nothing the second time.
func (x *exchange) endTurn(o backend.Outcome) (reuse backend.Reuse, identity backend.Identity) {
	if turn := x.turn; turn != nil {
		x.turn = nil
		reuse = turn.Finish(o)
		identity = turn.Identity()
	}
	return reuse, identity
}

// refuse answers a request that no engine did.
func (x *exchange) refuse(format *wire.Format, err error) {
	e, ours := errors.AsType[wire.Error](err)
	if !ours {
		const clientClosedRequest = 499
		x.finish(clientClosedRequest, stats.Cancelled)
		panic(http.ErrAbortHandler)
	}
	x.finish(e.Status, stats.Failed)
	if x.out.stopKeepAlive() {
		_ = x.out.write(format.ErrorEvent(e)) // a client that has left needs no error
		return
	}
	sendError(x.out.w, format, e)
}

// newRequestID is random: a counter would tell a tenant how busy the others are.
func newRequestID() string { return "rk-" + strconv.FormatUint(rand.Uint64(), 36) }
