// Package enginetest finds the real engines and the models that tests run.
//
// Invariant: what is missing fails the test and names the make target that
// gets it. Nothing skips.
package enginetest

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/pelletier/go-toml/v2"

	"rekindle/backend"
	"rekindle/backend/process"
)

// Tools is the folder that the set-up scripts install into.
func Tools(t testing.TB) string {
	t.Helper()
	if dir := os.Getenv("REKINDLE_TOOLS"); dir != "" {
		return dir
	}
	// Not os.UserCacheDir: the scripts use ~/.cache on a Mac too.
	caches := cmp.Or(os.Getenv("XDG_CACHE_HOME"), filepath.Join(os.Getenv("HOME"), ".cache"))
	return filepath.Join(caches, "rekindle-tools")
}

// Tool is the path of something in the tools folder, such as "mlx/bin/python".
func Tool(t testing.TB, name string) string {
	t.Helper()
	path := filepath.Join(Tools(t), name)
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("%v; run `make test-tools`", err)
	}
	return path
}

// Model is the path of a test model or template, such as "dense-a.gguf".
func Model(t testing.TB, name string) string {
	t.Helper()
	return Tool(t, filepath.Join("models", name))
}

// Python is an interpreter that has the official openai and anthropic SDKs.
func Python(t testing.TB) string {
	t.Helper()
	return Tool(t, "python/bin/python")
}

// LlamaServer is the program that LLAMA_SERVER names, or else a current build.
func LlamaServer(t testing.TB) string {
	t.Helper()
	name := os.Getenv("LLAMA_SERVER")
	if name == "" {
		return Tool(t, "llamacpp-current/bin/llama-server")
	}
	path, err := exec.LookPath(name)
	if err != nil {
		t.Fatalf("LLAMA_SERVER: %v; unset it and run `make test-tools`", err)
	}
	return path
}

// LlamaCpp configures a llama-server for a test model, with one thread, an 8K
// context, a free port and a slot folder of its own. Flags come last, so they win.
func LlamaCpp(t testing.TB, model string, flags ...string) backend.Config {
	t.Helper()
	free, err := process.FreePort()
	if err != nil {
		t.Fatal(err)
	}
	port, slots := strconv.Itoa(free), t.TempDir()
	command := []string{
		LlamaServer(t), "-m", Model(t, model), "--port", port, "--slot-save-path", slots, "-t", "1", "-c", "8192",
	}
	return backend.Config{URL: "http://127.0.0.1:" + port, Kind: "llamacpp", SlotDir: slots, Command: append(command, flags...)}
}

// DemoLlamaCpp is the one-slot backend in REKINDLE_BENCH_CONFIG, or else a tiny model. Flags come last, so they win.
func DemoLlamaCpp(t testing.TB, flags ...string) backend.Config {
	path := os.Getenv("REKINDLE_BENCH_CONFIG")
	if path == "" {
		return LlamaCpp(t, "dense-a.gguf", append([]string{"-np", "1", "-c", "17408"}, flags...)...)
	}
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	var file struct {
		Backend []struct {
			URL, Kind string
			SlotDir   string `toml:"slot_dir"`
			Command   []string
		}
	}
	if err := toml.Unmarshal(text, &file); err != nil {
		t.Fatal(err)
	}
	demo := file.Backend[0]
	return backend.Config{URL: demo.URL, Kind: demo.Kind, SlotDir: demo.SlotDir, Command: append(demo.Command, flags...)}
}

// OlderLlamaCpp is LlamaCpp with build 9222, whose slot files have no checkpoints, draft or images.
func OlderLlamaCpp(t testing.TB, model string, flags ...string) backend.Config {
	t.Helper()
	config := LlamaCpp(t, model, flags...)
	config.Command[0] = Tool(t, "llamacpp/bin/llama-server")
	return config
}
