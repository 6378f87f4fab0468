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
	"rekindle/backend/supervise"
	"rekindle/cache"
	"rekindle/proxy/admin"
	"rekindle/proxy/internal/nextturn"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/internal/recent"
	"rekindle/proxy/internal/recompute"
	"rekindle/proxy/internal/responses"
	"rekindle/proxy/metrics"
	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

// Defaults of the Options.
const (
	DefaultMaxBody          = 64 << 20
	DefaultMaxRequestMemory = 2 << 30
	DefaultStartTimeout     = 5 * time.Minute
	DefaultKeepAlive        = 15 * time.Second
)

// Options configure a proxy.
type Options struct {
	Store    *cache.Store
	Persist  bool
	Prewarm  bool
	Engines  []backend.Engine // the last must accept any server
	Backends []backend.Config
	Keys     []Key
	// PrefillNextTurn has an idle engine compute the start of a chat's next prompt, where that is not the reply as it was generated.
	PrefillNextTurn bool
	// Recompute has an idle engine compute pins and likely conversations again, once their stored KV no longer fits.
	Recompute bool
	// NoAdopt is for a proxy that serves one command: it does not adopt, and so never stops, a running engine.
	NoAdopt bool
	// ControlToken is an admin key for this machine's own commands. It does not turn keys on.
	ControlToken string

	Routes       []string      // more paths to forward; a trailing * matches any rest
	MaxBody      int64         // after decompression
	StartTimeout time.Duration // how long a request waits for an engine that is being started
	StallAfter   time.Duration // of silence from an engine; 0 is 20 s
	KeepAlive    time.Duration // of silence before a stream's first token; negative turns them off

	// MaxRequestMemory bounds what all requests hold from their arrival until their first token.
	MaxRequestMemory int64
	// CORSOrigins are the origins whose pages may call the API; "*" is all. With none, the engines decide.
	CORSOrigins []string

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
	current  atomic.Pointer[Options]
	store    *cache.Store
	log      *slog.Logger
	echo     *echo.Echo
	guests   *echo.Echo // the routes of a guest's engine
	pool     *pool.Pool
	keys     atomic.Pointer[keyring]
	started  time.Time
	recorder *stats.Recorder
	exporter *metrics.Exporter
	admin    *admin.Admin

	nextTurns   *nextturn.Planner
	recomputing *recompute.Planner

	requestMemory atomic.Int64 // reserved by all requests
	corsAnswers   corsAnswers

	responses  *responses.Store
	refused    recent.Map[refusedMessage, bool]
	stopExpiry func()
}

// New starts watching the backends. Close stops that.
func New(opts Options) *Proxy {
	opts.Log = cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	p := &Proxy{store: opts.Store, log: opts.Log, started: time.Now(), echo: echo.New(), recorder: stats.NewRecorder(opts.Store.History()), exporter: metrics.New()}
	p.current.Store(&opts)
	p.nextTurns = nextturn.New(opts.Store)
	startTimeout := func() time.Duration { return p.options().StartTimeout }
	p.pool = pool.New(pool.Options{
		Store: opts.Store, Persist: opts.Persist, Log: opts.Log,
		Watch:          supervise.Options{Engines: opts.Engines, Prewarm: opts.Prewarm, StallAfter: opts.StallAfter, NoAdopt: opts.NoAdopt},
		StartTimeout:   startTimeout,
		SeveralTenants: func() bool { return len(p.keys.Load().tenants().Names) > 1 },
	})
	p.Update(opts)
	p.openResponses()
	p.startRecomputing(opts.Recompute)
	p.admin = admin.New(opts.Store, p.responses, &admin.Running{
		Pool: p.pool, Recorder: p.recorder, Exporter: p.exporter, NextTurns: p.nextTurns, Recomputing: p.recomputing,
		Persist: opts.Persist, StartTimeout: startTimeout,
	})
	p.echo.HTTPErrorHandler = p.writeError
	p.addRoutes()
	p.addGuestRoutes()
	return p
}

func (p *Proxy) options() *Options { return p.current.Load() }

// Update applies the options that can change while requests run: Backends and Keys as Reload does,
// MaxBody, MaxRequestMemory, StartTimeout, KeepAlive, Stabilise, CORSOrigins and PrefillNextTurn. It ignores the others.
func (p *Proxy) Update(from Options) {
	next := *p.options()
	next.MaxBody = cmp.Or(from.MaxBody, DefaultMaxBody)
	next.MaxRequestMemory = cmp.Or(from.MaxRequestMemory, DefaultMaxRequestMemory)
	next.StartTimeout = cmp.Or(from.StartTimeout, DefaultStartTimeout)
	next.KeepAlive = cmp.Or(from.KeepAlive, DefaultKeepAlive)
	next.Stabilise, next.CORSOrigins, next.PrefillNextTurn = from.Stabilise, from.CORSOrigins, from.PrefillNextTurn
	p.current.Store(&next)
	p.Reload(from.Backends, from.Keys)
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) { p.echo.ServeHTTP(w, r) }

// Reload replaces the backends and keys. A backend that has gone finishes its requests first.
func (p *Proxy) Reload(backends []backend.Config, keys []Key) {
	p.keys.Store(newKeyring(keys, p.options().ControlToken))
	p.pool.Replace(backends)
	p.noteBackends()
}

// Close waits for the pending saves until ctx ends, and then stops the backends.
func (p *Proxy) Close(ctx context.Context) {
	p.nextTurns.Close()
	p.recomputing.Close()
	p.pool.AwaitSaves(ctx)
	p.pool.Close()
	p.stopExpiry()
}

// formatOf gives the API whose error shape suits a path.
func formatOf(path string) *wire.Format {
	switch {
	case strings.HasPrefix(path, wire.Messages.Path):
		return wire.Messages
	case path == wire.Completion.Path, path == completionAlias, path == wire.Infill.Path:
		return wire.Completion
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
