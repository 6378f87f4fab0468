package llamacpp

import (
	"context"
	"time"

	"rekindle/cache"
)

// PromptTokens implements backend.ActiveRequest. A rendering counts only if the engine's own count bears it out.
func (req *request) PromptTokens() []int32 {
	// A request that was expected to hit has not been tokenized. If it missed after all, its save
	// needs the tokens in any case, and they take a small part of the time that the miss has cost.
	o := req.outcomeSoFar()
	if req.run.storing && o.Complete && o.CachedTokens >= 0 && o.PromptTokens-o.CachedTokens > max(o.CachedTokens, 2*cache.DefaultBlockTokens) {
		ctx, cancel := context.WithTimeout(req.run.life, time.Second)
		defer cancel()
		_ = req.run.render(ctx, req) // without them, the miss gets a less exact reason
	}
	rendered := req.rendering.Load()
	if rendered == nil || len(rendered.texts) != 1 || len(rendered.texts[0]) != o.PromptTokens {
		return nil
	}
	return rendered.texts[0]
}
