//go:build e2e

// Package e2e tests the built binary against real engines. Run it with `make e2e`.
package e2e

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"rekindle/bench/rig"
)

// binary is the rekindle executable, built once for all tests.
var binary string

func init() {
	flag.StringVar(&binary, "binary", "", "the rekindle `executable` to test, in place of a fresh build")
}

func TestMain(m *testing.M) {
	if flag.Parse(); binary != "" {
		m.Run()
	} else if err := buildAndRun(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func buildAndRun(m *testing.M) error {
	dir, err := os.MkdirTemp("", "rekindle-e2e-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	binary = filepath.Join(dir, "rekindle")
	if out, err := exec.Command("go", "build", "-o", binary, "rekindle/cmd/rekindle").CombinedOutput(); err != nil {
		return fmt.Errorf("go build: %w\n%s", err, out)
	}
	m.Run() // the test binary exits with its result
	return nil
}

// start runs a rig until the test ends, and prints the proxy's log if the test fails.
func start(t testing.TB, options rig.Options) *rig.Rig {
	t.Helper()
	options.Binary = cmp.Or(options.Binary, binary)
	if options.Timeout == 0 {
		options.Timeout = 5 * time.Minute
	}
	r, err := rig.New(options)
	must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the proxy's log:\n%s", r.Log())
		}
		if err := r.Close(); err != nil {
			t.Error(err)
		}
	})
	must(t, r.Launch(t.Context()))
	return r
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
