//go:build e2e

package e2e

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

// promptFile holds text as it is, and anything else as JSON.
func promptFile(t *testing.T, name string, content any) string {
	text, isText := content.(string)
	if !isText {
		raw, err := json.Marshal(content)
		must(t, err)
		text = string(raw)
	}
	path := filepath.Join(t.TempDir(), name)
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// proveWarm takes the engine's block, in tokens.
func proveWarm(t *testing.T, p pluginRig, block int) {
	t.Run("any conversation that starts with a warmed prompt hits", func(t *testing.T) {
		const tokens = 900
		team, requests := "Team"+tinyTokens(90, tokens), len(p.stats(t).Recent)
		wantOutput(t, "Pinned as team", "cache", "warm", promptFile(t, "team.txt", team+"\n"), "--pin", "team", "--model", p.model, "--config", p.ConfigPath)
		if stats := p.stats(t); len(stats.Recent) != requests {
			t.Error("warming was recorded as a request")
		}
		for i, system := range []string{team, team + " and the user's name"} {
			if i == 1 { // the same must hold of an import
				file := filepath.Join(t.TempDir(), "team.kv")
				wantOutput(t, "Exported", "cache", "export", "--pin", "team", file, "--config", p.ConfigPath)
				wantOutput(t, "went from", "cache", "purge", "--config", p.ConfigPath)
				wantOutput(t, "pinned as team", "cache", "import", file, "--config", p.ConfigPath)
			}
			must(t, p.Forget(t.Context()))
			body := p.conversation(system, tinyTokens(91, 30), unsaved, p.withOdds())
			got := p.chat(t, body)
			if got.record.Source != "disk" || got.cached < tokens-64-block {
				t.Errorf("got %+v, want about %d tokens from disk", got.record, tokens)
			}
			p.wantRightReply(t, got, body)
		}
		wantOutput(t, "", "cache", "unpin", "team", "--config", p.ConfigPath)
	})
}

func TestAPinOutlastsABusyStoreAndIsPrewarmedFirst(t *testing.T) {
	for _, model := range []string{"dense-a.gguf", "hybrid.gguf"} {
		t.Run(model, func(t *testing.T) {
			p := pluginRig{start(t, rig.Options{
				Backends: []backend.Config{enginetest.LlamaCpp(t, model, "-np", "1")},
				Settings: map[string]any{"cache": map[string]any{"max_size": "8MiB"}},
			}), "tiny"}
			pinned, loose := tinyTokens(1, 600), tinyTokens(2, 600)
			wantOutput(t, "Pinned", "cache", "warm", promptFile(t, "pinned.txt", pinned), "--pin", "team", "--config", p.ConfigPath)
			wantOutput(t, "stored", "cache", "warm", promptFile(t, "loose.txt", loose), "--config", p.ConfigPath)
			again := exec.Command(rigtest.Binary, "cache", "warm", promptFile(t, "loose.txt", loose), "mistyped.txt", "--pin", "team", "--config", p.ConfigPath)
			if out, err := again.CombinedOutput(); err == nil || !strings.Contains(string(out), "stays as it was") {
				t.Errorf("got %v, %s; want the pin kept", err, out)
			}
			for seed := range uint64(10) {
				body := p.conversation(tinyTokens(10+seed, 900), "hi")
				p.chat(t, followUp(body, p.chat(t, body).text, "more"))
			}
			p.Prewarm = true
			crash(t, p.Rig)
			if got := p.chat(t, p.conversation(pinned, "hi")); got.cached < 530 || got.record.Restore != 0 {
				t.Errorf("got %+v, want the pinned prompt in the engine's memory", got.record)
			}
			p.chat(t, p.conversation(loose, "hi")).expect(t, "cold", "none")
		})
	}
}

func TestWarmTakesEachAPIAndGoesOnAfterABadFile(t *testing.T) {
	p := pluginRig{startLlamaCpp(t, "dense-a.gguf", "-c", "2048"), "tiny"}
	systems := []string{tinyTokens(1, 300), tinyTokens(2, 300), tinyTokens(3, 300)}
	bad := map[string]string{
		filepath.Join(t.TempDir(), "missing.txt"):                                             "no such file",
		promptFile(t, "settings.json", fields{"theme": "dark"}):                               "no request",
		promptFile(t, "long.txt", tinyTokens(4, 3000)):                                        "exceeds the available context",
		promptFile(t, "secret.json", with(p.conversation(tinyTokens(5, 300), "hi"), unsaved)): "prompt_cache_retention",
	}
	args := []string{"cache", "warm", "--config", p.ConfigPath}
	for file := range bad {
		args = append(args, file)
	}
	out, err := exec.Command(rigtest.Binary, append(args,
		promptFile(t, "chat.json", p.conversation(systems[0], "hi", fields{"stream": true, "max_tokens": 5000})),
		promptFile(t, "messages.json", fields{"system": systems[1], "max_tokens": 100}),
		promptFile(t, "responses.json", fields{"instructions": systems[2], "input": "hi"}))...).CombinedOutput()
	if err == nil || strings.Count(string(out), ": stored ") != len(systems) || strings.Count(string(out), "\n") != len(systems)+len(bad)+1 {
		t.Errorf("got %v, and want a line for each file and one that sums up:\n%s", err, out)
	}
	for file, want := range bad {
		_, rest, _ := strings.Cut(string(out), file+": ")
		if line, _, _ := strings.Cut(rest, "\n"); !strings.Contains(line, want) {
			t.Errorf("%s got %q, want %q", file, line, want)
		}
	}
	p.Kill() // with no wait: they are stored once the command has ended
	wantRefusal(t, "no proxy is running", "cache", "warm", "--config", p.ConfigPath, promptFile(t, "late.txt", "late"))
	must(t, p.Launch(t.Context()))
	for _, system := range systems {
		if got := p.chat(t, p.conversation(system, "another question")); got.cached < 300 {
			t.Errorf("got %+v, want the system prompt from disk", got.record)
		}
	}
}

func TestWarmIsForOneTenantAndAPinMustFitItsQuota(t *testing.T) {
	r := start(t, rig.Options{
		Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf")}, APIKey: "admin-key",
		Settings: map[string]any{"key": []map[string]any{
			{"token": "admin-key", "admin": true}, {"tenant": "a", "token": "key-a"}, {"tenant": "small", "token": "key-small", "quota": "1MiB"},
		}},
	})
	system := tinyTokens(1, 1000)
	warm := []string{"cache", "warm", "--config", r.ConfigPath, promptFile(t, "team.txt", system), "--pin", "team"}
	wantRefusal(t, "--tenant: a, small", warm...)
	wantRefusal(t, "1.0 MiB", append(warm, "--tenant", "small")...)
	wantOutput(t, "Pinned", append(warm, "--tenant", "a")...)
	client := backend.NewClient(r.URL, "key-a")
	defer client.Close()
	_, err := client.Post(t.Context(), "/v1/chat/completions", pluginRig{model: "tiny"}.conversation(system, "hi"))
	must(t, err)
	if got := settledStats(t, r).Recent[0]; got.CachedTokens < 1000 {
		t.Errorf("got %+v, want the tenant's prompt cached", got)
	}
}
