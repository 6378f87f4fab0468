package proxy

import (
	"context"
	"log/slog"

	"rekindle/proxy/stats"
)

func logRequest(log *slog.Logger, r *stats.Request) {
	attrs := append(make([]slog.Attr, 0, 24),
		slog.String("id", r.ID), slog.String("api", r.API), slog.String("model", r.Model), slog.String("backend", r.Backend),
		slog.Int("status", r.Status), slog.String("outcome", string(r.Outcome)),
		slog.String("state", string(r.State)), slog.String("source", string(r.Source)),
		slog.Int("prompt_tokens", r.PromptTokens), slog.Int("cached_tokens", r.CachedTokens),
		slog.Float64("restore_ms", r.Restore), slog.Float64("total_ms", r.Total),
	)
	if r.TTFT > 0 {
		attrs = append(attrs, slog.Float64("ttft_ms", r.TTFT), slog.Float64("prefill_ms", r.Prefill),
			slog.Float64("itl_ms", r.ITL), slog.Float64("tokens_per_second", r.TokensPerSecond))
	}
	if m := r.Miss; m != nil {
		attrs = append(attrs, slog.String("miss", string(m.Cause)), slog.Int("miss_tokens", m.Tokens), slog.Float64("miss_ms", m.Millis))
		if m.Cause == stats.Diverged {
			attrs = append(attrs, slog.String("why", m.Summary))
		}
		if m.Stabiliser != "" {
			attrs = append(attrs, slog.String("stabiliser", string(m.Stabiliser)))
		}
	}
	if r.PrefilledTwice > 0 {
		attrs = append(attrs, slog.Int("prefilled_twice", r.PrefilledTwice))
	}
	if r.LeftOut > 0 {
		attrs = append(attrs, slog.Int("left_out", r.LeftOut))
	}
	if r.Tenant != "" {
		attrs = append(attrs, slog.String("tenant", r.Tenant))
	}
	log.LogAttrs(context.Background(), slog.LevelInfo, "request", attrs...)
}
