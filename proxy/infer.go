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
	"rekindle/internal/translate"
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
	keeping *keeping // nil unless there is something to note of a response

	// Of the current attempt.
	lease      *lease
	turn       backend.Turn
	reader     wire.Reader
	translated *translate.Reply // nil if the engine has the request's own API
	noUsage    bool             // the engine refused to be asked for it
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
	var owner string
	if err == nil && format == wire.Responses {
		owner, err = x.resume()
	}
	if err == nil {
		x.before = p.opts.Store.History().Last(x.request.Cuts)
		if x.request.Stream && p.opts.KeepAlive > 0 {
			x.out.keepAlive(p.opts.KeepAlive)
			defer x.out.stopKeepAlive()
		}
		err = p.failOver(x.original.Context(), want{model: x.request.Model, request: x.request, only: owner}, x.attempt)
	}
	if err != nil {
		x.refuse(format, err)
	}
	return nil
}

// attempt gives the request to one backend: as it is or, if the engine lacks its API, as chat.
func (x *exchange) attempt(ctx context.Context, on *lease, isLast func() bool) error {
	x.lease = on
	if api := x.request.Format; !api.Optional || !on.lacks(api) {
		if err := x.forward(ctx, api, isLast); !errors.Is(err, errLacksRoute) {
			return err
		}
	}
	return x.forward(ctx, wire.Chat, isLast)
}

// forward restores, sends and relays. api is the one that the engine is spoken to in.
func (x *exchange) forward(ctx context.Context, api *wire.Format, isLast func() bool) error {
	req, addedUsage, err := x.requestFor(api)
	if err != nil {
		return err
	}
	x.turn, err = x.lease.Adapter().Begin(ctx, req)
	x.loans.kept = x.loans.kept || !req.DoneWithBody
	if err != nil {
		x.turn = nil
		return err
	}
	defer x.endTurn(backend.NoCounts)
	x.reader, x.restoring, x.sent = api.NewReader(addedUsage && x.translated == nil, req.Prefilled), req.Restoring, time.Now()
	x.reader.AddPrefillTime(req.PrefillTook)

	resp, err := x.send(ctx, api, req)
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
	return x.relayWhole(resp, addedUsage)
}

func (x *exchange) send(ctx context.Context, api *wire.Format, req *backend.Request) (*http.Response, error) {
	switch {
	case api.Optional:
		return sendIfServed(ctx, x.lease, x.original, req.Header, req.Body)
	case x.translated == nil:
		return send(ctx, x.lease, x.original, req.Header, req.Body)
	}
	resp, err := sendTo(ctx, x.lease, http.MethodPost, api.Path, req.Header, req.Body)
	if err == nil && resp.StatusCode == http.StatusOK { // so it was the route that was missing, and nothing else
		x.lease.noteLacks(x.request.Format)
	}
	return resp, err
}

func (x *exchange) requestFor(api *wire.Format) (req *backend.Request, addedUsage bool, err error) {
	r, on := x.request, x.lease
	req = &backend.Request{
		ID: x.record.ID, Path: r.Format.Path, Model: on.engineModel(r.Model), Body: r.Body, Header: upstreamHeaders(x.original, x.who),
		Tenant: x.who.tenant, Salt: r.Salt, NoStore: r.NoStore, Cuts: r.Cuts,
	}
	x.translated = nil
	lacksUsage := r.LacksUsage() && !on.status().Engine.CountsUnasked
	if api != r.Format {
		if err := x.translateRequest(req); err != nil {
			return nil, false, err
		}
		lacksUsage = r.Stream
	}
	if req.Model != r.Model {
		req.Body = wire.WithModel(req.Body, req.Model)
	}
	ask := on.Config().AskUsage
	addedUsage = lacksUsage && !x.noUsage && (ask == nil || *ask)
	if addedUsage {
		req.Body = r.AskUsage(req.Body, x.loans.take)
	}
	return req, addedUsage, nil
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
