package main

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

func TestThePluginFindsTheProxyThatStartedItBeforeTheConfigs(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "config.toml")
	if err := os.WriteFile(path, fmt.Appendf(nil, "[cache]\ndir = %q\n", dir), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct{ config, store, backend, want string }{
		{path, "", "", dir},
		{path, "/elsewhere", "", dir},
		{path, "/temporary", "http://127.0.0.1:8000", "/temporary"},
		{"", "tcp://host:8081", "", "tcp://host:8081"},
	} {
		t.Setenv("REKINDLE_STORE", c.store)
		t.Setenv("REKINDLE_BACKEND", c.backend)
		if got, err := pluginStore(c.config); err != nil || got != c.want {
			t.Errorf("%+v gave %q, %v", c, got, err)
		}
	}
}
