package proxy

import (
	"net/http"
	"slices"

	"github.com/labstack/echo/v4"

	"rekindle/proxy/dashboard"
	"rekindle/proxy/wire"
)

// forwarded are the inference routes that pass through untimed. An engine has
// admin routes under /v1/ too, so there is no wildcard.
var forwarded = []string{
	"/v1/embeddings", "/v1/rerank", "/v1/reranking", "/v1/score", "/v1/moderations",
	"/v1/messages/count_tokens", "/v1/responses/input_tokens", "/v1/chat/completions/input_tokens",
	"/v1/audio/transcriptions", "/v1/audio/translations", "/v1/audio/speech", "/v1/images/generations",
}

// completionAlias is sent on under this very path, because what it means is for the engine to say.
const completionAlias = "/completions"

var (
	getOnly  = []string{http.MethodGet}
	postOnly = []string{http.MethodPost}
	probes   = []string{http.MethodGet, http.MethodHead}
)

// ownPrefix is where all of rekindle's own routes are too, for when an engine's pages have their usual paths.
const ownPrefix = "/rekindle"

func (p *Proxy) addRoutes() {
	e := p.echo
	p.addOwnRoutes("")
	p.addOwnRoutes(ownPrefix)
	// The page names its files relatively, so it needs the slash.
	e.Match(probes, ownPrefix, func(c echo.Context) error { return c.Redirect(http.StatusFound, "."+ownPrefix+"/") })
	// The plugins have routes there in the engine, which no wildcard under routes may reach.
	e.Any(ownPrefix+"/*", func(echo.Context) error { return echo.ErrNotFound })

	// What engines answer beside the API. POST /props would change the engine's settings, and
	// /embeddings is another API on llama.cpp, so those are left out.
	p.addAPI(probes, "/health", p.health)
	p.addAPI(probes, "/v1/health", p.health)
	p.addAPI(getOnly, "/props", p.keyed(p.pass))
	p.addAPI(getOnly, "/models", underV1(p.keyed(p.listModels)))

	p.addAPI(getOnly, "/v1/models", p.keyed(p.listModels))
	p.addAPI(getOnly, "/v1/models/*", p.keyed(p.describeModel))
	for _, path := range slices.Concat(forwarded, p.options().Routes) {
		e.Any(path, p.keyed(p.pass), p.cors)
	}
	// These come after the forwarded routes, so that they hold where the config lists them too.
	p.addInferenceRoutes(p.addAPI)
}

func (p *Proxy) addInferenceRoutes(add func(methods []string, path string, handle echo.HandlerFunc)) {
	add(postOnly, "/chat/completions", underV1(p.inferHandler(wire.Chat)))
	add(postOnly, "/responses", underV1(p.inferHandler(wire.Responses)))
	add(postOnly, completionAlias, p.inferHandler(wire.Completion))
	for _, f := range wire.Formats {
		add(postOnly, f.Path, p.inferHandler(f))
	}
	add([]string{http.MethodGet, http.MethodDelete}, wire.Responses.Path+"/:id", p.keyed(p.storedResponse))
	add(postOnly, wire.Responses.Path+"/:id/cancel", p.keyed(p.storedResponse))
}

// addOwnRoutes adds the routes that rekindle answers by itself. No page of another origin may use them.
func (p *Proxy) addOwnRoutes(prefix string) {
	own := p.echo.Group(prefix)
	own.Match(probes, "/healthz", func(c echo.Context) error { return c.String(http.StatusOK, "ok\n") })
	own.Match(probes, "/readyz", p.ready)
	own.GET("/stats", p.ownPage(p.stats))
	own.GET("/stats/stored", p.ownPage(p.stored))
	own.GET("/metrics", p.ownPage(p.metrics))
	for path, file := range dashboard.Routes {
		own.Match(probes, path, echo.WrapHandler(file))
	}
	p.addAdminRoutes(prefix)
}

// addAPI adds a route that web pages may call, where the engine or cors_origins lets them.
func (p *Proxy) addAPI(methods []string, path string, handle echo.HandlerFunc) {
	p.echo.Match(methods, path, handle, p.cors)
	p.echo.OPTIONS(path, p.keyed(p.pass), p.cors)
}

func (p *Proxy) inferHandler(f *wire.Format) echo.HandlerFunc {
	return p.keyed(func(c echo.Context, who caller) error {
		p.newExchange(c.Response(), c.Request(), who, f).infer(f)
		return nil
	})
}

// underV1 serves a client whose base URL lacks /v1 as if it had it.
func underV1(handle echo.HandlerFunc) echo.HandlerFunc {
	return func(c echo.Context) error {
		url := c.Request().URL
		url.Path, url.RawPath = "/v1"+url.Path, ""
		return handle(c)
	}
}
