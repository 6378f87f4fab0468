//go:build e2e

package e2e

import (
	"bytes"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"rekindle/backend"
	"rekindle/bench/rig"
)

var longSilence = flag.Duration("long-silence", 0, "also keep Claude Code waiting this long for its first token; its patience cannot be set below minutes")

// behindSilentEngine runs a proxy for a chat server that takes this long over each prompt, and counts those.
func behindSilentEngine(t *testing.T, silence time.Duration, keepAlive string) (url string, prompts *atomic.Int64) {
	prompts = new(atomic.Int64)
	engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != chatAPI {
			http.NotFound(w, r)
			return
		}
		prompts.Add(1)
		time.Sleep(silence)
		scriptedReply{"stop", []fields{{"content": secret}}}.stream(w, `{"prompt_tokens":9,"completion_tokens":1}`)
	}))
	t.Cleanup(engine.Close)
	return start(t, rig.Options{Backends: []backend.Config{{URL: engine.URL, Kind: "openai"}}, Settings: map[string]any{"keep_alive": keepAlive}}).URL, prompts
}

func TestCodingAgentsWaitThroughAPrefillThatOutlastsTheirIdleTimeout(t *testing.T) {
	wantOneAnswer := func(t *testing.T, ask agent, prompts *atomic.Int64) {
		if said := ask("Hello.", false); !strings.Contains(said, secret) || prompts.Load() != 1 {
			t.Errorf("after %d prompts the agent said:\n%s", prompts.Load(), said)
		}
	}
	t.Run("Codex", func(t *testing.T) {
		const idleTimeout = 4 * time.Second
		url, prompts := behindSilentEngine(t, 2*idleTimeout, "200ms")
		home := t.TempDir()
		ask, path := codex(t, url, home), filepath.Join(home, ".codex", "config.toml")
		config, err := os.ReadFile(path)
		must(t, err)
		before, after, found := bytes.Cut(config, []byte("1800000"))
		if !found {
			t.Fatal("the config has no idle timeout to shorten")
		}
		must(t, os.WriteFile(path, fmt.Appendf(nil, "%s%d%s", before, idleTimeout.Milliseconds(), after), 0o600))
		wantOneAnswer(t, ask, prompts)
	})
	if *longSilence > 0 {
		t.Run("Claude Code", func(t *testing.T) {
			url, prompts := behindSilentEngine(t, *longSilence, "15s")
			wantOneAnswer(t, claudeCode(t, url, t.TempDir()), prompts)
		})
	}
}
