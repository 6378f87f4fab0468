package proxy

import (
	"cmp"
	"context"
	"maps"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/labstack/echo/v4"
	"github.com/labstack/echo/v4/middleware"

	"rekindle/proxy/internal/pool"
	"rekindle/proxy/wire"
)

const (
	corsPrefix = "Access-Control-"
	// An engine's answer for an origin is asked for again after this long.
	corsLifetime   = time.Minute
	maxCORSAnswers = 1024
)

// cors gives a web page the headers that let it read the API's replies. A browser sends no key with a preflight, so this comes before the keys.
func (p *Proxy) cors(next echo.HandlerFunc) echo.HandlerFunc {
	return func(c echo.Context) error {
		r := c.Request()
		if r.Header.Get("Origin") == "" {
			return next(c)
		}
		if origins := p.options().CORSOrigins; len(origins) > 0 && guestOf(r) == "" {
			return allowOrigins(origins, next)(c)
		}
		// The proxy writes some replies itself, such as errors and the start of a slow stream. Those get the engines' answer too.
		preflight := r.Method == http.MethodOptions && r.Header.Get("Access-Control-Request-Method") != ""
		answer, err := p.enginesCORS(r, preflight)
		maps.Copy(c.Response().Header(), answer)
		switch {
		case !preflight:
			return next(c)
		case err != nil:
			return err
		}
		return c.NoContent(http.StatusNoContent)
	}
}

// allowOrigins answers for the origins in the config, whatever the engine says.
func allowOrigins(origins []string, next echo.HandlerFunc) echo.HandlerFunc {
	return middleware.CORSWithConfig(middleware.CORSConfig{
		AllowOrigins:  origins,
		AllowMethods:  []string{http.MethodGet, http.MethodHead, http.MethodPost, http.MethodDelete},
		ExposeHeaders: []string{"X-Request-Id", "Server-Timing", "Retry-After"},
	})(func(c echo.Context) error {
		h := c.Response().Header()
		ours := corsHeaders(h)
		c.Response().Before(func() {
			maps.DeleteFunc(h, func(name string, _ []string) bool { return strings.HasPrefix(name, corsPrefix) })
			maps.Copy(h, ours)
		})
		return next(c)
	})
}

func corsHeaders(from http.Header) http.Header {
	h := maps.Clone(from)
	maps.DeleteFunc(h, func(name string, _ []string) bool { return name != "Vary" && !strings.HasPrefix(name, corsPrefix) })
	return h
}

// enginesCORS is what the engines say to a page. One that allows it is enough for a preflight, since the
// reply will have its own engine's headers. What the proxy writes itself needs all of them.
func (p *Proxy) enginesCORS(r *http.Request, preflight bool) (http.Header, error) {
	var allowed http.Header
	refused := false
	for _, engine := range p.pool.Among(guestOf(r)) {
		answer, known := p.corsAnswers.of(r, engine, pool.ProbePatience)
		if answer.Get("Access-Control-Allow-Origin") == "" {
			refused = refused || known
		} else if allowed == nil {
			allowed = answer
		}
	}
	switch {
	case refused && !preflight:
		return nil, nil
	case refused || allowed != nil || !preflight:
		return allowed, nil
	}
	if p.pool.AnyOnDemand() && !p.pool.AnyUp() { // a preflight has no key and names no model, so it starts no engine
		return nil, wire.Error{Status: http.StatusServiceUnavailable, Code: "engine_unavailable",
			Message: "No engine is loaded that could allow this page's origin. List it under cors_origins in rekindle's config."}
	}
	// No engine has answered, so the preflight waits for one that is starting or busy, as its request would.
	err := p.pool.FailOver(r.Context(), pool.Query{Only: guestOf(r), Passive: true}, func(_ context.Context, on *pool.Lease, _ func() bool) error {
		answer, known := p.corsAnswers.of(r, on.Replica, p.options().StartTimeout)
		allowed = answer
		if !known {
			return pool.ErrTryAnother
		}
		return nil
	})
	return allowed, err
}

// corsAnswers remembers what each engine said to each origin, for when it is down or too busy to say it again.
type corsAnswers struct {
	mu      sync.Mutex
	answers map[corsQuestion]corsAnswer
}

type corsQuestion struct{ backend, origin, method, headers string }

type corsAnswer struct {
	header http.Header
	at     time.Time
}

// of asks an engine, unless it has answered the same lately. patience is for one that never has.
func (a *corsAnswers) of(r *http.Request, engine *pool.Replica, patience time.Duration) (header http.Header, known bool) {
	const maxQuestion = 4 << 10
	anyRequest := corsQuestion{backend: engine.Name(), origin: r.Header.Get("Origin")}
	question := anyRequest
	question.method, question.headers = r.Header.Get("Access-Control-Request-Method"), r.Header.Get("Access-Control-Request-Headers")
	a.mu.Lock()
	last, known := a.answers[question]
	a.mu.Unlock()
	if len(question.origin)+len(question.method)+len(question.headers) > maxQuestion {
		return nil, true
	}
	if !engine.Status().Up || known && time.Since(last.at) < corsLifetime {
		return last.header, known
	}
	if known {
		patience = pool.BriefProbe
	}
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	ask := corsHeaders(r.Header)
	ask.Set("Origin", question.origin)
	ask.Set("Access-Control-Request-Method", cmp.Or(question.method, http.MethodPost))
	// Always this one route: the caller has shown no key, so it must not choose where the engine is called.
	resp, err := engine.Client().Forward(ctx, http.MethodOptions, wire.Chat.Path, ask, nil)
	if err != nil {
		return last.header, known
	}
	resp.Body.Close()
	answer := corsAnswer{corsHeaders(resp.Header), time.Now()}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.answers == nil || len(a.answers) >= maxCORSAnswers {
		a.answers = map[corsQuestion]corsAnswer{}
	}
	a.answers[question], a.answers[anyRequest] = answer, answer
	return answer.header, true
}
