//go:build e2e && unix

package e2e

import (
	"bytes"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sashabaranov/go-openai"
	ps "github.com/shirou/gopsutil/v4/process"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

// typed is an engine's command as a user types it, and the address that it gives.
type typed struct {
	url, model string
	command    []string
}

func typedLlama(t testing.TB, model string, flags ...string) typed {
	return withoutSlotDir(enginetest.LlamaCpp(t, model, flags...))
}

func withoutSlotDir(config backend.Config) typed {
	return typed{config.URL, "tiny", process.WithoutOptions(config.Command, func(flag string) bool { return flag == "--slot-save-path" })}
}

// typedEngines has each engine's own command for the same small model.
var typedEngines = map[string]func(testing.TB) typed{
	"llama-server": func(t testing.TB) typed { return typedLlama(t, "dense-a.gguf") },
	"mlx-lm":       func(t testing.TB) typed { return typedPython(t, bareMLX) },
	"vllm-mlx":     func(t testing.TB) typed { return typedPython(t, bareVLLMMLX) },
	"vllm": func(t testing.TB) typed {
		return typedPython(t, func(t testing.TB, model string, _ ...string) backend.Config {
			config := inOneProcess(t, rigtest.Binary, model, "--enable-prompt-tokens-details")
			return withoutLauncher(config, enginetest.Tool(t, "vllm/bin/vllm"), "serve")
		})
	},
}

func typedPython(t testing.TB, bare func(testing.TB, string, ...string) backend.Config) typed {
	model := enginetest.Model(t, "dense-a")
	config := bare(t, model)
	return typed{config.URL, model, config.Command}
}

// started is a typed command that runs, bare or under `rekindle run`.
type started struct {
	typed
	*process.Process
	log string
}

// start returns once ready answers 200. It sends the key "one", which an engine without keys ignores.
func (c typed) start(t testing.TB, client *http.Client, ready string, before ...string) started {
	t.Helper()
	s := started{typed: c, log: filepath.Join(t.TempDir(), "log")}
	var err error
	s.Process, err = process.Start(process.Spec{Command: slices.Concat(before, c.command), LogPath: s.log})
	must(t, err)
	t.Cleanup(func() {
		if s.Stop(time.Minute); t.Failed() {
			t.Logf("the output:\n%s", s.output())
		}
	})
	until(t, func() bool { return s.Err() != nil || statusOf(client, "GET", c.url+ready, "one", "") == http.StatusOK })
	must(t, s.Err())
	return s
}

func (c typed) run(t testing.TB, store string) started {
	t.Helper()
	return c.start(t, http.DefaultClient, "/readyz", rigtest.Binary, "run", "--cache-dir", store, "--")
}

func (s started) output() string {
	text, _ := os.ReadFile(s.log)
	return string(text)
}

func (s started) ask(t testing.TB, seed uint64, words, tokens int) bench.Reply {
	t.Helper()
	return s.chat(t, firstTurn(seed, words), tokens)
}

func firstTurn(seed uint64, words int) transcript {
	return transcript{}.with("system", tinyText(seed, words)).with("user", "hi")
}

func (s started) chat(t testing.TB, messages transcript, tokens int) bench.Reply {
	t.Helper()
	client := bench.NewClient(s.url, "")
	defer client.Close()
	client.IgnoreEOS = true
	reply, err := client.Chat(t.Context(), openai.ChatCompletionRequest{Model: s.model, Messages: messages, MaxTokens: tokens})
	must(t, err)
	return reply
}

func (s started) hits(t *testing.T, seed uint64, first bench.Reply) {
	t.Helper()
	if again := s.ask(t, seed, 600, 8); again.CachedTokens < 550 || again.Text != first.Text {
		t.Errorf("%d tokens were cached and the reply is %q, want at least 550 and %q", again.CachedTokens, again.Text, first.Text)
	}
}

func (s started) stats(t *testing.T) gjson.Result {
	t.Helper()
	stats, _ := callOK(t, http.MethodGet, s.url+"/rekindle/stats", nil)
	return gjson.Parse(stats)
}

// child finds the run's child that has this argument.
func (s started) child(t *testing.T, argument string) process.Info {
	t.Helper()
	children, _ := (&ps.Process{Pid: int32(s.PID())}).Children()
	for _, child := range children {
		if info, _ := process.Describe(int(child.Pid)); slices.Contains(info.Args, argument) {
			return info
		}
	}
	t.Fatalf("the run has no child with %s", argument)
	return process.Info{}
}

func statusOf(client *http.Client, method, url, key, body string) int {
	req, _ := http.NewRequest(method, url, strings.NewReader(body))
	if req.Close = true; key != "" {
		req.Header.Set("Authorization", "Bearer "+key)
	}
	req.Header.Set("Accept-Encoding", "gzip") // llama-server has its page in no other form
	resp, err := client.Do(req)
	if err != nil {
		return 0
	}
	defer resp.Body.Close()
	_, _ = io.Copy(io.Discard, resp.Body)
	return resp.StatusCode
}

func TestRunKeepsEachEnginesKVAcrossARestart(t *testing.T) {
	for name, command := range typedEngines {
		t.Run(name, func(t *testing.T) {
			engine, store := command(t), t.TempDir()
			s := engine.run(t, store)
			first := s.ask(t, 1, 600, 8)
			s.Stop(time.Minute)
			if text := s.output(); !strings.Contains(text, s.url+"/rekindle/, and its KV is kept") {
				t.Error("it does not say where the dashboard is, and that KV is kept")
			}
			s = engine.run(t, store)
			s.hits(t, 1, first)
			if state := s.stats(t).Get("recent.0.state").Str; state != "restart" {
				t.Errorf("the request's state is %q, want restart", state)
			}
		})
	}
}

func TestRunsShareOneStoreWhicheverOfThemEndsAndHow(t *testing.T) {
	store, dense, hybrid := t.TempDir(), typedLlama(t, "dense-a.gguf"), typedLlama(t, "hybrid.gguf")
	one, two := dense.run(t, store), hybrid.run(t, store)
	host := one.child(t, "--for-runs")
	ofOne, ofTwo := one.ask(t, 1, 600, 8), two.ask(t, 1, 600, 8)
	if got := two.stats(t).Get("recent.#.backend").Raw; !strings.Contains(got, one.url) || !strings.Contains(got, two.url) {
		t.Errorf("the figures have requests to %s, want both engines", got)
	}

	one.Stop(time.Minute)
	two.hits(t, 1, ofTwo)
	one = dense.run(t, store)
	one.hits(t, 1, ofOne)

	t.Log("a killed run's engine is saved, and has gone before the next one starts")
	ofOne, engine := one.ask(t, 2, 600, 8), one.child(t, "--slot-save-path")
	one.Kill()
	if one = dense.run(t, store); engine.Running() {
		t.Error("the killed run's engine is still there")
	}
	one.hits(t, 2, ofOne)

	t.Log("a killed host fails no request, and another takes its place")
	host.KillGroup()
	two.hits(t, 1, ofTwo)
	until(t, func() bool {
		return statusOf(http.DefaultClient, "GET", two.url+"/stats", "", "") == http.StatusOK && len(two.stats(t).Get("backends.#(up==true)#").Array()) == 2
	})
	ofTwo = two.ask(t, 3, 600, 8)
	one.Stop(time.Minute)
	two.Stop(time.Minute)

	t.Log("the store is free once the last run has ended, and a serve is a host too")
	served := start(t, rig.Options{Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-b.gguf")}})
	hybrid.run(t, store).hits(t, 3, ofTwo)
	guest := dense.run(t, served.StoreDir)
	if got := guest.ask(t, 2, 600, 8); got.Text != ofOne.Text {
		t.Errorf("the run's reply is %q, want its own model's %q", got.Text, ofOne.Text)
	}
	if got := chatWith(t, served, userSays("hi")); got.Backend != served.Backends[0].URL {
		t.Errorf("serve's request went to %s", got.Backend)
	}
}

func TestUnderRunClientsFindWhatTheBareEngineHas(t *testing.T) {
	dir := filepath.Join(t.TempDir(), `a "quoted" folder`)
	must(t, os.Mkdir(dir, 0o700))
	cert, key := filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem")
	client := writeCertificate(t, cert, key)
	engine := typedLlama(t, "dense-a.gguf", "--api-key", "one,two", "--ssl-cert-file", cert, "--ssl-key-file", key, "--api-prefix", "/llm")
	engine.url = strings.Replace(engine.url, "http:", "https:", 1)
	const chat = `{"messages":[{"role":"user","content":"hi"}],"max_tokens":1}`
	statuses := func() (all []int) {
		for _, key := range []string{"", "wrong", "two"} {
			for _, ask := range [][3]string{
				{"GET", "/"}, {"GET", "/health"}, {"GET", "/props"}, {"GET", "/slots"}, {"GET", "/metrics"}, {"GET", "/v1/models"}, {"GET", "/nothing"},
				{"POST", "/tokenize", `{"content":"hi"}`}, {"POST", "/completion", `{"prompt":"hi","n_predict":1}`}, {"POST", "/v1/chat/completions", chat},
				{"POST", "/v1/messages", chat}, {"POST", "/nothing", "{}"}, {"POST", "/slots/0?action=save", `{"filename":"x"}`}, {"OPTIONS", "/v1/chat/completions"},
			} {
				all = append(all, statusOf(client, ask[0], engine.url+"/llm"+ask[1], key, ask[2]))
			}
		}
		return all
	}
	bare := engine.start(t, client, "/llm/health")
	want := statuses()
	bare.Stop(time.Minute)

	s := engine.start(t, client, "/readyz", rigtest.Binary, "run", "--cache-dir", dir, "--")
	if got := statuses(); !slices.Equal(got, want) {
		t.Errorf("the statuses are\n%v, and on the bare engine\n%v", got, want)
	}
	for ask, want := range map[[2]string]int{{"/rekindle/", ""}: 200, {"/rekindle/stats", ""}: 401, {"/stats", "wrong"}: 401, {"/rekindle/stats", "one"}: 200} {
		if got := statusOf(client, "GET", engine.url+ask[0], ask[1], ""); got != want {
			t.Errorf("%q answers %d, want %d", ask, got, want)
		}
	}
	if s.Stop(time.Minute); s.Exit() != bare.Exit() || !strings.Contains(s.output(), "its KV is kept") {
		t.Errorf("it ended with %s and the bare engine with %s, or it kept no KV", s.Exit(), bare.Exit())
	}
}

func TestRunServesWithTheEnginesOwnCacheWhereItCannotSave(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(file, nil, 0o600))
	locked := t.TempDir()
	lock, err := os.Open(locked)
	must(t, err)
	defer lock.Close()
	must(t, syscall.Flock(int(lock.Fd()), syscall.LOCK_EX))
	for _, store := range []string{file, locked} {
		s := typedLlama(t, "dense-a.gguf", "-np", "1").run(t, store)
		first := s.ask(t, 1, 600, 8)
		s.ask(t, 2, 600, 8)
		s.hits(t, 1, first) // from its RAM cache
		if !strings.Contains(s.output(), "KV is not being kept") {
			t.Error("it does not say that KV is not kept")
		}
	}
}

func TestAnEngineThatCannotSaveIsLoadedTwiceOnlyOnce(t *testing.T) {
	engine, store := typedLlama(t, "dense-a.gguf", "--mmproj", enginetest.Model(t, "projector.gguf")), t.TempDir()
	engine.command[0] = enginetest.OlderLlamaCpp(t, "dense-a.gguf").Command[0]
	for _, restarts := range []int{1, 0} {
		s := engine.run(t, store)
		if got := strings.Count(s.output(), "starting the engine again"); got != restarts || slices.Contains(s.child(t, "--mmproj").Env, "LLAMA_ARG_CACHE_RAM=0") {
			t.Errorf("it was started again %d times, want %d, and with its own cache", got, restarts)
		}
		s.ask(t, 1, 10, 1)
		s.Stop(time.Minute)
	}
}

func TestRunKeepsARoutersKVAndEndsAsItsEngineDoes(t *testing.T) {
	models, store := t.TempDir(), t.TempDir()
	copyModel(t, "dense-a.gguf", filepath.Join(models, "tiny.gguf"))
	engine := typedLlama(t, "dense-a.gguf", "--models-dir", models)
	engine.command = append([]string{"env", "LLAMA_CACHE=" + t.TempDir()}, process.WithoutOptions(engine.command, func(flag string) bool { return flag == "-m" })...)
	s := engine.run(t, store)
	first := s.ask(t, 1, 600, 8)
	s.Stop(time.Minute)
	s = engine.run(t, store)
	s.hits(t, 1, first)
	s.ask(t, 2, 600, 8)
	s.child(t, "--models-dir").KillGroup()
	if <-s.Done(); s.Exit() != "signal: killed" {
		t.Errorf("the run ended with %s, want its engine's signal", s.Exit())
	}
}

func TestRunNamesTheCauseOfBadInput(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer taken.Close()
	llama, missingModel := enginetest.LlamaServer(t), typedLlama(t, "dense-a.gguf", "-m", "missing.gguf").command
	withoutMLX := []string{enginetest.Python(t), "-m", "mlx_lm.server", "--port", "0"}
	for want, command := range map[string][]string{
		"no command":                       nil,
		"install it":                       {"no-such-engine"},
		"starts no engine":                 {"sleep", "1"},
		"another --host or --port":         {llama, "--port", strconv.Itoa(taken.Addr().(*net.TCPAddr).Port)},
		"give a number":                    {llama, "--port", "eighty"},
		"engine has ended (exit status 1)": missingModel,
		"not being kept: mlx-lm is not":    withoutMLX,
	} {
		cmd := exec.Command(rigtest.Binary, slices.Concat([]string{"run", "--cache-dir", t.TempDir(), "--"}, command)...)
		if out, _ := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != 1 || !bytes.Contains(out, []byte(want)) {
			t.Errorf("%q gave %s, want exit status 1 and %q:\n%s", command, cmd.ProcessState, want, out)
		}
	}
	for _, flag := range []string{"--help", "--version"} {
		want, _ := exec.Command(llama, flag).Output()
		if got, err := exec.Command(rigtest.Binary, "run", llama, flag).Output(); err != nil || !bytes.Equal(got, want) {
			t.Errorf("%s gave %v and %.100q, want the engine's own output", flag, err, got)
		}
	}
}
