//go:build e2e

package e2e

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

// sharingRecipe runs one block of commands from the manual in dir, with a store as the default one.
func sharingRecipe(t *testing.T, block int, dir, store string, replacements ...string) string {
	t.Helper()
	page, err := os.ReadFile("../docs/sharing.md")
	must(t, err)
	script := string(regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllSubmatch(page, -1)[block][1])
	shell := exec.CommandContext(t.Context(), "sh", "-ec", `rekindle() { "$BINARY" "$@"; }`+"\n"+strings.NewReplacer(replacements...).Replace(script))
	shell.Dir, shell.Env = dir, append(os.Environ(), "BINARY="+rigtest.Binary, "REKINDLE_STORE="+store)
	out, err := shell.CombinedOutput()
	if err != nil {
		t.Fatalf("%s gave %v: %s", script, err, out)
	}
	return string(out)
}

func TestTheManualsRecipesShareAPinAndMoveAStore(t *testing.T) {
	for _, model := range []string{"dense-a.gguf", "hybrid.gguf"} {
		t.Run(model, func(t *testing.T) {
			sender, receiver := pluginRig{startExactLlamaCpp(t, model), "tiny"}, pluginRig{startExactLlamaCpp(t, model), "tiny"}
			manual := "Manual" + tinyTokens(1, 700)
			dir, question := filepath.Dir(promptFile(t, "manual.txt", manual)), sender.conversation(manual, "hi", unsaved)
			private := sender.conversation(tinyTokens(2, 400), "hi")
			chat := sender.chat(t, private)
			sharingRecipe(t, 0, dir, sender.StoreDir)
			want := sender.chat(t, question)
			wantHit := func(after string) {
				t.Helper()
				if got := receiver.chat(t, question); got.cached < 700 || got.record.Source != "disk" || got.text != want.text {
					t.Errorf("after %s got %q and %+v, want %q with the manual from disk", after, got.text, got.record, want.text)
				}
				if state := gjson.Get(wantOutput(t, "docs", "cache", "ls", "--json", "--config", receiver.ConfigPath), "0.pins.0.state").Str; state != "ready" {
					t.Errorf("after %s the pin is %q", after, state)
				}
			}
			sharingRecipe(t, 1, dir, receiver.StoreDir)
			wantHit("an import into a running proxy")
			if got := receiver.chat(t, with(private, unsaved)); got.cached > 32 {
				t.Errorf("another prompt has travelled: %+v", got.record)
			}

			file := filepath.Join(dir, "chat.kv")
			wantOutput(t, "Exported", "cache", "export", "--conversation", chat.record.ID, file, "--config", sender.ConfigPath)
			wantOutput(t, "Imported", "cache", "import", file, "--config", receiver.ConfigPath)
			must(t, receiver.Forget(t.Context()))
			if got := receiver.chat(t, followUp(private, chat.text, "more")); got.cached < 400 || got.record.Source != "disk" {
				t.Errorf("the conversation does not go on from the import: %+v", got.record)
			}

			sender.Kill()
			crash(t, receiver.Rig, func() {
				must(t, os.RemoveAll(receiver.StoreDir))
				if out := sharingRecipe(t, 2, dir, receiver.StoreDir, "ssh HOST", "REKINDLE_STORE='"+sender.StoreDir+"'"); !strings.Contains(out, "No engine has run") {
					t.Errorf("the pipe printed %q", out)
				}
			})
			wantHit("a pipe into a new store, with no proxy")

			crash(t, receiver.Rig, func() {
				must(t, os.RemoveAll(receiver.StoreDir))
				sharingRecipe(t, 3, dir, receiver.StoreDir, "~/.cache/rekindle", sender.StoreDir, "/backup/rekindle", receiver.StoreDir)
				wantOutput(t, "0 damaged", "cache", "verify", "--cache-dir", receiver.StoreDir)
			})
			wantHit("a plain copy")
			wantNoCacheTrouble(t, receiver.Rig)
		})
	}
}

func TestAnImportOfAnotherKVTypeIsRecomputed(t *testing.T) {
	sender, manual, file := startLlamaCpp(t, "hybrid.gguf"), "Manual"+tinyTokens(1, 700), filepath.Join(t.TempDir(), "docs.kv")
	wantOutput(t, "Pinned", "cache", "warm", promptFile(t, "manual.txt", manual), "--pin", "docs", "--config", sender.ConfigPath)
	wantOutput(t, "Exported", "cache", "export", "--pin", "docs", file, "--config", sender.ConfigPath)
	sender.Kill()
	p := pluginRig{start(t, rig.Options{
		Backends: []backend.Config{enginetest.LlamaCpp(t, "hybrid.gguf", "-ctk", "f32", "-ctv", "f32")},
		Settings: map[string]any{"cache": map[string]any{"recompute": true}},
	}), "tiny"}
	wantOutput(t, "f16 → f32", "cache", "import", file, "--config", p.ConfigPath)
	until(t, func() bool {
		listing := wantOutput(t, "docs", "cache", "ls", "--json", "--config", p.ConfigPath)
		return t.Failed() || gjson.Get(listing, "#.pins|@flatten|0.state").Str == "ready"
	})
	must(t, p.Forget(t.Context()))
	if got := p.chat(t, p.conversation(manual, "hi")); got.cached < 700 || got.record.Source != "disk" {
		t.Errorf("got %+v, want the manual from disk", got.record)
	}
}

func TestAnImportIsRefusedInOneLineAndLeavesNothing(t *testing.T) {
	dir := t.TempDir()
	path := func(name string) string { return filepath.Join(dir, name) }
	for name, model := range map[string]string{"team.kv": "dense-a.gguf", "other.kv": "hybrid.gguf"} {
		sender := startLlamaCpp(t, model)
		wantOutput(t, "Pinned", "cache", "warm", promptFile(t, "team.txt", tinyTokens(1, 1500)), "--pin", "team", "--config", sender.ConfigPath)
		wantOutput(t, "Exported", "cache", "export", "--pin", "team", path(name), "--config", sender.ConfigPath)
		wantRefusal(t, "no pin named", "cache", "export", "--pin", "typo", path(name), "--config", sender.ConfigPath) // and the file stays
		wantRefusal(t, "one of --pin", "cache", "export", "--pin", "team", "--model", "m", path(name), "--config", sender.ConfigPath)
		sender.Kill()
	}
	whole, err := os.ReadFile(path("team.kv"))
	must(t, err)
	damaged := slices.Clone(whole)
	damaged[len(damaged)-9] ^= 1
	for name, content := range map[string][]byte{"cut.kv": whole[:len(whole)/2], "damaged.kv": damaged, "text.kv": []byte("Welcome to this host\n")} {
		must(t, os.WriteFile(path(name), content, 0o600))
	}
	r := start(t, rig.Options{
		Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf")}, APIKey: "admin-key",
		Settings: map[string]any{"max_body": "1MiB", "key": []map[string]any{
			{"token": "admin-key", "admin": true}, {"tenant": "a", "token": "key-a"}, {"tenant": "small", "token": "key-small", "quota": "1MiB"},
		}},
	})
	command := func(file string, more ...string) []string {
		return append([]string{"cache", "import", "--config", r.ConfigPath, file}, more...)
	}
	refusals := func() {
		wantRefusal(t, "--tenant: a, small", command(path("team.kv"))...)
		wantRefusal(t, "raise the quota", command(path("team.kv"), "--tenant", "small")...)
		for name, why := range map[string]string{"cut.kv": "cut off", "damaged.kv": "damaged", "text.kv": "no file of", "other.kv": "another model", "missing.kv": "no such file"} {
			wantRefusal(t, why, command(path(name), "--tenant", "a")...)
		}
		piped := exec.Command(rigtest.Binary, command("-", "--tenant", "a")...)
		piped.Stdin = bytes.NewReader(whole[:len(whole)-1])
		if out, err := piped.CombinedOutput(); err == nil || !strings.Contains(string(out), "cut off") {
			t.Errorf("a pipe that ended early gave %v: %s", err, out)
		}
		wantOutput(t, "empty", "cache", "ls", "--config", r.ConfigPath)
	}
	refusals()
	crash(t, r, refusals)

	// The write ends once the command has passed on all but what a pipe holds.
	killed := exec.Command(rigtest.Binary, command("-", "--tenant", "a")...)
	in, err := killed.StdinPipe()
	must(t, err)
	must(t, killed.Start())
	_, err = in.Write(whole[:len(whole)-1])
	must(t, err)
	must(t, killed.Process.Kill())
	_ = killed.Wait() // it reports the kill
	wantOutput(t, "empty", "cache", "ls", "--config", r.ConfigPath)

	wantOutput(t, "for the tenant a", command(path("team.kv"), "--tenant", "a")...)
	for key, hits := range map[string]bool{"key-a": true, "key-small": false} {
		client := backend.NewClient(r.URL, key)
		reply, err := client.Post(t.Context(), "/v1/chat/completions", pluginRig{model: "tiny"}.conversation(tinyTokens(1, 1500), "hi", unsaved))
		client.Close()
		if must(t, err); gjson.GetBytes(reply, "usage.prompt_tokens_details.cached_tokens").Int() >= 1500 != hits {
			t.Errorf("%s got %s, want a hit only for the tenant that was named", key, gjson.GetBytes(reply, "usage"))
		}
	}
}
