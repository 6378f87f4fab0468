// Package proxy is rekindle's HTTP face: it forwards inference requests, times
// them, and shows the figures. infer.go tells one request's story.
//
// Invariants:
//
//   - A request reaches the engine as the client wrote it, but for fields that
//     rekindle adds and those that the config tells it to change. Only an engine
//     that lacks the request's API, or the response that it follows, gets a translation.
//   - A request is retried only before the engine's first byte has gone to the client.
//   - A stream that breaks upstream breaks downstream, or if translated ends in an error event.
//   - A request is in /stats, and its save is pending, before the client has the end of the reply.
//   - No prompt text and no key is logged.
package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/labstack/echo/v4"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/proxy/dashboard"
	"rekindle/proxy/internal/responses"
	"rekindle/proxy/metrics"
	"rekindle/proxy/route"
	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

// Defaults of the Options.
const (
	DefaultMaxBody      = 64 << 20
	DefaultStartTimeout = 5 * time.Minute
	DefaultKeepAlive    = 15 * time.Second
)

// Options configure a proxy.
type Options struct {
	Store    *cache.Store
	Persist  bool
	Prewarm  bool
	Engines  []backend.Engine // the last must accept any server
	Backends []backend.Config
	Keys     []Key
	// Visiting is for a proxy that serves one command: it does not adopt, and so never stops, a running engine.
	Visiting bool
	// ControlToken is an admin key for this machine's own commands. It does not turn keys on.
	ControlToken string

	Routes       []string      // more paths to forward; a trailing * matches any rest
	MaxBody      int64         // after decompression
	StartTimeout time.Duration // how long a request waits for an engine that is being started
	StallAfter   time.Duration // of silence from an engine; 0 is 20 s
	KeepAlive    time.Duration // of silence before a stream's first token; negative turns them off

	Stabilise wire.Stabilisers

	// KeepResponses is how many bytes of responses, text and all, are kept for each tenant. 0 keeps no text.
	KeepResponses   int64
	ResponsesMaxAge time.Duration // since a response was last used; 0 is no limit

	// Observers see each finished inference request. They must be quick, and keep no pointer.
	Observers []func(*stats.Request)
	Log       *slog.Logger
}

// Proxy is an http.Handler.
type Proxy struct {
	opts     Options
	echo     *echo.Echo
	pool     *pool
	keys     atomic.Pointer[keyring]
	recorder *stats.Recorder
	exporter *metrics.Exporter

	responses  *responses.Store
	stopExpiry func()
}

// forwarded are the inference routes that pass through untimed. An engine has
// admin routes under /v1/ too, so there is no wildcard.
var forwarded = []string{
	"/v1/embeddings", "/v1/rerank", "/v1/reranking", "/v1/score", "/v1/moderations",
	"/v1/messages/count_tokens", "/v1/responses/input_tokens", "/v1/chat/completions/input_tokens",
	"/v1/audio/transcriptions", "/v1/audio/translations", "/v1/audio/speech", "/v1/images/generations",
}

// New starts watching the backends. Close stops that.
func New(opts Options) *Proxy {
	opts.MaxBody = cmp.Or(opts.MaxBody, DefaultMaxBody)
	opts.StartTimeout = cmp.Or(opts.StartTimeout, DefaultStartTimeout)
	opts.KeepAlive = cmp.Or(opts.KeepAlive, DefaultKeepAlive)
	opts.Log = cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	p := &Proxy{opts: opts, echo: echo.New(), recorder: stats.NewRecorder(opts.Store.History()), exporter: metrics.New()}
	p.pool = &pool{opts: &p.opts, router: route.New(opts.Store.History())}
	p.Reload(opts.Backends, opts.Keys)
	p.openResponses()

	e := p.echo
	e.HTTPErrorHandler = p.writeError
	probes := []string{http.MethodGet, http.MethodHead}
	e.Match(probes, "/healthz", func(c echo.Context) error { return c.String(http.StatusOK, "ok\n") })
	e.Match(probes, "/readyz", p.ready)
	e.GET("/stats", p.keyed(p.stats))
	e.GET("/metrics", p.keyed(p.metrics))
	for path, file := range dashboard.Routes {
		e.Match(probes, path, echo.WrapHandler(file))
	}
	e.GET("/v1/models", p.keyed(p.listModels))
	e.GET("/v1/models/*", p.keyed(p.describeModel))
	for _, path := range append(forwarded, opts.Routes...) {
		e.Any(path, p.keyed(p.pass))
	}
	for _, f := range wire.Formats {
		e.POST(f.Path, p.keyed(func(c echo.Context, who caller) error { return p.infer(c, who, f) }))
		e.OPTIONS(f.Path, p.keyed(p.pass))
	}
	p.addResponseRoutes()
	p.addAdminRoutes()
	return p
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) { p.echo.ServeHTTP(w, r) }

// Reload replaces the backends and keys. A backend that has gone finishes its requests first.
func (p *Proxy) Reload(backends []backend.Config, keys []Key) {
	p.keys.Store(newKeyring(keys, p.opts.ControlToken))
	p.pool.replace(backends)
}

// Close waits for the pending saves until ctx ends, and then stops the backends.
func (p *Proxy) Close(ctx context.Context) {
	awaitSaves(ctx, p.opts.Store)
	p.pool.close()
	p.stopExpiry()
}

func awaitSaves(ctx context.Context, store *cache.Store) {
	for store.Counters().PendingSaves > 0 && ctx.Err() == nil {
		time.Sleep(10 * time.Millisecond)
	}
}

// formatOf gives the API whose error shape suits a path.
func formatOf(path string) *wire.Format {
	if strings.HasPrefix(path, wire.Messages.Path) {
		return wire.Messages
	}
	return wire.Chat
}

func (p *Proxy) writeError(err error, c echo.Context) {
	if c.Response().Committed {
		return
	}
	e, ours := errors.AsType[wire.Error](err)
	if !ours {
		e = wire.Error{Status: http.StatusInternalServerError, Code: "internal_error", Message: err.Error()}
	}
	if routing, ok := errors.AsType[*echo.HTTPError](err); ok {
		e = wire.Error{Status: routing.Code, Code: "unknown_route", Message: fmt.Sprintf(
			"rekindle does not serve %s %.200s. To forward another of the engine's routes, list it under routes in the config.",
			c.Request().Method, c.Request().URL.Path)}
	}
	sendError(c.Response(), formatOf(c.Request().URL.Path), e)
}

func sendError(w http.ResponseWriter, f *wire.Format, e wire.Error) {
	h := w.Header()
	h.Set("Content-Type", "application/json")
	h.Set("X-Content-Type-Options", "nosniff")
	switch e.Status {
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		h.Set("Retry-After", "1")
	case http.StatusUnauthorized:
		h.Set("WWW-Authenticate", "Bearer")
	}
	w.WriteHeader(e.Status)
	_, _ = w.Write(f.ErrorBody(e)) // a client that has left needs no error
}
