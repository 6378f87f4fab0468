//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/pelletier/go-toml/v2"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

// runCommand returns stdout, or an error with what went to stderr.
func runCommand(t *testing.T, args ...string) (string, error) {
	cmd := exec.CommandContext(t.Context(), rigtest.Binary, args...)
	var complaint strings.Builder
	cmd.Stderr = &complaint
	out, err := cmd.Output()
	if err != nil {
		if strings.Count(complaint.String(), "\n") != 1 {
			t.Errorf("%v failed with other than one line:\n%s", args, complaint.String())
		}
		err = fmt.Errorf("%w: %s", err, complaint.String())
	}
	return string(out), err
}

func wantOutput(t *testing.T, want string, args ...string) string {
	t.Helper()
	out, err := runCommand(t, args...)
	if err != nil || !strings.Contains(out, want) {
		t.Errorf("%v printed %q and gave %v, want %q", args, out, err, want)
	}
	return out
}

func wantRefusal(t *testing.T, want string, args ...string) {
	t.Helper()
	if _, err := runCommand(t, args...); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("%v gave %v, want a failure with %q", args, err, want)
	}
}

func TestCommandsLookAfterTheStoreWhetherOrNotTheProxyRuns(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf")
	config := "--config=" + r.ConfigPath
	prompt := userSays(tinyText(1, 300))
	chatWith(t, r, prompt)
	must(t, r.Settle(t.Context()))
	look := func() {
		t.Helper()
		if blocks := gjson.Get(wantOutput(t, "dense-a", "cache", "ls", config, "--json"), "0.blocks").Int(); blocks != 6 {
			t.Errorf("%d blocks, want 6", blocks)
		}
		wantOutput(t, "0 damaged", "cache", "verify", config)
		wantOutput(t, "went from", "cache", "compact", config)
	}
	look()
	wantOutput(t, "cold", "stats", "--url", r.URL)
	wantOutput(t, "cold", "stats", config)
	wantOutput(t, "saved and restored", "doctor", config)
	wantOutput(t, "saved and restored", "doctor", "--cache-dir", r.StoreDir)
	wantRefusal(t, "does not have this backend", "doctor", config, "--backend", "http://127.0.0.1:1")
	wantRefusal(t, "another rekindle", "serve", config)

	crash(t, r, look, func() {
		wantRefusal(t, "no proxy is running", "stats", config)
		wantOutput(t, "saved and restored", "doctor", config)
	})
	chatWith(t, r, prompt).is(t, "restart", "disk", 300)
	if count := gjson.Get(wantOutput(t, "{", "stats", "--url", r.URL, "--json"), "by_context.0.states.cold.count").Int(); count != 1 {
		t.Errorf("after the restart, the figures have %d cold requests, want 1", count)
	}
	wantOutput(t, "went from", "cache", "purge", config)
	crash(t, r, func() { wantOutput(t, "empty", "cache", "ls", config) })
	chatWith(t, r, prompt).is(t, "cold", "none", 0)
}

func writeConfig(t *testing.T, listen string, engine backend.Config) string {
	t.Helper()
	text, err := toml.Marshal(map[string]any{"listen": listen, "cache": map[string]any{"dir": t.TempDir()}, "backend": []backend.Config{engine}})
	must(t, err)
	path := filepath.Join(t.TempDir(), "config.toml")
	must(t, os.WriteFile(path, text, 0o600))
	return path
}

func TestDoctorNamesWhatIsMissing(t *testing.T) {
	engine := enginetest.LlamaCpp(t, "dense-a.gguf")
	wrongDir := engine
	wrongDir.SlotDir = t.TempDir()
	wantRefusal(t, "slot_dir must be", "doctor", "--config", writeConfig(t, "127.0.0.1:0", wrongDir))

	engine.Command = append(engine.Command, "--no-slots")
	wantRefusal(t, "--no-slots", "doctor", "--config", writeConfig(t, "127.0.0.1:0", engine))

	engine.Command = append(engine.Command, "-m", "no-such-model.gguf")
	wantRefusal(t, "no-such-model.gguf", "doctor", "--config", writeConfig(t, "127.0.0.1:0", engine))
}

func TestSIGTERMFinishesTheStreamAndItsSave(t *testing.T) {
	// The user runs the engine, and tells rekindle nothing but its URL.
	engine := enginetest.LlamaCpp(t, "dense-a.gguf", "-np", "1")
	server, err := process.Start(process.Spec{Command: engine.Command})
	must(t, err)
	defer server.Kill()
	port, err := process.FreePort()
	must(t, err)
	listen, dir := fmt.Sprint("127.0.0.1:", port), t.TempDir()
	proxy, err := process.Start(process.Spec{Command: []string{rigtest.Binary, "serve", "--backend", engine.URL, "--listen", listen, "--cache-dir", dir}})
	must(t, err)
	defer proxy.Kill()
	api := backend.NewClient("http://"+listen, "")
	until(t, func() bool { _, err := api.Get(t.Context(), "/readyz"); return err == nil })

	go func() {
		until(t, func() bool {
			stats, _ := rig.ReadStats(t.Context(), api)
			return gjson.GetBytes(stats.Raw, "backends.0.in_flight").Int() == 1
		})
		_ = syscall.Kill(proxy.PID(), syscall.SIGTERM)
	}()
	reply, err := bench.NewClient("http://"+listen, "").Chat(t.Context(), bench.Question("tiny", tinyText(1, 600), 200))
	if must(t, err); reply.CompletionTokens != 200 {
		t.Errorf("the stream had %d tokens, want 200", reply.CompletionTokens)
	}
	if <-proxy.Done(); !strings.Contains(proxy.Err().Error(), "exit status 0") {
		t.Error(proxy.Err())
	}
	if tokens := gjson.Get(wantOutput(t, "dense-a", "cache", "ls", "--cache-dir", dir, "--json"), "0.tokens").Int(); tokens < 800 {
		t.Errorf("%d tokens were saved, want the prompt and the reply", tokens)
	}
}
