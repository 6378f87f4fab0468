package launch

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/pelletier/go-toml/v2"
	"github.com/tidwall/gjson"
)

// serve answers the paths in routes, and gives 404 for the rest.
func serve(t *testing.T, routes map[string]string) string {
	s := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if reply, ok := routes[r.URL.Path]; ok {
			fmt.Fprint(w, reply)
		} else {
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(s.Close)
	return s.URL
}

func TestTheModelAndItsContextComeFromTheEngine(t *testing.T) {
	llama := serve(t, map[string]string{"/v1/models": `{"data":[{"id":"a.gguf","aliases":["a"],"meta":{"n_ctx":40960,"n_ctx_train":99999}}]}`})
	vllm := serve(t, map[string]string{"/v1/models": `{"data":[{"id":"org/b","max_model_len":81920}]}`, "/v1/models/any": `{"id":"any","max_model_len":81920}`})
	router := serve(t, map[string]string{"/v1/models": `{"data":[{"id":"c"}]}`, "/props": `{"default_generation_settings":{"n_ctx":20480}}`})
	ollama := serve(t, map[string]string{
		"/v1/models":    `{"data":[{"id":"d:latest"},{"id":"e:8b"}]}`,
		"/api/ps":       `{"models":[{"name":"e:8b","context_length":4096},{"name":"d:latest","context_length":16384}]}`,
		"/api/generate": `{}`,
		"/v1/models/D":  `{"id":"D"}`,
	})
	brokenOllama := serve(t, map[string]string{"/v1/models": `{"data":[{"id":"d:latest"}]}`, "/api/ps": `{"models":[]}`})
	files := serve(t, map[string]string{"/v1/models": `{"data":[{"id":"/my models/G.gguf"},{"id":"/q4/h.gguf"},{"id":"/q8/h.gguf"}]}`})
	emptyOllama := serve(t, map[string]string{"/v1/models": `{"data":null}`, "/api/ps": `{"models":[]}`})
	silent := serve(t, nil)
	for _, c := range []struct {
		urls        []string
		wish, want  Target
		wantRefusal string
	}{
		{urls: []string{llama}, want: Target{URL: llama, Model: "a.gguf", Context: 40960}},
		{urls: []string{llama, llama}, wish: Target{Context: 2000}, want: Target{URL: llama, Model: "a.gguf", Context: 2000}},
		{urls: []string{vllm, llama}, wish: Target{Model: "a"}, want: Target{URL: llama, Model: "a.gguf", Context: 40960}},
		{urls: []string{llama, vllm}, wish: Target{Model: "any"}, want: Target{URL: vllm, Model: "any", Context: 81920}},
		{urls: []string{router + "/v1/"}, want: Target{URL: router, Model: "c", Context: 20480}},
		{urls: []string{ollama}, wish: Target{Model: "d"}, want: Target{URL: ollama, Model: "d:latest", Context: 16384}},
		{urls: []string{silent}, wish: Target{Model: "f"}, want: Target{URL: silent, Model: "f"}},
		{urls: []string{ollama}, wish: Target{Model: "D"}, want: Target{URL: ollama, Model: "d:latest", Context: 16384}},
		{urls: []string{llama, files}, wish: Target{Model: "g"}, want: Target{URL: files, Model: "/my models/G.gguf"}},
		{urls: []string{files}, wish: Target{Model: "G.gguf"}, want: Target{URL: files, Model: "/my models/G.gguf"}},
		{urls: []string{files}, wish: Target{Model: "h.gguf"}, wantRefusal: "give --model one of"},
		{urls: []string{ollama}, wish: Target{Model: "e:8b"}, wantRefusal: "OLLAMA_CONTEXT_LENGTH, vLLM's --max-model-len), or give --context 4096"},
		{urls: []string{ollama}, wish: Target{Model: "e:8b", Context: 4096}, want: Target{URL: ollama, Model: "e:8b", Context: 4096}},
		{urls: []string{brokenOllama}, wantRefusal: `"d:latest" cannot be loaded`},
		{urls: []string{"http://[bad"}, wantRefusal: "check the address"},
		{urls: []string{llama, vllm}, wantRefusal: `give --model one of: "a.gguf" "org/b"`},
		{urls: []string{ollama}, wish: Target{Model: "e"}, wantRefusal: `"e" is not served`},
		{urls: []string{emptyOllama}, wish: Target{Model: "e"}, wantRefusal: "lists no model"},
		{urls: []string{silent}, wantRefusal: "name one with --model"},
	} {
		got, err := Resolve(t.Context(), c.urls, c.wish, func(string) {})
		if c.wantRefusal == "" && (err != nil || got != c.want) || c.wantRefusal != "" && !strings.Contains(fmt.Sprint(err), c.wantRefusal) {
			t.Errorf("%+v gave %+v, %v", c, got, err)
		}
	}
}

func TestALoadingEngineIsAwaitedAndOtherRefusalsNameTheFix(t *testing.T) {
	var asked atomic.Int32
	engine := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get("Authorization") != "Bearer key":
			w.WriteHeader(http.StatusUnauthorized)
		case asked.Add(1) < 3:
			w.WriteHeader(http.StatusServiceUnavailable)
		default:
			fmt.Fprint(w, `{"data":[{"id":"a"}]}`)
		}
	})
	plain, secure := httptest.NewServer(engine), httptest.NewUnstartedServer(engine)
	secure.Config.ErrorLog = log.New(io.Discard, "", 0)
	secure.StartTLS()
	defer plain.Close()
	defer secure.Close()
	for url, want := range map[string]string{plain.URL: "REKINDLE_API_KEY", secure.URL: "give --url"} {
		if _, err := Resolve(t.Context(), []string{url}, Target{}, func(string) {}); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if _, err := Resolve(t.Context(), []string{plain.URL}, Target{Key: "wrong"}, func(string) {}); !strings.Contains(fmt.Sprint(err), "refused the key") {
		t.Errorf("a wrong key gave %v", err)
	}
	interrupted, interrupt := context.WithCancel(t.Context())
	interrupt()
	if _, err := Resolve(interrupted, []string{plain.URL}, Target{}, func(string) {}); !strings.Contains(fmt.Sprint(err), "interrupted") {
		t.Errorf("Ctrl-C gave %v", err)
	}
	if got, err := Resolve(t.Context(), []string{plain.URL}, Target{Key: "key"}, func(string) {}); err != nil || got.Model != "a" {
		t.Errorf("got %+v, %v", got, err)
	}
}

var target = Target{URL: "http://127.0.0.1:9", Key: "s3cret", Model: `org/1.5 "<b>" C:\m.gguf`, Context: 65536}

func plan(t *testing.T, name string, env ...string) *Plan {
	t.Helper()
	agent, _ := Find(name)
	own := []string{"-p", `two "words"`}
	p, err := agent.Plan(target, env, own)
	if err != nil {
		t.Fatal(err)
	}
	if !slices.Equal(p.Args[len(p.Args)-2:], own) || strings.Contains(fmt.Sprint(p.Args, p.Notes), target.Key) {
		t.Errorf("arguments %q, notes %q", p.Args, p.Notes)
	}
	return p
}

func TestClaudeCodeKeepsTheUsersTuningAndLosesTheirOtherProvider(t *testing.T) {
	p := plan(t, "Claude", "ANTHROPIC_BASE_URL=elsewhere", "ANTHROPIC_API_KEY=theirs", "CLAUDE_CODE_USE_BEDROCK=1", "API_TIMEOUT_MS=5", "NO_PROXY=intranet", "EDITOR=vi")
	for name, want := range map[string]string{
		"ANTHROPIC_BASE_URL": target.URL, "ANTHROPIC_AUTH_TOKEN": target.Key, "ANTHROPIC_API_KEY": "", "CLAUDE_CODE_USE_BEDROCK": "",
		"ANTHROPIC_MODEL": target.Model, "ANTHROPIC_DEFAULT_HAIKU_MODEL": target.Model, "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "65536",
		"API_TIMEOUT_MS": "5", "EDITOR": "vi", "NO_PROXY": "intranet,127.0.0.1", "no_proxy": "intranet,127.0.0.1",
	} {
		if got := p.get(name); got != want {
			t.Errorf("%s is %q, want %q", name, got, want)
		}
	}
}

func TestCodexGetsItsSettingsAsTOML(t *testing.T) {
	p := plan(t, "codex")
	var config struct {
		Model   string
		Review  string `toml:"review_model"`
		Context int    `toml:"model_context_window"`
	}
	lines := slices.DeleteFunc(p.Args[:len(p.Args)-2], func(arg string) bool { return arg == "-c" })
	if err := toml.Unmarshal([]byte(strings.Join(lines, "\n")), &config); err != nil || config.Model != target.Model || config.Review != target.Model || config.Context != target.Context {
		t.Errorf("%q gave %+v, %v", lines, config, err)
	}
	if p.get(keyVariable) != target.Key {
		t.Error("it has no key")
	}
}

func TestOpencodeKeepsTheRestOfAnInlineConfig(t *testing.T) {
	const variable = "OPENCODE_CONFIG_CONTENT"
	config := gjson.Parse(plan(t, "opencode", variable+`={"share":"disabled", /* mine */ "model":"hosted/x","agent":{"plan":{"model":"hosted/x","steps":3}},}`).get(variable))
	model := config.Get("provider.rekindle.models").Map()[target.Model]
	if config.Get("share").Str != "disabled" || config.Get("model").Str != "rekindle/"+target.Model || model.Get("limit.context").Int() != 65536 {
		t.Errorf("got %s", config)
	}
	if own := config.Get("agent"); own.Get("plan.steps").Int() != 3 || own.Get("plan.model").Str != config.Get("model").Str || own.Get("build.model").Str != config.Get("model").Str {
		t.Errorf("its agents are %s", own)
	}
	agent, _ := Find("opencode")
	if _, err := agent.Plan(target, []string{variable + "={"}, nil); err == nil {
		t.Error("a broken config was taken")
	}
}
