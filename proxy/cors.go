package proxy

import (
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
	// An engine's answer for an origin is asked for again after this long, and at every preflight.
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
		if origins := p.options().CORSOrigins; len(origins) > 0 {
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

// enginesCORS is the first engine's answer to a page's origin, or nil if any engine refuses that origin.
func (p *Proxy) enginesCORS(r *http.Request, preflight bool) (allowed http.Header, err error) {
	for waited := false; ; waited = true {
		for _, replica := range p.pool.All() {
			answer, known := p.corsAnswers.of(r, replica, preflight)
			if known && answer.Get("Access-Control-Allow-Origin") == "" {
				return nil, nil
			}
			if allowed == nil {
				allowed = answer
			}
		}
		if allowed != nil || waited || !preflight {
			return allowed, nil
		}
		// No engine has ever answered, so a preflight waits for one as its request would.
		if err := p.pool.AwaitAny(r.Context()); err != nil {
			return nil, err
		}
	}
}

// corsAnswers remembers what each engine said to each origin, for when it is down or too busy to say it again.
type corsAnswers struct {
	mu      sync.Mutex
	answers map[corsQuestion]corsAnswer
}

type corsQuestion struct{ backend, origin string }

type corsAnswer struct {
	header http.Header
	at     time.Time
}

func (a *corsAnswers) of(r *http.Request, engine *pool.Replica, preflight bool) (header http.Header, known bool) {
	const maxOrigin = 512
	question := corsQuestion{engine.Name(), r.Header.Get("Origin")}
	a.mu.Lock()
	last, known := a.answers[question]
	a.mu.Unlock()
	if !engine.Status().Up || len(question.origin) > maxOrigin || known && !preflight && time.Since(last.at) < corsLifetime {
		return last.header, known
	}
	patience := pool.ProbePatience
	if known {
		patience = pool.BriefProbe
	}
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	ask := corsHeaders(r.Header)
	ask.Set("Origin", question.origin)
	if !preflight {
		ask.Set("Access-Control-Request-Method", http.MethodPost)
	}
	// Always this one route: the caller has shown no key, so it must not choose where the engine is called.
	resp, err := engine.Client().Forward(ctx, http.MethodOptions, wire.Chat.Path, ask, nil)
	if err != nil {
		return last.header, known
	}
	resp.Body.Close()
	header = corsHeaders(resp.Header)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.answers == nil || len(a.answers) >= maxCORSAnswers {
		a.answers = map[corsQuestion]corsAnswer{}
	}
	a.answers[question] = corsAnswer{header, time.Now()}
	return header, true
}
