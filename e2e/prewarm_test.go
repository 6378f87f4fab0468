//go:build e2e

package e2e

import (
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend/enginetest"
)

func TestPrewarmingLoadsEachSystemPromptThoughItsQuestionsDiffer(t *testing.T) {
	p := startPlugin(t, enginetest.VLLMMLX, "dense-a")
	askEach := func(question uint64, after func()) {
		for system := range uint64(2) {
			p.chat(t, p.conversation(tinyTokens(1+system, 600), tinyTokens(question, 20)))
			after()
		}
	}
	for question := range uint64(3) {
		askEach(10+question, func() {})
	}
	p.Prewarm = true
	must(t, p.Restart(t.Context()))
	read := func() int64 { return gjson.GetBytes(p.stats(t).Raw, "cache.bytes_read").Int() }
	prewarmed := read()
	askEach(20, func() {
		if now := read(); prewarmed == 0 || now != prewarmed {
			t.Errorf("prewarming read %d bytes, and the requests %d more", prewarmed, now-prewarmed)
		}
	})
}
