package main

import (
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"rekindle/internal/running"
)

func execute(t *testing.T, args ...string) string {
	var out strings.Builder
	cmd := newRootCommand()
	cmd.SetArgs(args)
	cmd.SetOut(&out)
	err := cmd.ExecuteContext(t.Context())
	return fmt.Sprint(out.String(), err)
}

// announce starts a proxy whose figures hold its name, and the key that was sent.
func announce(t *testing.T, name string) (dir string) {
	s := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `{"states":{},"tenant":"%s, %s"}`, name, r.Header.Get("Authorization"))
	}))
	t.Cleanup(s.Close)
	dir = t.TempDir()
	t.Cleanup(running.Announce(dir, running.Proxy{URL: s.URL, Control: s.URL, Token: "token"}, slog.New(slog.DiscardHandler)).Close)
	return dir
}

func TestStatsFindsTheProxyOfItsCacheDirectory(t *testing.T) {
	t.Chdir(t.TempDir())
	t.Setenv("REKINDLE_STORE", announce(t, "usual"))
	t.Setenv("REKINDLE_API_KEY", "")
	other := announce(t, "other")
	want := func(text string, args ...string) {
		t.Helper()
		if got := execute(t, append([]string{"stats", "--json"}, args...)...); !strings.Contains(got, text) {
			t.Errorf("%q gave %s, want %q", args, got, text)
		}
	}
	writeConfig := func(text string) {
		if err := os.WriteFile("config.toml", []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	want("usual, Bearer token")
	want("usual, Bearer tenant's", "--api-key", "tenant's")
	want("other", "--cache-dir", other)
	want("no proxy is running", "--cache-dir", t.TempDir())

	writeConfig(fmt.Sprintf("cache.dir = %q", other))
	want("other")
	want("other", "--config", "config.toml")
	writeConfig(`title = "Another program's"`)
	want("usual")
	want("title", "--config", "config.toml")
}

func TestLaunchRefusesWithTheCauseAndTheFix(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	for args, want := range map[string]string{
		"launch":                     "name an agent",
		"launch emacs":               "not one of claude, codex, opencode",
		"launch codex":               "npm install -g @openai/codex",
		"launch claude -p hi":        "go after --",
		"launch claude --context 64": "at least 1024",
	} {
		if got := execute(t, strings.Fields(args)...); !strings.Contains(got, want) {
			t.Errorf("%s gave %s, want %q", args, got, want)
		}
	}
}
