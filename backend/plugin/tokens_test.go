package plugin

import (
	"slices"
	"testing"

	"rekindle/backend"
)

func TestARequestTellsItsTokensUnlessItIsABatch(t *testing.T) {
	b, p := connected(t, bedOptions{})
	active := b.begin(backend.Request{})
	var source backend.ActiveRequest = active
	p.match(active, prompt(0, 2), 0)
	equal(t, "one prompt's tokens are known", slices.Equal(source.PromptTokens(), prompt(0, 2)), true)
	p.match(active, prompt(1, 2), 0)
	equal(t, "the tokens of a batch", len(source.PromptTokens()), 0)
}

func TestAListCountsWhatAllItsPromptsReusedThoughTheEngineCountsOne(t *testing.T) {
	b := newBed(t, bedOptions{})
	for listed, want := range map[int]int{3: 1152, 1: 0} { // one prompt with three choices keeps the engine's count
		req := b.adapter.requestFor(&backend.Request{Prompts: listed})
		b.adapter.open(req)
		for _, have := range []int{0, 128, 384} {
			req.prompts++
			req.record(message{Op: "match", Begin: true, Have: have})
			req.record(message{Op: "report", Tokens: 384 - have})
			req.record(message{Op: "done"})
		}
		reuse := req.Finish(backend.Outcome{Complete: true, PromptTokens: 400 * listed, CachedTokens: 384})
		equal(t, "cached", reuse.Cached, want)
		equal(t, "restored", reuse.Restored, map[int]int{3: 640, 1: 384}[listed])
	}
}
