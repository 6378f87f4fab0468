//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
)

func outputOf(t *testing.T, command ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), command[0], command[1:]...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", command, err, out)
	}
	return strings.TrimSpace(string(out))
}

// cloneWorkingTree commits the files as they are now to a new repository, and returns a clone of it.
func cloneWorkingTree(t *testing.T) string {
	t.Helper()
	repository, clone := t.TempDir(), t.TempDir()
	git := func(args ...string) {
		outputOf(t, append([]string{
			"git", "--git-dir", repository, "--work-tree", "..",
			"-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false",
		}, args...)...)
	}
	git("init")
	git("add", "--all")
	git("commit", "--no-verify", "--message", "The working tree")
	outputOf(t, "git", "clone", repository, clone)
	return clone
}

func TestPipInstallsACommandWhoseKVSurvivesKill9(t *testing.T) {
	python, checkout, wheels := enginetest.Python(t), cloneWorkingTree(t), t.TempDir()
	commit := outputOf(t, "git", "-C", checkout, "rev-parse", "--short=12", "HEAD")
	t.Chdir(t.TempDir())

	// install returns the bin folder of a new environment that has nothing else, not even pip.
	install := func(args ...string) string {
		bin := filepath.Join(t.TempDir(), "bin")
		outputOf(t, python, "-m", "venv", "--without-pip", filepath.Dir(bin))
		outputOf(t, append([]string{python, "-m", "pip", "--python", filepath.Join(bin, "python"), "install"}, args...)...)
		return bin
	}
	outputOf(t, python, "-m", "pip", "wheel", "--wheel-dir", wheels, checkout)
	installed := map[string]string{
		"wheel":   install("--no-index", "--find-links", wheels, "rekindle"),
		"git URL": install("git+file://"+checkout, filepath.Join(checkout, "backend")),
	}
	must(t, os.RemoveAll(checkout))
	outputOf(t, filepath.Join(installed["git URL"], "python"), "-c", "import rekindle_store")

	for name, bin := range installed {
		t.Run(name, func(t *testing.T) {
			command := filepath.Join(bin, "rekindle")
			want := regexp.MustCompile(`^rekindle version \d+\.\d+\.\d+ \(commit ` + commit + `\)$`)
			if got := outputOf(t, command, "--version"); !want.MatchString(got) {
				t.Errorf("--version gave %q, want %s", got, want)
			}
			r := start(t, rig.Options{Binary: command, Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf")}})
			prompt := userSays(tinyText(1, 300))
			all := chatWith(t, r, prompt).is(t, "cold", "none", 0).PromptTokens - 1
			hit := chatWith(t, r, prompt).is(t, "prefix", "memory", all)
			crash(t, r)
			chatWith(t, r, prompt).is(t, "restart", "disk", all).says(t, hit)
		})
	}
}
