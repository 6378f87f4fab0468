package proxy

import (
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/labstack/echo/v4"

	"rekindle/cache"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/metrics"
	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

// Stats is the body of /stats.
type Stats struct {
	stats.Report
	Cache    cache.Counters `json:"cache"`
	Backends []BackendStats `json:"backends"`
	Models   []ModelStats   `json:"models"`
	// Tenant is whose figures these are. It is empty if they are everyone's.
	Tenant   string        `json:"tenant,omitempty"`
	NextTurn NextTurnStats `json:"next_turn"`
	// Tenants is for admins. A tenant finds its own share and quota in Cache.
	Tenants map[string]cache.Usage `json:"tenants,omitempty"`
}

func (p *Proxy) stats(c echo.Context, who caller) error {
	return c.JSON(http.StatusOK, p.statsFor(who))
}

func (p *Proxy) stored(c echo.Context, who caller) error {
	stored, err := p.admin.Stored(c.Request().Context(), who.sees())
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, stored)
}

func (p *Proxy) metrics(c echo.Context, who caller) error {
	s := p.statsFor(who)
	status := metrics.Status{Cache: s.Cache, Saved: s.Saved, Reuse: s.Reuse, NextTurn: metrics.NextTurn(s.NextTurn)}
	for _, b := range s.Backends {
		status.Backends = append(status.Backends, metrics.Backend{URL: b.Name, State: b.State, OnDemand: b.OnDemand, Up: b.Up, Ready: b.Ready, InFlight: b.InFlight})
	}
	p.exporter.Handler(who.sees(), status).ServeHTTP(c.Response(), c.Request())
	return nil
}

func (p *Proxy) statsFor(who caller) Stats {
	// The counters come first: with no save pending, the report has every finished request.
	s := Stats{Cache: p.store.Counters(), Backends: []BackendStats{}}
	usage := p.store.Usage()
	s.Report, s.NextTurn = p.recorder.Report(who.sees()), NextTurnStats(p.nextTurns.Figures(who.sees()))
	if !who.readsText() {
		for i := range s.Recent {
			if s.Recent[i].Error != "" {
				s.Recent[i].Error = "The message may quote the prompt, so it is shown only on rekindle's own machine, or with a key."
			}
		}
	}
	for _, r := range p.pool.All() {
		s.Backends = append(s.Backends, p.backendStats(r))
	}
	s.Models = modelStats(s.Backends)
	if who.sees() != nil {
		s.Tenant, s.Backends = who.tenant, []BackendStats{}
		own := usage[who.tenant]
		s.Cache = cache.Counters{Bytes: own.Bytes, MaxBytes: own.Quota, PendingSaves: s.Cache.PendingSaves}
		return s
	}
	s.Tenants = maps.Clone(usage)
	delete(s.Tenants, "")
	return s
}

// ready looks now, so that an engine that has just been restarted is not taken for the one before.
func (p *Proxy) ready(c echo.Context) error {
	p.pool.Probe(c.Request().Context(), 500*time.Millisecond)
	if slices.ContainsFunc(p.pool.Among(guestOf(c.Request())), func(r *pool.Replica) bool { return r.Status().Ready || r.OnDemand() }) {
		return c.String(http.StatusOK, "ready\n")
	}
	return wire.Error{Status: http.StatusServiceUnavailable, Code: "not_ready", Message: "No backend is up and prewarmed yet; /stats says why."}
}

// health answers as an engine's own /health does, for clients that ask it before they connect.
func (p *Proxy) health(c echo.Context) error {
	p.pool.Probe(c.Request().Context(), pool.BriefProbe)
	if p.pool.AnyUp() || p.pool.AnyOnDemand() {
		return c.JSON(http.StatusOK, map[string]string{"status": "ok"})
	}
	return wire.Error{Status: http.StatusServiceUnavailable, Code: "engine_unavailable", Message: "No engine is up; /stats says why."}
}
