package proxy

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"strconv"
	"time"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/internal/translate"
	"rekindle/proxy/internal/nextturn"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/miss"
	"rekindle/proxy/route"
	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

// exchange is one inference request, from its arrival to its record.
type exchange struct {
	proxy    *Proxy
	who      caller
	original *http.Request
	request  *wire.Request
	memory   reservation
	out      *downstream
	arrived  time.Time
	// lastServed[i] says where and when prefix i was last served. It is read on arrival, before this request updates it.
	lastServed []*cache.PrefixRecord
	outline    *miss.Outline
	keeping    *keeping       // nil unless there is something to note of a response
	turn       *nextturn.Turn // nil unless its next turn may be computed ahead
	warming    bool           // it is `cache warm` that asks, and no client
	fitter     fitter

	// Of the current attempt.
	lease      *pool.Lease
	active     backend.ActiveRequest
	reader     wire.Reader
	translated *translate.Reply // nil if the engine has the request's own API
	noUsage    bool             // the engine refused to be asked for it
	noSalt     bool             // the engine refused the cache_salt that its adapter added
	onlyAsChat bool             // the engine has the request's route, but this tenant may not use it
	restoring  time.Duration
	prefilling time.Duration // what the engine spent on the prompt before the request itself was sent
	sent       time.Time
	firstToken time.Time
	lastToken  time.Time // of an unstreamed reply, when it came
	chunks     int

	record   stats.Request
	finished bool
}

func (p *Proxy) newExchange(w http.ResponseWriter, r *http.Request, who caller, format *wire.Format) *exchange {
	x := &exchange{proxy: p, who: who, original: r, out: newDownstream(w), memory: p.newReservation(), arrived: time.Now()}
	x.record = stats.Request{ID: newRequestID(), Time: x.arrived, Tenant: who.tenant, API: format.Path}
	x.reader = format.NewReader(false, 0)
	w.Header().Set("X-Request-Id", x.record.ID)
	return x
}

// infer is a request's whole story.
func (x *exchange) infer(format *wire.Format) {
	p := x.proxy
	defer x.memory.release()

	body, err := readBody(x.out.w, x.original, p.options().MaxBody, &x.memory)
	if err == nil {
		x.request, err = x.parse(format, body)
	}
	var owner string
	if err == nil && format == wire.Responses {
		owner, err = x.resume()
	}
	if err == nil {
		r := x.request
		x.announce()
		defer p.recorder.Stop(x.record.ID)
		x.lastServed = p.store.History().Last(r.Hashes)
		if every := p.options().KeepAlive; r.Stream && every > 0 {
			x.out.keepAlive(every, format.KeepAlive(x.original.Header))
			defer x.out.stopKeepAlive()
		}
		query := pool.Query{Model: r.Model, Only: cmp.Or(guestOf(x.original), owner), NoStart: x.who.page, Route: route.Request{Hashes: r.Hashes, Hint: r.Hint, Stream: r.Stream}}
		err = p.pool.FailOver(x.original.Context(), query, x.attempt)
	}
	if err != nil {
		x.explainFailure(err)
		x.finish(x.refusal(format, p.tell(x.who, err)))
	}
}

// parse reserves the memory for a body's tree before it builds that.
func (x *exchange) parse(format *wire.Format, body []byte) (*wire.Request, error) {
	if err := x.memory.growForTree(body); err != nil {
		return nil, err
	}
	return format.Parse(x.proxy.stabilise(x.original.Header, format.Path, body), x.who.tenant)
}

// stabilise makes the edits that the config and the request ask for.
func (p *Proxy) stabilise(h http.Header, path string, body []byte) []byte {
	if h.Get(wire.MoveProjectTextHeader) == "1" {
		body = wire.MoveProjectText(path, body)
	}
	return p.options().Stabilise.Apply(path, body)
}

// attempt gives the request to one backend: as chat or as it is, and the other way if that one cannot take it.
func (x *exchange) attempt(ctx context.Context, on *pool.Lease, isLast func() bool) error {
	x.lease = on
	x.advance(stats.Waiting)
	x.noteRequest()
	x.beginTurn()
	if on.Translates(x.request.Format) {
		if err := x.forward(ctx, wire.Chat, isLast); !errors.Is(err, errNeedsOwnRoute) {
			return err
		}
	}
	err := x.forward(ctx, x.request.Format, isLast)
	if x.onlyAsChat = errors.Is(err, backend.ErrOnlyAsChat); !x.onlyAsChat && !errors.Is(err, errLacksRoute) {
		return err
	}
	x.fitter.noOwnRoute = true
	return x.forward(ctx, wire.Chat, isLast)
}

// forward restores, sends and relays. api is the one that the engine is spoken to in.
func (x *exchange) forward(ctx context.Context, api *wire.Format, isLast func() bool) error {
	req, addedUsage, err := x.requestFor(ctx, api)
	if err != nil {
		return err
	}
	admitted, err := x.lease.Adapter().Begin(ctx, *req)
	if split, ok := errors.AsType[backend.SplitList](err); ok {
		admitted, err = backend.Admission{ActiveRequest: x.newPromptList(req, split.AtOnce)}, nil
	}
	if err != nil {
		return err
	}
	x.active, *req = admitted.ActiveRequest, admitted.Apply(*req)
	defer x.leaveEngine(backend.NoCounts)
	x.reader, x.restoring, x.sent = api.NewReader(addedUsage && x.translated == nil, admitted.Prefilled), admitted.Restoring, time.Now()
	x.prefilling = admitted.PrefillTook
	x.reader.AddPrefillTime(x.prefilling)
	x.reader.Expect(x.request)
	if asked := x.request.Model; asked != req.Model && asked != "" && x.translated == nil {
		x.reader.ShowAlias(asked)
	}

	x.advance(stats.Prefilling)
	resp, err := x.send(ctx, api, req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	var end ending
	switch {
	case turnedAway(resp.StatusCode) && !isLast():
		err = pool.ErrTryAnother
	case resp.StatusCode == http.StatusOK && isEventStream(resp):
		end, err = x.relayStream(resp)
	default:
		end, err = x.relayWhole(ctx, resp, addedUsage)
	}
	if list, ok := x.active.(*promptList); ok {
		list.total(&x.reader.Reply, time.Since(x.sent))
	}
	if err == nil {
		x.finish(end)
	}
	return err
}

func (x *exchange) send(ctx context.Context, api *wire.Format, req *backend.Request) (*http.Response, error) {
	switch list, isList := x.active.(*promptList); {
	case isList:
		return list.send(ctx)
	case api.Optional:
		return sendIfServed(ctx, x.lease, x.original, req.Header, req.Body)
	case x.translated == nil:
		return send(ctx, x.lease, x.original, req.Header, req.Body)
	}
	resp, err := sendTo(ctx, x.lease, http.MethodPost, api.Path, req.Header, req.Body)
	if err == nil && resp.StatusCode == http.StatusOK && !x.onlyAsChat && !x.lease.Translates(x.request.Format) { // so it was the route that was missing, and nothing else
		x.lease.NoteLacks(x.request.Format)
	}
	return resp, err
}

func (x *exchange) requestFor(ctx context.Context, api *wire.Format) (req *backend.Request, addedUsage bool, err error) {
	r, on := x.request, x.lease
	req = &backend.Request{
		ID: x.record.ID, Path: r.Format.Path, Model: on.EngineModel(r.Model), Body: r.AskCounts(r.Body), Header: upstreamHeaders(x.original, x.who),
		Tenant: x.who.tenant, Salt: r.Salt, NoStore: r.NoStore, Hashes: r.Hashes, Opening: x.warming, SaltRefused: x.noSalt,
		Prompts: r.Prompts, FromStore: x.original.Header.Get(backend.FromStoreHeader) == "1",
	}
	x.translated = nil
	lacksUsage := r.LacksUsage() && !on.Status().Engine.CountsUnasked
	if api != r.Format {
		if err := x.translateRequest(ctx, req); err != nil {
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
		req.Body = r.AskUsage(req.Body)
	}
	return req, addedUsage, nil
}

// leaveEngine tells the adapter how the current attempt ended. It does nothing the second time.
func (x *exchange) leaveEngine(o backend.Outcome) (backend.Reuse, backend.Identity) {
	active := x.active
	if active == nil {
		return backend.Reuse{}, backend.Identity{}
	}
	x.active = nil
	return active.Finish(o), active.Identity()
}

// refusal is the ending of a request that no engine answered.
func (x *exchange) refusal(format *wire.Format, err error) ending {
	e, ours := errors.AsType[wire.Error](err)
	if !ours {
		const clientClosedRequest = 499
		return ending{clientClosedRequest, stats.Cancelled, breakConnection}
	}
	return ending{e.Status, stats.Failed, func() {
		if x.out.stopKeepAlive() {
			_ = x.out.write(format.ErrorEvent(e)) // a client that has left needs no error
			return
		}
		sendError(x.out.w, format, e)
	}}
}

// newRequestID is random: a counter would tell a tenant how busy the others are.
func newRequestID() string { return "rk-" + strconv.FormatUint(rand.Uint64(), 36) }
