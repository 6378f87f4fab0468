package proxy

import (
	"net/http"
	"slices"
	"time"

	"github.com/labstack/echo/v4"

	"rekindle/backend"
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
	// Tenants is for admins. A tenant finds its own share and quota in Cache.
	Tenants map[string]cache.Usage `json:"tenants,omitempty"`
}

// BackendStats describes one backend.
type BackendStats struct {
	URL      string   `json:"url"`
	Kind     string   `json:"kind"`
	Up       bool     `json:"up"`
	Ready    bool     `json:"ready"`
	InFlight int64    `json:"in_flight"`
	Models   []string `json:"models"`
	Error    string   `json:"error,omitempty"`
	// NotSaving says why none of its KV is saved. It is empty while KV is saved.
	NotSaving string `json:"not_saving,omitempty"`
}

func (p *Proxy) stats(c echo.Context, who caller) error {
	c.Response().Header().Set("Cache-Control", "no-store")
	return c.JSON(http.StatusOK, p.statsFor(who))
}

func (p *Proxy) metrics(c echo.Context, who caller) error {
	s := p.statsFor(who)
	status := metrics.Status{Cache: s.Cache, Saved: s.Saved}
	for _, b := range s.Backends {
		status.Backends = append(status.Backends, metrics.Backend{URL: b.URL, Up: b.Up, Ready: b.Ready, InFlight: b.InFlight})
	}
	p.exporter.Handler(who.sees(), status).ServeHTTP(c.Response(), c.Request())
	return nil
}

func (p *Proxy) statsFor(who caller) Stats {
	// The counters come first: with no save pending, the report has every finished request.
	s := Stats{Cache: p.store.Counters(), Backends: []BackendStats{}}
	usage := p.store.Usage()
	s.Report = p.recorder.Report(who.sees())
	if who.sees() != nil {
		own := usage[who.tenant]
		s.Cache = cache.Counters{Bytes: own.Bytes, MaxBytes: own.Quota, PendingSaves: s.Cache.PendingSaves}
		return s
	}
	delete(usage, "")
	s.Tenants = usage
	for _, r := range p.pool.All() {
		status := r.Status()
		b := BackendStats{URL: r.Name(), Kind: status.Engine.Kind, Up: status.Up, Ready: status.Ready, InFlight: r.InFlight(), Models: []string{}}
		for _, entry := range status.Models {
			b.Models = append(b.Models, entry.Get("id").Str)
		}
		if status.Err != nil {
			b.Error = status.Err.Error()
		}
		if status.Up {
			b.NotSaving = p.whyNotSaving(r.Adapter())
		}
		s.Backends = append(s.Backends, b)
	}
	return s
}

func (p *Proxy) whyNotSaving(adapter backend.Adapter) string {
	if !p.options().Persist {
		return "cache.persist is off"
	}
	if status, ok := adapter.(backend.SaveStatus); ok {
		return status.WhyNotSaving()
	}
	return ""
}

// ready looks now, so that an engine that has just been restarted is not taken for the one before.
func (p *Proxy) ready(c echo.Context) error {
	p.pool.Probe(c.Request().Context(), 500*time.Millisecond)
	if slices.ContainsFunc(p.pool.All(), func(r *pool.Replica) bool { return r.Status().Ready }) {
		return c.String(http.StatusOK, "ready\n")
	}
	return wire.Error{Status: http.StatusServiceUnavailable, Code: "not_ready", Message: "No backend is up and prewarmed yet; /stats says why."}
}

// health answers as an engine's own /health does, for clients that ask it before they connect.
func (p *Proxy) health(c echo.Context) error {
	p.pool.Probe(c.Request().Context(), pool.BriefProbe)
	if p.pool.AnyUp() {
		return c.JSON(http.StatusOK, map[string]string{"status": "ok"})
	}
	return wire.Error{Status: http.StatusServiceUnavailable, Code: "engine_unavailable", Message: "No engine is up; /stats says why."}
}
