package metrics

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"rekindle/cache"
	"rekindle/proxy/stats"
)

// Status is the state of things at a scrape.
type Status struct {
	Cache     cache.Counters
	Saved     stats.Saved
	Backends  []Backend
	Reuse     stats.Reuse
	NextTurn  NextTurn
	Recompute Recompute
}

// NextTurn counts what was prefilled ahead of chats' next turns, and how much of it they used.
type NextTurn struct{ Prefills, Tokens, UsedTokens int64 }

// Recompute counts the work on prompts whose stored KV no longer fits.
type Recompute struct{ Pending, Tokens, UsedTokens int64 }

// Backend is the state of one backend.
type Backend struct {
	URL string
	// State is that of /stats. With "stopped", "starting" or "stopping", an OnDemand engine is as it should be.
	State     string
	OnDemand  bool
	Up, Ready bool
	InFlight  int64
}

// collect leaves out what a tenant is not told, rather than show it as 0, unless all is set.
func (s Status) collect(out chan<- prometheus.Metric, all bool) {
	emit := func(name, help string, value float64, labels prometheus.Labels) {
		kind := prometheus.GaugeValue
		if strings.HasSuffix(name, "_total") {
			kind = prometheus.CounterValue
		}
		desc := prometheus.NewDesc("rekindle_"+name, help, nil, labels)
		m, err := prometheus.NewConstMetric(desc, kind, value)
		if err != nil {
			m = prometheus.NewInvalidMetric(desc, err)
		}
		out <- m
	}
	count := func(name, help string, n int64) { emit(name, help, float64(n), nil) }
	const saved = "The estimate of /stats: reused tokens at the engine's prefill speed, less restoring."
	emit("prefill_saved_seconds", saved, s.Saved.DiskMillis/1000, prometheus.Labels{"source": string(stats.Disk)})
	emit("prefill_saved_seconds", saved, s.Saved.MemoryMillis/1000, prometheus.Labels{"source": string(stats.Memory)})
	count("unpriced_tokens", "Reused tokens that rekindle_prefill_saved_seconds leaves out, since no miss of their model has been timed.", s.Saved.UnpricedTokens)
	for kind, tokens := range map[string]int64{"prompt": s.Reuse.PromptTokens, "cached": s.Reuse.CachedTokens, "prefilled_twice": s.Reuse.PrefilledTwice} {
		emit("reuse_tokens", "The sums of reuse in /stats, restarts included.", float64(tokens), prometheus.Labels{"kind": kind})
	}
	count("next_turn_prefills_total", "Next turns that were prefilled ahead.", s.NextTurn.Prefills)
	count("next_turn_tokens_total", "Tokens prefilled ahead of next turns.", s.NextTurn.Tokens)
	count("next_turn_used_tokens_total", "Those of rekindle_next_turn_tokens_total that a request then reused.", s.NextTurn.UsedTokens)
	count("recompute_pending_prompts", "Pinned prompts and conversations that wait to be recomputed.", s.Recompute.Pending)
	count("recompute_tokens_total", "Tokens computed again because their stored KV no longer fitted.", s.Recompute.Tokens)
	count("recompute_used_tokens_total", "Those of rekindle_recompute_tokens_total that a request then reused.", s.Recompute.UsedTokens)
	c := s.Cache
	count("cache_bytes", "The size of the store or, for a tenant, of its share.", c.Bytes)
	count("cache_max_bytes", "The limit of rekindle_cache_bytes.", c.MaxBytes)
	if !all {
		return
	}
	count("cache_disk_free_bytes", "What is free on the store's disk.", c.DiskFree)
	count("cache_min_free_bytes", "What the store leaves free on its disk.", c.MinFree)
	count("cache_pending_saves", "Finished responses whose KV is not yet committed, declined or dropped.", c.PendingSaves)
	count("cache_written_bytes_total", "KV committed to the store.", c.BytesWritten)
	count("cache_read_bytes_total", "KV verified and handed to engines.", c.BytesRead)
	count("cache_evicted_blocks_total", "Blocks evicted from the store.", c.BlocksEvicted)
	count("cache_dropped_saves_total", "Saves that were wanted and did not happen.", c.SavesDropped)
	count("cache_daily_writes_bytes", "What the store has written in the last day, restarts included.", c.DailyWrites)
	count("cache_max_daily_writes_bytes", "The limit of rekindle_cache_daily_writes_bytes; 0 is none.", c.MaxDailyWrites)
	count("cache_passed_over_saves_total", "Saves left out, whole or in part, to stay within max_daily_writes.", c.SavesPassedOver)
	count("cache_passed_over_tokens_total", "The tokens that those saves did not store.", c.TokensPassedOver)
	count("cache_errors_total", "Cache failures, each served as a miss.", c.Errors)
	flag := map[bool]float64{true: 1}
	for _, b := range s.Backends {
		labels := prometheus.Labels{"backend": strings.ToValidUTF8(b.URL, "?")}
		if !b.OnDemand || b.State == "running" || b.State == "down" { // or an alert on 0 would fire for an engine at rest
			emit("backend_up", "1 if the engine answers.", flag[b.Up], labels)
			emit("backend_ready", "1 if the engine answers and is prewarmed.", flag[b.Ready], labels)
		}
		for _, state := range []string{"running", "starting", "stopping", "stopped", "down"} {
			emit("backend_state", "1 for the state that the engine is in.", flag[b.State == state], prometheus.Labels{"backend": labels["backend"], "state": state})
		}
		emit("backend_requests_in_flight", "Requests that run or wait on the backend.", float64(b.InFlight), labels)
	}
}
