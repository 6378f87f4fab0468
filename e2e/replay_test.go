//go:build e2e

package e2e

import (
	"bytes"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/pelletier/go-toml/v2"
	ps "github.com/shirou/gopsutil/v4/process"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig/rigtest"
)

// replayRun is `rekindle replay` on a user's config, with a temporary folder that can be watched.
type replayRun struct {
	*exec.Cmd
	stdout, stderr bytes.Buffer
	temp           string
	untouched      []string // folders that must stay empty
}

func newReplayRun(t *testing.T, engine backend.Config, args ...string) *replayRun {
	// Not t.TempDir: a socket's path must be short.
	temp, err := os.MkdirTemp("", "replay")
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(temp) })
	store, path := t.TempDir(), filepath.Join(t.TempDir(), "config.toml")
	text, err := toml.Marshal(map[string]any{"cache": map[string]any{"dir": store}, "backend": []backend.Config{engine}})
	must(t, err)
	must(t, os.WriteFile(path, text, 0o600))

	run := &replayRun{temp: temp, untouched: []string{temp, store, engine.SlotDir}}
	run.Cmd = exec.CommandContext(t.Context(), rigtest.Binary, append([]string{"replay", "--config", path}, args...)...)
	run.Env = append(os.Environ(), "TMPDIR="+temp, "REKINDLE_STORE="+store)
	run.Stdout, run.Stderr = &run.stdout, &run.stderr
	return run
}

// processes lists the command lines that name the run's temporary folder.
func (r *replayRun) processes() (lines []string) {
	all, _ := ps.Processes()
	for _, p := range all {
		if line, _ := p.Cmdline(); strings.Contains(line, r.temp) {
			lines = append(lines, line)
		}
	}
	return lines
}

func (r *replayRun) leftovers() []string {
	left := r.processes()
	for _, dir := range r.untouched {
		files, _ := filepath.Glob(filepath.Join(dir, "*"))
		left = append(left, files...)
	}
	return left
}

func TestReplayMeasuresEveryStateBesideTheUsersOwnEngine(t *testing.T) {
	users := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		t.Errorf("the user's engine got %s %s", r.Method, r.URL)
	}))
	defer users.Close()
	engine := enginetest.LlamaCpp(t, "dense-a.gguf", "-c", "2048", "--port", users.URL[strings.LastIndex(users.URL, ":")+1:])
	engine.URL = users.URL

	run := newReplayRun(t, engine, "--contexts", "512,1k,4k", "--trials", "2", "--cold-trials", "1", "--json")
	if err := run.Run(); err != nil {
		t.Fatalf("%v: %s", err, &run.stderr)
	}
	var result struct{ Rows []bench.Row }
	must(t, json.Unmarshal(run.stdout.Bytes(), &result))
	if len(result.Rows) != 2*3*4 {
		t.Fatalf("%d rows: %s", len(result.Rows), &run.stdout)
	}
	type outcome struct {
		observed, source string
		trials           int
	}
	wants := map[bool]map[string]outcome{
		true:  {"cold": {"cold", "", 1}, "prefix": {"prefix", "memory", 2}, "warm": {"warm", "disk", 2}, "restart": {"restart", "disk", 2}},
		false: {"cold": {"cold", "", 1}, "prefix": {"prefix", "memory", 2}, "warm": {"cold", "", 1}, "restart": {"restart", "", 1}},
	}
	for _, row := range result.Rows {
		if row.Context == 4096 {
			if row.Trials != 0 || !strings.Contains(row.Reason, "does not fit") {
				t.Errorf("%+v", row)
			}
			continue
		}
		want := wants[row.Persist][row.State]
		hit := want.source != ""
		switch {
		case row.Observed != want.observed || row.Trials != want.trials || hit && row.Source != want.source || row.TTFT.P50 <= 0:
			t.Errorf("want %+v, got %+v", want, row)
		case row.PromptTokens > row.Context || row.PromptTokens < row.Context-48:
			t.Errorf("the prompt is not of its context's size: %+v", row)
		case hit && row.CachedTokens < row.PromptTokens-1 || !hit && row.CachedTokens > 64:
			t.Errorf("wrong cached count: %+v", row)
		case want.source == "disk" && (row.Identical == nil || !*row.Identical):
			t.Errorf("the reply was not found equal to the memory hit's: %+v", row)
		}
	}
	if !strings.Contains(run.stderr.String(), "left)") {
		t.Errorf("no time left in the progress: %s", &run.stderr)
	}
	if left := run.leftovers(); len(left) > 0 {
		t.Errorf("left behind: %q", left)
	}
}

func TestReplayLeavesNothingBehindWhenInterruptedOrKilled(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		t.Run(signal.String(), func(t *testing.T) {
			run := newReplayRun(t, enginetest.LlamaCpp(t, "dense-a.gguf"), "--contexts", "8k", "--trials", "100")
			must(t, run.Start())
			awaitReplay(t, run, func() bool {
				return slices.ContainsFunc(run.processes(), func(line string) bool { return strings.Contains(line, "dense-a.gguf") })
			})
			must(t, run.Process.Signal(signal))
			if err := run.Wait(); err == nil {
				t.Error("it exited with 0")
			}
			if left := run.leftovers(); signal == syscall.SIGINT && len(left) > 0 {
				t.Errorf("left behind at its exit: %q", left)
			}
			awaitReplay(t, run, func() bool { return len(run.leftovers()) == 0 })
		})
	}
}

func awaitReplay(t *testing.T, run *replayRun, done func() bool) {
	t.Helper()
	for began := time.Now(); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Since(began) > time.Minute {
			t.Fatalf("still waiting, with %q", run.leftovers())
		}
	}
}

func TestReplayNamesWhatStopsIt(t *testing.T) {
	engine := func(command ...string) backend.Config {
		b := enginetest.LlamaCpp(t, "dense-a.gguf")
		b.Command = command
		return b
	}
	for want, run := range map[string]*replayRun{
		"with a command": newReplayRun(t, engine()),
		"no-such-engine": newReplayRun(t, engine("no-such-engine")),
		"does not start": newReplayRun(t, enginetest.LlamaCpp(t, "dense-a.gguf", "-m", "missing.gguf")),
		`"1x"`:           newReplayRun(t, engine("true"), "--contexts", "1x"),
		"--trials":       newReplayRun(t, engine("true"), "--trials", "0"),
		"--persist":      newReplayRun(t, engine("true"), "--persist", "maybe"),
	} {
		if err := run.Run(); err == nil || !strings.Contains(run.stderr.String(), want) || run.stdout.Len() > 0 {
			t.Errorf("want %s; got %v, %q, %q", want, err, &run.stdout, &run.stderr)
		}
		if left := run.leftovers(); len(left) > 0 {
			t.Errorf("%s: left behind: %q", want, left)
		}
	}
}
