package sweep

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"rekindle/backend"
	"rekindle/backend/tuning"
	"rekindle/bench"
)

const gridText = `engine = "stub"
flags = "-t 1"
contexts = ["1k", 4096]
kv = ["K16V16", "k8v8"]
depths = [256, "2k"]
[quant]
F16 = "model.bin"
AWQ = ["maker/model", "--quantization", "awq"]
[regime]
default = []
long = ["-ub", 2048]
`

var stubEngines = []tuning.Engine{{Kind: "stub", Backend: func(s tuning.Setup) (backend.Config, error) {
	if s.KV.K == 8 {
		return backend.Config{Command: []string{"no-such-engine"}}, nil
	}
	return backend.Config{}, errors.New("no such type")
}}}

func TestAGridIsTheProductOfItsAxes(t *testing.T) {
	path := saved(t, "grid.toml", "\ufeff"+strings.ReplaceAll(gridText, "\n", "\r\n"))
	model := filepath.Join(filepath.Dir(path), "model.bin")
	_ = os.WriteFile(model, nil, 0o600)
	g, err := ReadGrid(path, stubEngines)
	if err != nil {
		t.Fatal(err)
	}
	want := tuning.Setup{Model: "maker/model", Context: 1024, KV: tuning.KV{K: 8, V: 8}, Flags: []string{"-t", "1", "--quantization", "awq", "-ub", "2048"}}
	if got := g.setups[Config{"AWQ", 1024, "k8v8", "long"}]; len(g.configs) != 16 || !reflect.DeepEqual(got, want) {
		t.Errorf("%d configurations, with %+v", len(g.configs), got)
	}
	if got := g.setups[Config{"F16", 4096, "k16v16", "default"}].Model; got != model || !slices.Equal(g.Depths, []int{256, 2048}) {
		t.Errorf("model %q, depths %v", got, g.Depths)
	}
}

func TestABadGridIsRefusedWithItsCause(t *testing.T) {
	for _, c := range [][3]string{
		{"contexts", "context", `line 3: there is no setting "context"`},
		{`"stub"`, `"other"`, `engine is "other"; give one of stub`},
		{`"stub"`, `"stub`, "line 1: "},
		{"4096", "-1", `contexts: "-1" is not a whole number`},
		{`["1k", 4096]`, "[]", "there is no configuration"},
		{"k8v8", "int8", `kv: "int8" is no KV type`},
		{"[256,", "[9000,", "the first depth, 9000, and 128 output_tokens fit none"},
		{"F16 =", "3.5bpw =", "quant.3 must be a model"},
		{"flags", "trials = '4'\nflags", "line 2: cannot decode TOML string here; write numbers without quotes"},
		{"flags", "trials = 0\nflags", "trials is 0"},
		{"flags", "profile = 'fast'\nflags", `there is no profile "fast"`},
		{"flags", "perplexity = 'gone.txt'\nflags", "perplexity: open gone.txt"},
	} {
		_, err := ReadGrid(saved(t, "grid.toml", strings.Replace(gridText, c[0], c[1], 1)), stubEngines)
		if err == nil || !strings.Contains(err.Error(), "grid.toml: "+c[2]) {
			t.Errorf("%s: got %v, want %q", c[1], err, c[2])
		}
	}
}

func TestAConfigurationThatCannotStartIsARowWithItsReason(t *testing.T) {
	g, err := ReadGrid(saved(t, "grid.toml", gridText), stubEngines)
	if err != nil {
		t.Fatal(err)
	}
	out, err := Run(t.Context(), g, Options{Dir: t.TempDir(), Progress: func(int, int, string) {}})
	if err != nil || out.Best != nil || out.ConfigPath != "" || len(out.Rows) != 16 || out.Rows[0].Error != "no such type" {
		t.Fatalf("%+v, %v", out, err)
	}
	if missing := out.Rows[2]; !strings.Contains(missing.Error, "no-such-engine") {
		t.Errorf("%+v", missing)
	}
	if deep := out.Depths[1]; len(deep.Rows) != 8 || deep.Rows[0].Ctx != 4096 {
		t.Errorf("a 2k prompt should leave out the 1k contexts: %+v", deep.Rows)
	}
}

func TestAReplyThatEndsEarlyIsNoTrial(t *testing.T) {
	s := session{grid: &Grid{OutputTokens: 64}}
	reply := bench.Reply{PromptTokens: 100, CachedTokens: 4, CompletionTokens: 64, Gaps: make([]time.Duration, 63)}
	if why := s.objection(reply); why != "" {
		t.Error(why)
	}
	if reply.CompletionTokens = 3; !strings.Contains(s.objection(reply), "after 3 of 64 tokens") {
		t.Error(s.objection(reply))
	}
}
