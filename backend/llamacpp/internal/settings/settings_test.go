package settings

import (
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"rekindle/backend/process"
)

func TestMain(m *testing.M) {
	systemDir = "" // this machine's own file must not count
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// writeINI returns the path of the file that it puts under dir.
func writeINI(t *testing.T, dir, text string) string {
	path := filepath.Join(dir, "llama.cpp", "config.ini")
	must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

type sources struct{ system, user, env, args string }

func (s sources) read(t *testing.T) Settings {
	systemDir = t.TempDir()
	defer func() { systemDir = "" }()
	home := t.TempDir()
	writeINI(t, systemDir, s.system)
	writeINI(t, filepath.Join(home, ".config"), s.user)
	read := Read(process.Info{Args: strings.Fields("no-such-engine " + s.args), Env: append(strings.Fields(s.env), "HOME="+home), Dir: "/srv"})
	read.args, read.env, read.sections = nil, nil, nil
	return read
}

func TestEachSourceAndSpellingGivesTheSameSettings(t *testing.T) {
	want := Settings{
		Known: true, Batch: 64, MicroBatch: 32, CacheRAM: -1 << 20, CacheRAMSet: true, SlotDir: "/srv/slots", NoSlots: true, NoReuse: true,
		CacheReuse: 8, Similarity: 0.5, Checkpoints: 2, SPMInfill: true, AtLength: []string{"a=int:1", "cache-reuse=8", "rope-scaling=yarn"},
	}
	const long = "batch-size = 64\nubatch-size=32\ncache-ram = -1\nslot-save-path = slots ; mine\nslots = off\ncache-prompt = false\ncache-reuse = 8\n" +
		"slot-prompt-similarity = 0.5\nctx-checkpoints = 2\nspm-infill = true\noverride-kv = a=int:1\nrope-scaling = yarn"
	const variables = "LLAMA_ARG_BATCH=64 LLAMA_ARG_UBATCH=32 LLAMA_ARG_CACHE_RAM=-1 LLAMA_ARG_SLOT_SAVE_PATH=slots LLAMA_ARG_ENDPOINT_SLOTS=0 " +
		"LLAMA_ARG_CACHE_REUSE=8 LLAMA_ARG_CTX_CHECKPOINTS=2 LLAMA_ARG_ROPE_SCALING_TYPE=yarn"
	for name, s := range map[string]sources{
		"flags": {args: "-b 64 -ub 32 -cram -1 --slot_save_path slots --no-slots --no_cache_prompt --cache-reuse 8 -sps 0.5 " +
			"--swa-checkpoints 2 --spm-infill --override-kv a=int:1 --rope-scaling yarn"},
		"variables":         {env: variables + " LLAMA_ARG_NO_CACHE_PROMPT=0", args: "-sps 0.5 --spm-infill --override-kv a=int:1"},
		"the system's file": {system: long},
		"the user's file":   {user: "# mine\r\n\r\n[*] ; all\r\n" + strings.ReplaceAll(long, "\n", "\r\n") + "\r\n[other]\r\nb = 1\r\n"},
		"other keys":        {user: "[default]\nsps=0.5\nno-cache-prompt=on\nspm-infill=1\noverride-kv=a=int:1\n" + strings.ReplaceAll(variables, " ", "\n")},
	} {
		if got := s.read(t); !reflect.DeepEqual(got, want) {
			t.Errorf("%s give %+v", name, got)
		}
	}
}

func TestWithNothingSetTheDefaultsHold(t *testing.T) {
	want := Settings{Known: true, Batch: 2048, MicroBatch: 512, CacheRAM: 8 << 30, Similarity: 0.1, Checkpoints: 32}
	ignored := "cache_reuse = 8\nRope-Scale = 2\nrope-scaling-type = yarn\n[* ]\nb = 1\n[model]\ncram = 0\n"
	if got := (sources{user: ignored}).read(t); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
}

func TestALaterSourceOverridesAnEarlierOne(t *testing.T) {
	for want, s := range map[int]sources{
		1:    {system: "b = 9", user: "b = 1"},
		2:    {user: "b = 9", env: "LLAMA_ARG_BATCH=2"},
		3:    {env: "LLAMA_ARG_BATCH=9", args: "--batch-size 8 -b 3"},
		4:    {user: "b = 4\n[*]\nb = 9"},
		5:    {user: "batch-size = 5\nb = 9"},
		6:    {user: "b = 9\nb = 6 tokens"},
		2048: {user: "[*]\nb = 9\n[*]\n"},
	} {
		if got := s.read(t).Batch; got != want {
			t.Errorf("%+v give %d, want %d", s, got, want)
		}
	}
	if got := (sources{user: "cache-reuse = 8\nno-cache-prompt = 1", args: "--cache-reuse 0 --cache-prompt"}).read(t); got.AtLength != nil || got.NoReuse {
		t.Errorf("flags did not undo the file: %+v", got)
	}
}

func TestAFileThatTheEngineWouldRefuseIsUnreadable(t *testing.T) {
	for _, text := range []string{"\n  b = 1", "\nb", "\n[*", "\n[]", "\n\uFEFFb = 1", "\n--b = 1", "\nb: 1"} {
		if err := (sources{user: text}).read(t).Unreadable; err == nil || !strings.Contains(err.Error(), "config.ini: line 2") {
			t.Errorf("%q gives %v", text, err)
		}
	}
}

func TestTheFilesAreWhereTheEnginesEnvironmentSays(t *testing.T) {
	for _, c := range []struct{ goos, env, want string }{
		{"linux", "HOME=/h XDG_CONFIG_HOME=/x", "/x"},
		{"darwin", "HOME=/h XDG_CONFIG_HOME=", "/h/.config"},
		{"windows", "HOME=/h ProgramData=/p APPDATA=/a", "/p /a"},
	} {
		got := strings.Join(configPaths(process.Info{Env: strings.Fields(c.env)}, c.goos), " ")
		if strings.ReplaceAll(got, "/llama.cpp/config.ini", "") != c.want {
			t.Errorf("%+v gives %s", c, got)
		}
	}
}

func TestThisMachinesFilesDoNotCountForARemoteRoutersChild(t *testing.T) {
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	writeINI(t, os.Getenv("XDG_CONFIG_HOME"), "cache-reuse = 8")
	if got := Read(process.Info{Args: []string{"llama-server"}}); got.CacheReuse != 0 {
		t.Errorf("got %+v", got)
	}
}

func FuzzParseINI(f *testing.F) {
	f.Add("; a\nb = 1 # c\r\n[*]\nc=\r[x:y]\nd = \"e\"")
	f.Fuzz(func(t *testing.T, text string) {
		sections, err := parseINI(text)
		if err != nil {
			return
		}
		written := ""
		for i, name := range []string{"*", "default"} {
			written += "[" + name + "]\n"
			for _, e := range sections[i] {
				written += e.key + " = " + e.value + "\n"
			}
		}
		if again, err := parseINI(written); err != nil || !slices.EqualFunc(again, sections, slices.Equal) {
			t.Errorf("%v is read back as %v, %v", sections, again, err)
		}
		Settings{sections: sections}.atLength()
	})
}
