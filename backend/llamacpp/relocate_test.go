package llamacpp

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"rekindle/backend"
)

func TestRelocateReadsWhereTheEngineListensAndItsKeys(t *testing.T) {
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	keyFile := filepath.Join(t.TempDir(), "keys")
	if err := os.WriteFile(keyFile, []byte("# a comment\r\nfiled\r\n\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	mixed := filepath.Join(t.TempDir(), "keys")
	if err := os.WriteFile(mixed, []byte("refused\r\ntaken"), 0o600); err != nil {
		t.Fatal(err)
	}
	for want, command := range map[string][]string{
		"[{tcp4 127.0.0.1:1}] []":                {"llama-server", "--port", "2", "--port", "1"},
		"[{tcp4 0.0.0.0:3}] []":                  {"env", "LLAMA_ARG_HOST=0.0.0.0", "LLAMA_ARG_PORT=3", "llama-server"},
		"[{tcp4 0.0.0.0:4} {tcp6 [::]:4}] []":    {"llama-server", "--host", "0.0.0.0,::", "--port", "4"},
		`[{tcp4 127.0.0.1:6}] [a,b c d"e]`:       {"llama-server", "--port", "6", "--api-key", `"a,b",c,d"e`},
		"[{tcp4 127.0.0.1:7}] [taken refused]":   {"llama-server", "--port", "7", "--api-key-file", mixed},
		"[{unix a.sock}] []":                     {"llama-server", "--host", "a.sock"},
		"[{tcp4 127.0.0.1:5}] [set a b c filed]": {"env", "LLAMA_API_KEY=set", "llama-server", "--port", "5", "--api-key", "a,b", "--api_key", "c", "--api-key-file", keyFile},
	} {
		r, err := relocate(command)
		if err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprint(r.Listen, r.Keys); got != want {
			t.Errorf("%q: got %s, want %s", command, got, want)
		}
	}
}

func TestAVariableThatEnvUnsetsDoesNotCount(t *testing.T) {
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	t.Setenv("LLAMA_API_KEY", "key")
	for name, keys := range map[string]int{"LLAMA_API_KEY": 0, "LLAMA_API": 1} {
		if r, err := relocate([]string{"env", "-u", name, "llama-server", "--port", "1"}); r == nil || len(r.Keys) != keys {
			t.Errorf("without %s it is %+v, %v; want %d keys", name, r, err, keys)
		}
	}
}

func TestAnEngineThatRekindleWouldBreakRunsAsItIs(t *testing.T) {
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	for flags, bare := range map[string]bool{
		"--api-prefix /a/v1.0": false, "--api-prefix /": true, "--api-prefix /a/": true, "--api-prefix /a/../b": true, "--api-prefix /é": true,
		"--embeddings": true, "--embedding --pooling none": true, "--embeddings --pooling last": false, "LLAMA_ARG_EMBEDDINGS=1": true, "LLAMA_ARG_EMBEDDINGS=0": false,
	} {
		command := "llama-server --port 1 " + flags
		if strings.Contains(flags, "=") {
			command = "env " + flags + " llama-server --port 1"
		}
		r, err := relocate(strings.Fields(command))
		if err != nil || r.Bare != bare || (r.WhyBare != "") != bare {
			t.Errorf("with %s it is %+v, %v", flags, r, err)
		}
	}
}

func TestTheDefaultPortIsTheBuildsOwn(t *testing.T) {
	help := `echo '--reuse-port  (default: 1)'; echo '--port PORT      port to listen (default: 9931)'`
	if got := defaultPort([]string{"sh", "-c", help}); got != "9931" {
		t.Errorf("got %s", got)
	}
}

func TestAMovedEngineKeepsItsOtherArgumentsWhole(t *testing.T) {
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	at := backend.Private{Port: 9, CacheDir: t.TempDir(), Config: backend.Config{Guest: "name"}}
	own := []string{"nice", "llama-server", "-m", `a "b" c.gguf`, "--slot-save-path", "mine"}
	for extra, needsSaving := range map[string]bool{"--jinja": true, "--embeddings --pooling mean": false, "--cache-ram 5": false} {
		kept := append(slices.Clone(own), strings.Fields(extra)...)
		r, err := relocate(append(slices.Clone(kept), "--host", "0.0.0.0", "--port", "1"))
		if err != nil {
			t.Fatal(err)
		}
		moved := r.Command(at, true)
		if want := append(kept, "--host", "127.0.0.1", "--port", "9"); !slices.Equal(moved.Args, want) {
			t.Errorf("got %q, want %q", moved.Args, want)
		}
		if moved.NeedsSaving != needsSaving || slices.Contains(moved.Env, "LLAMA_ARG_CACHE_RAM=0") != needsSaving || r.Closed != nil {
			t.Errorf("with %s it is %+v, or the user's own slot routes are closed", extra, moved)
		}
	}
}
