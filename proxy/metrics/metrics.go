// Package metrics is the proxy's Prometheus exporter. Its names follow
// OpenTelemetry's gen_ai.server conventions where those have one.
//
// Invariants: every label has a bounded set of values, and a tenant is shown
// only the series that bear its name.
package metrics

import (
	"net/http"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"

	"rekindle/proxy/stats"
)

const tenantLabel = "tenant"

// Exporter counts requests from its start. It is safe for concurrent use.
type Exporter struct {
	requests *prometheus.Registry
	process  *prometheus.Registry
	vectors  []*prometheus.MetricVec

	duration, ttft, itl, restore                    *prometheus.HistogramVec
	count, tokens, misses, lost, lostSeconds, twice *prometheus.CounterVec
	leftOut                                         *prometheus.CounterVec
}

// New returns an exporter with no requests counted.
func New() *Exporter {
	e := &Exporter{requests: prometheus.NewRegistry(), process: prometheus.NewRegistry()}
	e.process.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	labelled := func(more []string) []string { return append([]string{tenantLabel, "gen_ai_request_model"}, more...) }
	histogram := func(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
		v := promauto.With(e.requests).NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, labelled(labels))
		e.vectors = append(e.vectors, v.MetricVec)
		return v
	}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		v := promauto.With(e.requests).NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labelled(labels))
		e.vectors = append(e.vectors, v.MetricVec)
		return v
	}
	// From 5 ms to 11 minutes: a long prefill on a CPU takes that.
	waits, gaps := prometheus.ExponentialBuckets(0.005, 2, 18), prometheus.ExponentialBuckets(0.001, 2, 12)
	e.duration = histogram("gen_ai_server_request_duration_seconds", "From a request's arrival to the end of its reply.", waits, "outcome")
	e.ttft = histogram("gen_ai_server_time_to_first_token_seconds", "From arrival to the first token, of whole, successful replies.", waits, "state")
	e.itl = histogram("gen_ai_server_time_per_output_token_seconds", "The mean gap between the tokens of each whole, successful reply.", gaps)
	e.restore = histogram("rekindle_restore_duration_seconds", "Lookup and restore, of requests served from the store.", waits)
	e.count = counter("rekindle_requests_total", "Finished inference requests.", "api", "state", "source", "outcome")
	e.tokens = counter("rekindle_tokens_total", "Tokens as the engine counted them. cached is part of prompt, and restored of cached.", "kind")
	e.misses = counter("rekindle_misses_total", "Misses and partial hits.", "cause", "pattern")
	e.lost = counter("rekindle_miss_tokens_total", "The tokens that misses cost.", "cause", "pattern")
	e.lostSeconds = counter("rekindle_miss_seconds_total", "The prefill time that misses cost.", "cause", "pattern")
	e.twice = counter("rekindle_prefilled_twice_tokens_total", "Tokens computed although the tenant had sent that prefix to that model before.", "cause", "pattern")
	e.leftOut = counter("rekindle_left_out_total", "Parts of translated requests that the model could not be given, counted in every request that has them.")
	return e
}

// Observe counts a request under model, which is one of a bounded set of names.
func (e *Exporter) Observe(r *stats.Request, model string) {
	e.count.WithLabelValues(r.Tenant, model, r.API, string(r.State), string(r.Source), string(r.Outcome)).Inc()
	e.duration.WithLabelValues(r.Tenant, model, string(r.Outcome)).Observe(r.Total / 1000)
	if r.Timed() {
		e.ttft.WithLabelValues(r.Tenant, model, string(r.State)).Observe(r.TTFT / 1000)
		if r.ITL > 0 {
			e.itl.WithLabelValues(r.Tenant, model).Observe(r.ITL / 1000)
		}
	}
	if r.Source == stats.Disk {
		e.restore.WithLabelValues(r.Tenant, model).Observe(r.Restore / 1000)
	}
	e.tokens.WithLabelValues(r.Tenant, model, "prompt").Add(float64(r.PromptTokens))
	e.tokens.WithLabelValues(r.Tenant, model, "cached").Add(float64(r.CachedTokens))
	e.tokens.WithLabelValues(r.Tenant, model, "restored").Add(float64(r.RestoredTokens))
	e.tokens.WithLabelValues(r.Tenant, model, "completion").Add(float64(r.CompletionTokens))
	if r.PrefilledTwice > 0 {
		e.twice.WithLabelValues(r.Tenant, model, string(r.TwiceReason.Cause), string(r.TwiceReason.Pattern)).Add(float64(r.PrefilledTwice))
	}
	if r.LeftOut > 0 {
		e.leftOut.WithLabelValues(r.Tenant, model).Add(float64(r.LeftOut))
	}
	if m := r.Miss; m != nil {
		labels := []string{r.Tenant, model, string(m.Cause), string(m.Pattern)}
		e.misses.WithLabelValues(labels...).Inc()
		e.lost.WithLabelValues(labels...).Add(float64(m.Tokens))
		e.lostSeconds.WithLabelValues(labels...).Add(m.Millis / 1000)
	}
}

// Forget drops a tenant's series.
func (e *Exporter) Forget(tenant string) {
	for _, v := range e.vectors {
		v.DeletePartialMatch(prometheus.Labels{tenantLabel: tenant})
	}
}

// Handler shows one tenant's series or, given nil, all; and status, which is as that caller may see it.
func (e *Exporter) Handler(tenant *string, status Status) http.Handler {
	now := prometheus.NewRegistry()
	now.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) { status.collect(out, tenant == nil) }))
	sources := prometheus.Gatherers{now, e.requests, e.process}
	if tenant != nil {
		sources = prometheus.Gatherers{now, prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) { return e.gather(*tenant) })}
	}
	return promhttp.HandlerFor(sources, promhttp.HandlerOpts{})
}

func (e *Exporter) gather(tenant string) ([]*dto.MetricFamily, error) {
	families, err := e.requests.Gather()
	isTenant := func(l *dto.LabelPair) bool { return l.GetName() == tenantLabel && l.GetValue() == tenant }
	for _, family := range families {
		family.Metric = slices.DeleteFunc(family.Metric, func(m *dto.Metric) bool { return !slices.ContainsFunc(m.Label, isTenant) })
	}
	return slices.DeleteFunc(families, func(f *dto.MetricFamily) bool { return len(f.Metric) == 0 }), err
}
