//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"rekindle/backend"
	"rekindle/bench/rig"
)

var longSilence = flag.Duration("long-silence", 0, "also keep Claude Code waiting this long for its first token; its patience cannot be set below minutes")

// behindSilentEngine runs a proxy for a chat server that takes this long over each prompt, and counts those.
func behindSilentEngine(t *testing.T, silence time.Duration, keepAlive string) (r *rig.Rig, prompts *atomic.Int64) {
	prompts = new(atomic.Int64)
	engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/v1/models" {
			fmt.Fprint(w, `{"data":[{"id":"local"}]}`)
			return
		}
		if r.URL.Path != chatAPI {
			http.NotFound(w, r)
			return
		}
		prompts.Add(1)
		time.Sleep(silence)
		scriptedReply{"stop", []fields{{"content": secret}}}.stream(w, `{"prompt_tokens":9,"completion_tokens":1}`)
	}))
	t.Cleanup(engine.Close)
	return start(t, rig.Options{Backends: []backend.Config{{URL: engine.URL, Kind: "openai"}}, Settings: map[string]any{"keep_alive": keepAlive}}), prompts
}

func TestCodingAgentsWaitThroughAPrefillThatOutlastsTheirIdleTimeout(t *testing.T) {
	wantOneAnswer := func(t *testing.T, ask agent, prompts *atomic.Int64) {
		if said := ask(t.TempDir(), "Hello.", false); !strings.Contains(said, secret) || prompts.Load() != 1 {
			t.Errorf("after %d prompts the agent said:\n%s", prompts.Load(), said)
		}
	}
	t.Run("Codex", func(t *testing.T) {
		const idleTimeout = 4 * time.Second
		r, prompts := behindSilentEngine(t, 2*idleTimeout, "200ms")
		shorter := fmt.Sprint("model_providers.rekindle.stream_idle_timeout_ms=", idleTimeout.Milliseconds())
		wantOneAnswer(t, codex(t, r, t.TempDir(), "-c", shorter), prompts)
	})
	if *longSilence > 0 {
		t.Run("Claude Code", func(t *testing.T) {
			r, prompts := behindSilentEngine(t, *longSilence, "15s")
			shorter := `{"env":{"CLAUDE_STREAM_IDLE_TIMEOUT_MS":"300000","CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS":"300000"}}`
			wantOneAnswer(t, claudeCode(t, r, t.TempDir(), "--settings", shorter), prompts)
		})
	}
}
