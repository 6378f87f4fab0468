//go:build unix

package vllm

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"rekindle/backend"
)

func TestRelocateReadsFlagsVariablesAndTheConfigFile(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	t.Setenv("XDG_CACHE_HOME", dir)
	t.Setenv("PATH", dir)
	t.Setenv("VLLM_API_KEY", "")
	for name, text := range map[string]string{
		"python3": "", "vllm": "#!" + filepath.Join(dir, "python3") + "\n",
		"a.yaml": "\uFEFFport: 7\r\nhost: 127.0.0.1\r\napi_key: [a, b]\r\nheadless: false\r\n", "tls.yaml": "ssl-certfile: c.pem",
	} {
		if err := os.WriteFile(name, []byte(text), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	for command, want := range map[string]string{
		"vllm serve m": "[{tcp4 0.0.0.0:8000}] []  vllm serve m",
		"vllm serve m --port=1 --api-key a b --ssl_certfile c": "[{tcp4 0.0.0.0:1}] [a b] c vllm serve m --api-key a b",
		"env VLLM_API_KEY=k vllm serve m --uds s":              "[{unix s}] [k]  env VLLM_API_KEY=k vllm serve m",
		"vllm serve --config a.yaml":                           "[{tcp4 127.0.0.1:7}] [a b]  vllm serve --config a.yaml",
		"vllm serve --config a.yaml --por 2":                   "[{tcp4 127.0.0.1:2}] [a b]  vllm serve --config a.yaml",
		"vllm serve --config tls.yaml":                         "bare",
		"vllm serve m --ssl-cert-reqs 2":                       "bare",
		"vllm serve --help=all":                                "bare",
	} {
		r, err := relocate(strings.Fields(command))
		if err != nil {
			t.Fatal(err)
		}
		got := "bare"
		if !r.Bare {
			moved := strings.Join(r.Command(backend.Private{Port: 9}, false).Args, " ")
			got = fmt.Sprintf("%v %v %s %s", r.Listen, r.Keys, r.CertFile, moved)
			want += " --host 127.0.0.1 --port 9"
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", command, got, want)
		}
	}
}
