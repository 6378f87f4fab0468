//go:build unix

package ollama

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"rekindle/backend"
	"rekindle/cache"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// write makes executable files under root.
func write(t *testing.T, root string, files map[string]string) {
	t.Helper()
	for name, text := range files {
		path := filepath.Join(root, name)
		must(t, os.MkdirAll(filepath.Dir(path), 0o700))
		must(t, os.WriteFile(path, []byte(text), 0o700))
	}
}

func install(t *testing.T) (root, program string) {
	root, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	write(t, root, map[string]string{"bin/ollama": "one", "lib/ollama/llama-server": "server", "lib/ollama/cuda_v13/libggml-cuda.so": "cuda", "rekindle": "stand-in"})
	return root, filepath.Join(root, "bin/ollama")
}

func TestTheAddressIsReadAsOllamaReadsIt(t *testing.T) {
	for value, want := range map[string]string{
		"": "127.0.0.1:11434", "0.0.0.0": "0.0.0.0:11434", ":8000": ":8000", ` "box:1" `: "box:1", "::1": "[::1]:11434", "[::]": "[::]:11434",
		"http://box": "box:80", "https://box/path": "box:443", "http://[::1]:9/": "[::1]:9", "box:99999": "box:11434",
	} {
		if got := listenAddress(value); got != want {
			t.Errorf("%q gave %q, want %q", value, got, want)
		}
	}
}

func TestTheMirrorDiffersOnlyInItsServerAndFollowsAnUpgrade(t *testing.T) {
	root, program := install(t)
	cacheDir := filepath.Join(t.TempDir(), "new [cache]")
	mirror := func(want map[string]string) string {
		installed, err := findInstallation(program)
		must(t, err)
		mirrored, err := installed.mirror(cacheDir, filepath.Join(root, "rekindle"))
		must(t, err)
		if info, err := os.Lstat(mirrored); err != nil || !info.Mode().IsRegular() || !isMirrored(mirrored) || isMirrored(program) {
			t.Fatalf("%s is no program of its own: %v", mirrored, err)
		}
		for name, text := range want {
			if got, err := os.ReadFile(filepath.Join(mirrored, "../..", name)); string(got) != text {
				t.Errorf("%s has %q (%v), want %q", name, got, err, text)
			}
		}
		return mirrored
	}
	want := map[string]string{"bin/ollama": "one", "lib/ollama/llama-server": "stand-in", "lib/ollama/cuda_v13/libggml-cuda.so": "cuda"}
	must(t, os.Remove(filepath.Join(mirror(want), "../../lib/ollama/llama-server")))
	mirror(want)

	must(t, os.Remove(program))
	write(t, root, map[string]string{"bin/ollama": "the next", "lib/ollama/vulkan/lib.so": "vulkan"})
	mirror(map[string]string{"bin/ollama": "the next", "lib/ollama/vulkan/lib.so": "vulkan"})
	if left, _ := os.ReadDir(cacheDir); len(left) != 1 {
		t.Errorf("the cache directory has %v", left)
	}
	if server, _ := os.ReadFile(filepath.Join(root, "lib/ollama/llama-server")); string(server) != "server" {
		t.Errorf("the installed server is now %q", server)
	}
}

func TestAMirrorGoesOnceItsOllamaOrItsRekindleHas(t *testing.T) {
	cacheDir := t.TempDir()
	mirror := func() (root, mirrored string) {
		root, program := install(t)
		installed, err := findInstallation(program)
		must(t, err)
		mirrored, err = installed.mirror(cacheDir, filepath.Join(root, "rekindle"))
		must(t, err)
		return root, mirrored
	}
	for removed, stays := range map[string]bool{"bin/ollama": false, "rekindle": false, "lib/ollama/cuda_v13": true} {
		root, old := mirror()
		must(t, os.RemoveAll(filepath.Join(root, removed)))
		mirror()
		if _, err := os.Stat(old); (err == nil) != stays {
			t.Errorf("without %s, the mirror should stay: %t, but got %v", removed, stays, err)
		}
	}
}

func TestARequestWaitsUntilOllamaListens(t *testing.T) {
	root, program := install(t)
	t.Setenv(hostVariable, "")
	place, err := relocate([]string{program, "serve"})
	must(t, err)
	free, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	must(t, free.Close())
	place.Command(backend.Private{Port: free.Addr().(*net.TCPAddr).Port, CacheDir: t.TempDir(), Run: []string{filepath.Join(root, "rekindle")}}, true)
	goesOn := func(patience time.Duration) bool {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		return place.Direct(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodHead, "/", nil))
	}
	if goesOn(20 * time.Millisecond) {
		t.Error("a request went on to an Ollama that does not listen yet")
	}
	waited := make(chan bool)
	go func() { waited <- goesOn(time.Minute) }()
	ollama, err := net.Listen("tcp", free.Addr().String())
	must(t, err)
	defer ollama.Close()
	if !<-waited {
		t.Error("a request did not go on once Ollama listened")
	}
}

func TestAProgramThatCannotBeLinkedIsCopied(t *testing.T) {
	_, program := install(t)
	to := filepath.Join(t.TempDir(), "ollama")
	must(t, copyProgram(program, to))
	_, err := exec.LookPath(to)
	if text, _ := os.ReadFile(to); err != nil || string(text) != "one" {
		t.Errorf("the copy has %q: %v", text, err)
	}
}

func TestOllamaStillRunsWhereItsKVCannotBeKept(t *testing.T) {
	root, program := install(t)
	t.Setenv(hostVariable, "")
	place, err := relocate([]string{"env", "OLLAMA_HOST=0.0.0.0:7", program, "serve"})
	must(t, err)
	moved := place.Command(backend.Private{Port: 9, CacheDir: filepath.Join(program, "below a file"), Run: []string{"rekindle", "run"}}, true)
	if want := []string{"env", "OLLAMA_HOST=0.0.0.0:7", "env", "OLLAMA_HOST=127.0.0.1:9", program, "serve"}; !slices.Equal(moved.Args, want) ||
		place.Listen[0].Address != "0.0.0.0:7" || !strings.Contains(moved.NotSaving, "--cache-dir") {
		t.Errorf("with no cache directory: %+v at %v", moved, place.Listen)
	}

	if place, err := relocate([]string{program, "serve", "--help"}); err != nil || !place.Bare || place.WhyBare != "" {
		t.Errorf("--help: %+v, %v", place, err)
	}
	if _, err := relocate([]string{program, "run", "gemma3"}); err == nil || !strings.Contains(err.Error(), "ollama serve") {
		t.Errorf("a client's command: %v", err)
	}
	must(t, os.Remove(filepath.Join(root, "lib/ollama/llama-server")))
	if place, err := relocate([]string{program, "serve"}); err != nil || !place.Bare || !strings.Contains(place.WhyBare, "0.30 or later") {
		t.Errorf("an old Ollama: %+v, %v", place, err)
	}
}

func TestOllamasChecksOfItsClientsHoldOnAnOpenAddress(t *testing.T) {
	ask := func(peer, path, origin string, onLoopback bool) (*http.Request, bool) {
		r := httptest.NewRequest(http.MethodPost, "http://box.example"+path, nil)
		r.RemoteAddr = peer
		r.Header.Set("Origin", origin)
		return r, admit(httptest.NewRecorder(), r, onLoopback)
	}
	const remote, local = "192.0.2.1:5", "[::1]:5"
	for _, path := range []string{"/api/codex/v1/responses", "/api/%63odex/v1/responses", "/api/codex/../chat", "//api/codex/v1"} {
		_, fromAfar := ask(remote, path, "", false)
		if _, fromHere := ask(local, path, "", false); fromAfar || !fromHere {
			t.Errorf("%s: admitted from afar %t, from here %t", path, fromAfar, fromHere)
		}
	}
	if r, ok := ask(remote, "/api/chat", "https://box.example", false); !ok || r.Host != "127.0.0.1" || r.Header.Get("Origin") != "" {
		t.Errorf("its own page: %t, %s, %v", ok, r.Host, r.Header)
	}
	if r, _ := ask(remote, "/api/chat", "https://other.example", false); r.Header.Get("Origin") == "" {
		t.Error("Ollama is not told of another origin")
	}
	if r, _ := ask(local, "/api/chat", "", true); r.Host != "box.example" {
		t.Error("on loopback, Ollama is not told of a foreign name")
	}
}

func TestAFileIsNamedAfterTheOldestModelThatHasIt(t *testing.T) {
	root := t.TempDir()
	layer := func(digest string) string { return `{"layers":[{"digest":"sha256:` + digest + `"}]}` }
	write(t, root, map[string]string{
		"blobs/sha256-a": "", "blobs/sha256-b": "", "blobs/sha256-c": "", "blobs/sha256-d": "", "blobs/sha256-child": layer("b"), "blobs/.split/other": "",
		"manifests-v2/ollama.com/library/mine/latest":    layer("a"),
		"manifests/registry.ollama.ai/library/gemma3/4b": layer("a"),
		"manifests-v2/ollama.com/team/listed/q4":         `{"manifests":[{"digest":"sha256:gone"},{"digest":"sha256:child"}]}`,
		"manifests-v2/box%3A5000/org/split/latest":       layer("c"),
		"manifests-v2/ollama.com/library/broken/latest":  "{",
	})
	must(t, os.Chtimes(filepath.Join(root, "manifests/registry.ollama.ai/library/gemma3/4b"), time.Time{}, time.Now().Add(-time.Hour)))
	must(t, os.Link(filepath.Join(root, "blobs/sha256-c"), filepath.Join(root, "blobs/.split/model-00001-of-00002.gguf")))
	for file, want := range map[string]string{
		"sha256-a": "gemma3:4b", "sha256-b": "team/listed:q4", ".split/model-00001-of-00002.gguf": "box:5000/org/split:latest", "sha256-d": "", "missing": "",
	} {
		if got := modelName(filepath.Join(root, "blobs", file)); got != want {
			t.Errorf("%s is named %q, want %q", file, got, want)
		}
	}
}

func TestASplitModelsFilesOutlastOllamasLinks(t *testing.T) {
	root, dir := t.TempDir(), t.TempDir()
	write(t, root, map[string]string{"sha256-a": "second", "sha256-b": "first", "sha256-c": "another model"})
	var paths []string
	for _, load := range []string{"1", "2"} {
		folder := filepath.Join(root, shardFolderPrefix+load)
		must(t, os.Mkdir(folder, 0o700))
		must(t, os.Link(filepath.Join(root, "sha256-b"), filepath.Join(folder, "model-1.gguf")))
		must(t, os.Link(filepath.Join(root, "sha256-a"), filepath.Join(folder, "model-2.gguf")))
		command, err := withLastingShards([]string{"--model", filepath.Join(folder, "model-1.gguf")}, dir)
		must(t, err)
		must(t, os.RemoveAll(folder))
		paths = append(paths, command[1])
	}
	first, _ := os.ReadFile(paths[0])
	second, _ := os.ReadFile(filepath.Join(paths[0], "../model-2.gguf"))
	if paths[0] != paths[1] || string(first) != "first" || string(second) != "second" {
		t.Errorf("%q lead to %q and %q", paths, first, second)
	}
}

func TestOnlyAModelWithConversationsGetsAStandIn(t *testing.T) {
	for args, want := range map[string]bool{"--model m -np 1": true, "--port 1 --verbose": false, "--model m --embedding": false, "--model m --cache-ram 0": false} {
		if _, got := conversingModel(strings.Fields(args)); got != want {
			t.Errorf("%s: %t", args, got)
		}
	}
}

// This test's process plays Ollama: it has the port, and starts the runner.
func TestAModelInTheMLXRunnerIsReported(t *testing.T) {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: 64 << 20})
	must(t, err)
	defer store.Close()
	a := Engine.New(backend.Env{Client: backend.NewClient(server.URL, ""), Store: store, Log: slog.New(slog.DiscardHandler)}).(*adapter)
	defer a.Close()
	if _, err := a.Check(t.Context()); err == nil || !strings.Contains(err.Error(), "without rekindle") {
		t.Errorf("an Ollama that was started plainly: %v", err)
	}
	a.server.Args = []string{"/cache/" + mirrorPrefix + "1/bin/ollama", "serve"}
	_, err = a.Check(t.Context())
	must(t, err)

	runner := exec.Command("/bin/sh", "-c", "echo; read -r _; exit 0", "runner", "--model", "qwen3.5:mlx", "--port", "1")
	input, err := runner.StdinPipe()
	must(t, err)
	output, err := runner.StdoutPipe()
	must(t, err)
	must(t, runner.Start())
	_, err = output.Read(make([]byte, 1))
	must(t, err)
	_, err = a.Check(t.Context())
	input.Close()
	must(t, runner.Wait())
	if a.look(t.Context(), 0); err == nil || !strings.Contains(err.Error(), "qwen3.5:mlx") || a.WhyNotSaving() != err.Error() {
		t.Errorf("the doctor found %v, and after the unload the stats say %q", err, a.WhyNotSaving())
	}
}
