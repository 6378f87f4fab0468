package llamacpp

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"rekindle/backend"
)

func TestACommandGetsWhatItsUserHasNotSet(t *testing.T) {
	const (
		tier      = " REKINDLE_MEMORY_TIER=1"
		flags     = " --slot-save-path SLOTS --cache-ram 0 |" + tier
		variables = " | LLAMA_ARG_SLOT_SAVE_PATH=SLOTS LLAMA_ARG_CACHE_RAM=0" + tier
	)
	for _, c := range []struct {
		command, env, ini, added string
		noPersist                bool
	}{
		{command: "/opt/llama-server -m m.gguf", added: flags},
		{command: "env A=1 nice -n 5 taskset -c 0-3 llama-server", added: flags},
		{command: "./start.sh", added: variables},
		{command: "docker run --name llama-server image", added: variables},
		{command: "nice sudo -u other llama-server", added: variables},
		{command: "ollama serve", added: " |"},
		{command: "llama-server", noPersist: true, added: " --slot-save-path SLOTS |"},
		{command: "llama-server --no-slots", added: " --slot-save-path SLOTS |"},
		{command: "llama-server --models-preset m.ini", added: " --slot-save-path SLOTS | LLAMA_ARG_CACHE_RAM=0" + tier},
		{command: "llama-server --slot_save_path mine", added: " --cache-ram 0 |" + tier},
		{command: "llama-server -cram 0", added: " --slot-save-path SLOTS |"},
		{command: "env LLAMA_ARG_CACHE_RAM=9 llama-server", added: " --slot-save-path SLOTS |"},
		{command: "llama-server", env: "LLAMA_ARG_CACHE_RAM", added: " --slot-save-path SLOTS |"},
		{command: "./start.sh", ini: "cache-ram = 9\nslot-save-path = mine", added: " |"},
	} {
		t.Run(c.command, func(t *testing.T) {
			dir := t.TempDir()
			t.Setenv("XDG_CONFIG_HOME", dir)
			if c.env != "" {
				t.Setenv(c.env, "9")
			}
			ini := filepath.Join(dir, "llama.cpp", "config.ini")
			if os.Mkdir(filepath.Dir(ini), 0o700) != nil || os.WriteFile(ini, []byte(c.ini), 0o600) != nil {
				t.Fatal("cannot write config.ini")
			}
			config := backend.Config{URL: "http://127.0.0.1:8000", Command: strings.Fields(c.command)}
			got, slots := Engine.Launch(config, dir, !c.noPersist), DefaultSlotDir(config, dir)
			line := strings.Join(append(append(got.Args, "|"), got.Env...), " ")
			if want := c.command + strings.ReplaceAll(c.added, "SLOTS", slots); line != want {
				t.Errorf("got  %s\nwant %s", line, want)
			}
			if info, err := os.Stat(slots); strings.Contains(c.added, "SLOTS") && (err != nil || info.Mode().Perm() != 0o700) {
				t.Errorf("the slot folder is not private: %v, %v", info, err)
			}
		})
	}
}

func TestEachBackendHasASlotFolderOfItsOwnUnlessItNamesOne(t *testing.T) {
	dir := t.TempDir()
	shared := backend.Distinguish([]backend.Config{
		{URL: "http://127.0.0.1:8000", Models: map[string]string{"a": "a"}},
		{URL: "http://127.0.0.1:8000", Models: map[string]string{"b": "b"}},
	})
	if DefaultSlotDir(shared[0], dir) == DefaultSlotDir(shared[1], dir) {
		t.Error("two backends share a folder")
	}
	named := backend.Config{SlotDir: filepath.Join(dir, "mine"), Command: []string{"llama-server"}}
	if got := Engine.Launch(named, dir, false).Args; got[len(got)-1] != named.SlotDir {
		t.Errorf("got %v", got)
	}
}
