package proxy

import (
	"fmt"
	"maps"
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
	Started  time.Time      `json:"started"` // this run of the proxy
	Cache    cache.Counters `json:"cache"`
	Backends []BackendStats `json:"backends"`
	Models   []ModelStats   `json:"models"`
	// Tenant is whose figures these are. It is empty if they are everyone's.
	Tenant    string         `json:"tenant,omitempty"`
	NextTurn  NextTurnStats  `json:"next_turn"`
	Recompute RecomputeStats `json:"recompute"`
	// Tenants is for admins. A tenant finds its own share and quota in Cache.
	Tenants map[string]cache.Usage `json:"tenants,omitempty"`
}

func (p *Proxy) stats(c echo.Context, who caller) error {
	var since time.Time
	if c.QueryParams().Has("since") {
		var err error
		if since, err = ParseSince(c.QueryParam("since")); err == nil && since.After(time.Now()) {
			err = fmt.Errorf(`that day is yet to come, since the proxy's date is %s; write an earlier one, or a period such as "7d"`, time.Now().Format(time.DateOnly))
		}
		if err != nil {
			return wire.Error{Status: http.StatusBadRequest, Code: "invalid_value", Param: "since", Message: "since: " + err.Error()}
		}
	}
	return c.JSON(http.StatusOK, p.statsFor(who, since))
}

// ParseSince reads the start of a period: a time before now, or a date.
func ParseSince(text string) (time.Time, error) {
	var ago backend.Duration
	if ago.UnmarshalText([]byte(text)) == nil {
		return time.Now().Add(-ago.Duration), nil
	}
	date, err := time.ParseInLocation(time.DateOnly, text, time.Local)
	if err != nil || date.IsZero() {
		return date, fmt.Errorf(`%.40q is no period; write one such as "7d", or its first day as YYYY-MM-DD`, text)
	}
	return date, nil
}

func (p *Proxy) stored(c echo.Context, who caller) error {
	stored, err := p.admin.Stored(c.Request().Context(), who.sees())
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, stored)
}

func (p *Proxy) metrics(c echo.Context, who caller) error {
	s := p.statsFor(who, time.Time{})
	status := metrics.Status{Cache: s.Cache, Saved: s.Saved, Reuse: s.Reuse, NextTurn: metrics.NextTurn(s.NextTurn)}
	status.Recompute = metrics.Recompute{Pending: s.Recompute.PendingPins + s.Recompute.PendingConversations, Tokens: s.Recompute.Tokens, UsedTokens: s.Recompute.UsedTokens}
	for _, b := range s.Backends {
		status.Backends = append(status.Backends, metrics.Backend{URL: b.Name, State: b.State, OnDemand: b.OnDemand, Up: b.Up, Ready: b.Ready, InFlight: b.InFlight})
	}
	p.exporter.Handler(who.sees(), status).ServeHTTP(c.Response(), c.Request())
	return nil
}

// statsFor has the sums of all time if since is zero.
func (p *Proxy) statsFor(who caller, since time.Time) Stats {
	p.recomputing.Look()
	// The counters come first: with no save pending, the report has every finished request.
	s := Stats{Started: p.started, Cache: p.store.Counters(), Backends: []BackendStats{}}
	usage := p.store.Usage()
	if since.IsZero() {
		s.Report = p.recorder.Report(who.sees())
	} else {
		s.Report = p.recorder.ReportSince(who.sees(), since)
	}
	s.NextTurn = NextTurnStats(p.nextTurns.Figures(who.sees()))
	s.Recompute = p.recomputing.Figures(who.sees())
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
	p.addLabels(s.Models)
	if who.sees() != nil {
		s.Tenant, s.Backends = who.tenant, []BackendStats{}
		s.ForTenant()
		own := usage[who.tenant]
		limited := s.Cache.Limited != ""
		s.Cache = cache.Counters{Bytes: own.Bytes, MaxBytes: own.Quota, PendingSaves: s.Cache.PendingSaves}
		if limited {
			s.Cache.Limited = "the store has reached a limit; tell whoever runs this proxy"
		}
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
