package settings

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"rekindle/backend/process"
)

// start runs a process that has dir as its XDG_CONFIG_HOME, and returns once a change to a file would be clearly later.
func start(t *testing.T, dir string) process.Info {
	cmd := exec.CommandContext(t.Context(), "sleep", "600")
	cmd.Env = []string{"XDG_CONFIG_HOME=" + dir}
	must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	time.Sleep(100 * time.Millisecond)
	p, err := process.Describe(cmd.Process.Pid)
	must(t, err)
	return p
}

func TestAFileThatMayNotBeWhatTheEngineReadIsUnreadable(t *testing.T) {
	write := func(path string) error { return os.WriteFile(path, []byte("b = 2"), 0o600) }
	nothing := func(string) error { return nil }
	linked := func(path string) error {
		must(t, os.Rename(path, path+".real"))
		return os.Symlink(path+".real", path)
	}
	for name, c := range map[string]struct {
		before, after func(path string) error
		unreadable    bool
	}{
		"written just before": {nothing, nothing, false},
		"dated in the future": {func(path string) error { return os.Chtimes(path, time.Now(), time.Now().Add(time.Hour)) }, nothing, false},
		"a neighbour written": {nothing, func(path string) error { return write(path + ".bak") }, false},
		"never there":         {func(path string) error { return os.RemoveAll(filepath.Dir(path)) }, func(path string) error { return write(filepath.Dir(path) + ".other") }, false},
		"changed":             {nothing, write, true},
		"made":                {os.Remove, write, true},
		"removed":             {nothing, os.Remove, true},
		"replaced by an older one": {
			func(path string) error { return write(path + ".old") }, func(path string) error { return os.Rename(path+".old", path) }, true,
		},
		"changed behind a link": {linked, func(path string) error { return write(path + ".real") }, true},
	} {
		dir := t.TempDir()
		path := writeINI(t, dir, "b = 1")
		must(t, c.before(path))
		p := start(t, dir)
		must(t, c.after(path))
		if err := Read(p).Unreadable; (err != nil) != c.unreadable || err != nil && !strings.Contains(err.Error(), "restart") {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestABuildFromBeforeConfigFilesHasNoneOfTheirSettings(t *testing.T) {
	padding := strings.Repeat("\x00", 1<<20-5) // so that the text lies across two pieces
	for parser, want := range map[string]int{"LLAMA_ARG_CTX_SIZE": 0, "LLAMA_ARG_CTX_SIZE /etc/llama.cpp/config.ini": 8} {
		for _, file := range []string{"bin/llama-server", "lib/libllama-common.so.0"} {
			dir := t.TempDir()
			writeINI(t, dir, "cache-reuse = 8")
			program := filepath.Join(dir, "bin/llama-server")
			must(t, os.Mkdir(filepath.Join(dir, "bin"), 0o700))
			must(t, os.Mkdir(filepath.Join(dir, "lib"), 0o700))
			must(t, os.WriteFile(program, nil, 0o600))
			must(t, os.WriteFile(filepath.Join(dir, file), []byte(padding+parser), 0o600))
			if got := Read(process.Info{Args: []string{program}, Exe: program, Env: []string{"XDG_CONFIG_HOME=" + dir}}); got.CacheReuse != want {
				t.Errorf("%s with %q gives %+v", file, parser, got)
			}
		}
	}
}
