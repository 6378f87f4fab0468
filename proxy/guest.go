package proxy

import (
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/labstack/echo/v4"

	"rekindle/backend"
	"rekindle/proxy/dashboard"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/wire"
)

// Guest is an engine that `rekindle run` has brought. It serves the requests that come through that run, and no others.
type Guest struct {
	proxy   *Proxy
	replica *pool.Replica
}

type guestKey struct{}

// guestOf names the guest that a request is for, if any.
func guestOf(r *http.Request) string {
	name, _ := r.Context().Value(guestKey{}).(string)
	return name
}

// Admit starts watching a guest, which must Leave before the proxy is closed. It returns nil if the name is taken.
func (p *Proxy) Admit(c backend.Config) *Guest {
	if r := p.pool.Admit(c); r != nil {
		return &Guest{p, r}
	}
	return nil
}

// Status returns how the engine is, and a channel that closes when that may have changed.
func (g *Guest) Status() (BackendStats, <-chan struct{}) {
	_, changed := g.replica.Backend.Status()
	return g.proxy.backendStats(g.replica), changed
}

// Leave returns once the engine's requests have ended and their KV is saved, or ctx has ended.
func (g *Guest) Leave(ctx context.Context) { g.proxy.pool.Dismiss(ctx, g.replica) }

// ServeHTTP checks no key but on rekindle's own routes.
func (g *Guest) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	r = r.WithContext(context.WithValue(r.Context(), guestKey{}, g.replica.Name()))
	if IsOwnRoute(r.URL.Path) {
		g.proxy.echo.ServeHTTP(w, r)
	} else {
		g.proxy.guests.ServeHTTP(w, r)
	}
}

// addGuestRoutes forwards whatever is not timed, because a guest's clients have all of its routes.
func (p *Proxy) addGuestRoutes() {
	p.guests = echo.New()
	p.guests.HTTPErrorHandler = p.writeError
	p.guests.RouteNotFound("/*", p.keyed(p.pass), p.cors)
	p.addInferenceRoutes(func(methods []string, path string, handle echo.HandlerFunc) {
		p.guests.Match(methods, path, handle, p.cors)
	})
}

// IsOwnRoute reports whether a path stays rekindle's where it listens in an engine's place.
func IsOwnRoute(path string) bool {
	return strings.HasPrefix(path, ownPrefix+"/") || slices.Contains([]string{ownPrefix, "/readyz", "/healthz", "/stats", "/stats/stored"}, path)
}

// NeedsKey reports whether one of those paths shows figures or changes the store.
func NeedsKey(ownPath string) bool {
	path := strings.TrimPrefix(ownPath, ownPrefix)
	return dashboard.Routes[path] == nil && !slices.Contains([]string{"", "/readyz", "/healthz"}, path)
}

// ConcernsKV reports whether a request to an engine may use its KV, or a response that the proxy has made.
func ConcernsKV(method, path string) bool {
	return method == http.MethodPost || method != http.MethodOptions && strings.HasPrefix(path, wire.Responses.Path+"/")
}

// KeyCheck returns a test of whether a request has one of these keys. With none, every request passes.
func KeyCheck(tokens []string) func(http.Header) bool {
	var keys []Key
	for _, token := range tokens {
		keys = append(keys, Key{Token: token})
	}
	ring := newKeyring(keys, "")
	return func(h http.Header) bool {
		_, ok := ring.identify(h)
		return ok
	}
}
