package plugin

import (
	"os"
	"path/filepath"
	"testing"
)

func TestTheEnginesOwnPythonIsFoundFromItsCommand(t *testing.T) {
	venv, bin := t.TempDir(), t.TempDir()
	write := func(path, text string) string {
		if err := os.WriteFile(path, []byte(text), 0o700); err != nil {
			t.Fatal(err)
		}
		return path
	}
	named, sibling := write(filepath.Join(venv, "python3.12"), ""), write(filepath.Join(venv, "python3"), "")
	write(filepath.Join(bin, "plain"), "#!"+named+"\nimport sys\n")
	if err := os.Symlink(write(filepath.Join(venv, "wrapped"), "#!/bin/sh\n'''exec' python\n"), filepath.Join(bin, "wrapped")); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", bin)
	sibling, _ = filepath.EvalSymlinks(sibling)
	for script, want := range map[string]string{"plain": named, "wrapped": sibling, "absent": "python3"} {
		equal(t, "the Python of "+script, Launcher{Script: script}.interpreter(""), want)
	}

	root := t.TempDir()
	beside := filepath.Join(root, "bin")
	if err := os.Mkdir(beside, 0o700); err != nil {
		t.Fatal(err)
	}
	self, own := filepath.Join(beside, "rekindle"), write(filepath.Join(beside, "python"), "")
	write(filepath.Join(beside, "plain"), "#!"+own+"\n")
	equal(t, "the Python for a rekindle in a plain folder", Launcher{Script: "plain"}.interpreter(self), named)
	write(filepath.Join(root, "pyvenv.cfg"), "")
	equal(t, "the Python for a rekindle in the engine's environment", Launcher{Script: "plain"}.interpreter(self), own)
	equal(t, "the Python for a rekindle in another environment", Launcher{Script: "wrapped"}.interpreter(self), sibling)
}

func TestUnpackingRepairsAnEditedPlugin(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	t.Setenv("XDG_CACHE_HOME", "")
	const name = "rekindle_store/__init__.py"
	want, _ := client.ReadFile(name)
	for range 2 {
		dir, err := unpack(client)
		if err != nil {
			t.Fatal(err)
		}
		got, _ := os.ReadFile(filepath.Join(dir, name))
		equal(t, "the unpacked file is the embedded one", len(want) > 0 && string(got) == string(want), true)
		_ = os.WriteFile(filepath.Join(dir, name), []byte("edited"), 0o600)
	}
}
