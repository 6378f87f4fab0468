//go:build e2e

package e2e

import (
	"fmt"
	"image/color"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	ps "github.com/shirou/gopsutil/v4/process"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench/rig/rigtest"
)

// ollamaServer is `ollama serve` with a home folder of its own, under `rekindle run` or bare.
type ollamaServer struct {
	t                  testing.TB
	url, home, program string
	command, env       []string
	api                *backend.Client
	process            *process.Process
}

func newOllama(t testing.TB, underRun bool, env ...string) *ollamaServer {
	port, err := process.FreePort()
	must(t, err)
	o := &ollamaServer{t: t, url: fmt.Sprintf("http://127.0.0.1:%d", port), home: t.TempDir(), program: enginetest.Tool(t, "ollama/bin/ollama")}
	o.env = append([]string{"HOME=" + o.home, "OLLAMA_HOST=" + o.url, "OLLAMA_MODELS=", "OLLAMA_NO_CLOUD=1", "OLLAMA_CONTEXT_LENGTH=4096", "LLAMA_ARG_THREADS=1"}, env...)
	if _, isTest := t.(*testing.T); isTest {
		o.env = append(o.env, "OLLAMA_FLASH_ATTENTION=0") // see exactSums
	}
	o.api, o.command = backend.NewClient(o.url, ""), []string{o.program, "serve"}
	if underRun {
		o.command = append([]string{rigtest.Binary, "run", "--cache-dir", o.cacheDir(), "--"}, o.command...)
	}
	o.start()
	t.Cleanup(func() {
		o.stop()
		o.api.Close()
		if log := o.log(); t.Failed() {
			t.Logf("the end of the log:\n%s", log[max(0, len(log)-6000):])
		}
	})
	return o
}

func (o *ollamaServer) cacheDir() string { return filepath.Join(o.home, "rekindle's cache") }

func (o *ollamaServer) log() string {
	log, _ := os.ReadFile(filepath.Join(o.home, "log"))
	return string(log)
}

func (o *ollamaServer) start() {
	var err error
	o.process, err = process.Start(process.Spec{Command: o.command, Env: o.env, LogPath: filepath.Join(o.home, "log")})
	must(o.t, err)
	until(o.t, func() bool {
		must(o.t, o.process.Err())
		_, err := o.api.Get(o.t.Context(), "/api/version")
		return err == nil
	})
}

// stop signals the one process, as a service manager does.
func (o *ollamaServer) stop() {
	if o.process.Err() == nil {
		running, _ := os.FindProcess(o.process.PID())
		must(o.t, running.Signal(syscall.SIGTERM))
		<-o.process.Done()
	}
}

// cli runs Ollama's own command.
func (o *ollamaServer) cli(args ...string) string {
	o.t.Helper()
	cmd := exec.CommandContext(o.t.Context(), o.program, args...)
	var complaint strings.Builder
	cmd.Env, cmd.Stderr = append(os.Environ(), o.env...), &complaint
	out, err := cmd.Output()
	if err != nil {
		o.t.Fatalf("ollama %v: %v\n%s", args, err, complaint.String())
	}
	return string(out)
}

// create makes a model of GGUF files, and more lines of its Modelfile.
func (o *ollamaServer) create(name string, lines ...string) {
	for i, line := range lines {
		if strings.HasSuffix(line, ".gguf") {
			lines[i] = fmt.Sprintf("FROM %q", enginetest.Model(o.t, line))
		}
	}
	path := filepath.Join(o.home, "Modelfile")
	must(o.t, os.WriteFile(path, []byte(strings.Join(append(lines, "PARAMETER temperature 0", "PARAMETER num_predict 8"), "\n")), 0o600))
	o.cli("create", name, "-f", path)
}

// ollamaReply has Ollama's own counts.
type ollamaReply struct {
	text                      string
	prompt, cached, generated int
}

func (o *ollamaServer) chat(model, text string, more ...object) ollamaReply {
	o.t.Helper()
	request := object{"model": model, "stream": false, "messages": []object{{"role": "system", "content": text}, {"role": "user", "content": "hi"}}}
	for _, fields := range more {
		maps.Copy(request, fields)
	}
	body, err := o.api.Post(o.t.Context(), "/api/chat", request)
	if err != nil {
		o.t.Error(backend.Unredacted(err))
	}
	f := gjson.GetManyBytes(body, "message.content", "prompt_eval_count", "prompt_eval_cached_count", "eval_count")
	return ollamaReply{f[0].Str, int(f[1].Int()), int(f[2].Int()), int(f[3].Int())}
}

func (o *ollamaServer) get(path string) gjson.Result {
	o.t.Helper()
	body, err := o.api.Get(o.t.Context(), path)
	must(o.t, err)
	return gjson.ParseBytes(body)
}

// runners counts the llama-servers that have a model of this Ollama, and whatever stands in front of them.
func (o *ollamaServer) runners() (n int) {
	commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range commands {
		if command, _ := os.ReadFile(path); strings.Contains(string(command), "--model\x00"+o.home) {
			n++
		}
	}
	return n
}

func (o *ollamaServer) awaitUnloaded() {
	until(o.t, func() bool { return o.runners() == 0 && o.get("/api/ps").Get("models.#").Int() == 0 })
}

func (o *ollamaServer) unload(models ...string) {
	for _, model := range models {
		o.cli("stop", model)
	}
	o.awaitUnloaded()
}

func (r ollamaReply) repeats(t testing.TB, after string, first ollamaReply) {
	t.Helper()
	if r.text != first.text || r.text == "" || r.prompt != first.prompt || r.cached < r.prompt-8 {
		t.Errorf("after %s: %+v; at first: %+v", after, r, first)
	}
}

func TestOllamaKeepsKVThroughAllThatUnloadsAModel(t *testing.T) {
	o := newOllama(t, true, "OLLAMA_MAX_LOADED_MODELS=1")
	o.create("dense", "dense-a.gguf")
	// With a template of its own, Ollama renders the prompt and sends llama-server a completion.
	o.create("team/hybrid:small", "hybrid.gguf", `TEMPLATE """{{ range .Messages }}{{ .Role }}: {{ .Content }} {{ end }}assistant:"""`)
	dense, hybrid := tinyText(1, 700), tinyText(2, 700)

	first := o.chat("dense", dense, object{"keep_alive": 0})
	if first.cached != 0 || first.prompt < 700 {
		t.Errorf("a new prompt: %+v", first)
	}
	o.awaitUnloaded()
	o.chat("dense", dense, object{"keep_alive": "200ms"}).repeats(t, "keep_alive 0", first)
	o.awaitUnloaded()
	o.chat("dense", dense).repeats(t, "an idle unload", first)

	other := o.chat("team/hybrid:small", hybrid)
	o.chat("dense", dense).repeats(t, "a swap", first)
	o.chat("dense", dense, object{"options": object{"num_ctx": 2048, "num_thread": 1}}).repeats(t, "a reload for other options", first)
	o.chat("team/hybrid:small", hybrid).repeats(t, "a swap of the hybrid", other)

	stats := o.get("/rekindle/stats")
	want := `[["team/hybrid:small","disk"],["dense:latest","disk"],["dense:latest","disk"],["team/hybrid:small","none"],["dense:latest","disk"],["dense:latest","disk"],["dense:latest","none"]]`
	if got := stats.Get("recent.#.[model,source]").Raw; got != want || stats.Get("recent.0.ttft_ms").Float() <= 0 {
		t.Errorf("the requests are recorded as %s, want each once, timed, as %s", got, want)
	}
	if trouble := stats.Get("cache.[errors,saves_dropped]").Raw; trouble != "[0,0]" {
		t.Errorf("errors and dropped saves: %s", trouble)
	}
	wantOutput(t, "model team/hybrid:small", "doctor", "--cache-dir", o.cacheDir())

	last := o.chat("team/hybrid:small", tinyText(3, 700))
	if o.stop(); o.runners() != 0 || o.process.Exit() != "exit status 0" {
		t.Errorf("rekindle run ended with %s, and left %d processes", o.process.Exit(), o.runners())
	}
	o.start()
	o.chat("team/hybrid:small", tinyText(3, 700)).repeats(t, "a restart", last)

	messages := []object{{"role": "user", "content": "hi"}}
	for api, body := range map[string]object{
		chatAPI:         {"messages": slices.Insert(slices.Clone(messages), 0, object{"role": "system", "content": dense})},
		messagesAPI:     {"system": dense, "messages": messages},
		"/v1/responses": {"instructions": dense, "input": "hi"},
	} {
		body["model"] = "dense"
		if got := post(t, o.url, api, body); textOf(got) != first.text || cachedOf(got) < first.prompt-8 {
			t.Errorf("%s: %s", api, got.Raw)
		}
	}
	proveUnstreamedTimings(t, o.url, "dense", tinyText)
	if out := o.cli("run", "dense", "hi"); strings.TrimSpace(out) == "" || !strings.Contains(o.cli("ps"), "dense:latest") {
		t.Errorf("ollama run printed %q", out)
	}
	if log := o.log(); strings.Contains(log, `"/health"`) || strings.Contains(log, `"/v1/models"`) {
		t.Error("rekindle's health checks fill Ollama's log")
	}
	// Ollama refuses this name, which a web page could have pointed at this machine.
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, o.url+"/api/tags", nil)
	must(t, err)
	req.Host = "rebound.example"
	resp, err := o.api.Do(req)
	must(t, err)
	if resp.Body.Close(); resp.StatusCode != http.StatusForbidden {
		t.Errorf("a request under a foreign name got %d", resp.StatusCode)
	}

	running, _ := os.FindProcess(o.process.PID())
	must(t, running.Kill())
	until(t, func() bool { return o.runners() == 0 })
}

func TestOllamaKeepsParallelSlotsImagesAndSeveralModels(t *testing.T) {
	o := newOllama(t, true, "OLLAMA_NUM_PARALLEL=2", "OLLAMA_MAX_LOADED_MODELS=2")
	o.create("text", "dense-b.gguf")
	o.create("vision", "dense-a.gguf", "projector.gguf", `TEMPLATE """{{ range .Messages }}{{ .Role }}: {{ .Content }} {{ end }}assistant:"""`)
	about := func(fill color.Color) ollamaReply {
		return o.chat("vision", "", object{"messages": []object{
			{"role": "system", "content": tinyText(9, 300)},
			{"role": "user", "content": tinyText(8, 30), "images": []string{picture(t, 160, fill)}},
		}})
	}
	askAll := func() (replies [4]ollamaReply) {
		var clients sync.WaitGroup
		for i := range 3 {
			clients.Go(func() { replies[i] = o.chat("text", tinyText(uint64(i), 500)) })
		}
		replies[3] = about(red)
		clients.Wait()
		return replies
	}
	first := askAll()
	if loaded := o.get("/api/ps").Get("models.#").Int(); loaded != 2 {
		t.Errorf("%d models are loaded", loaded)
	}
	o.unload("text", "vision")
	for i, again := range askAll() {
		again.repeats(t, "an unload", first[i])
	}
	o.unload("text", "vision")
	if got := about(blue); got.cached < 300 || got.cached > got.prompt-90 || got.text == first[3].text {
		t.Errorf("another image: %+v; the first: %+v", got, first[3])
	}
}

func TestOllamaKeepsOtherFamilies(t *testing.T) {
	o := newOllama(t, true)
	for _, model := range []string{"sliding", "qwen35", "two-tables"} {
		o.create(model, model+".gguf")
		first := o.chat(model, tinyText(1, 500))
		o.unload(model)
		o.chat(model, tinyText(1, 500)).repeats(t, "an unload of "+model, first)
		o.unload(model)
	}
}

func TestOllamaUnloadsAtOnceWhileNobodyHasTheStore(t *testing.T) {
	o := newOllama(t, true)
	o.create("dense", "dense-a.gguf")
	first := o.chat("dense", tinyText(1, 100))
	// With a file in its place, no other host can open the cache directory.
	must(t, os.Rename(o.cacheDir(), o.cacheDir()+" before"))
	must(t, os.WriteFile(o.cacheDir(), nil, 0o600))
	children, err := (&ps.Process{Pid: int32(o.process.PID())}).Children()
	must(t, err)
	for _, child := range children {
		if args, _ := child.CmdlineSlice(); slices.Contains(args, "--for-runs") {
			must(t, child.Kill())
		}
	}
	until(t, func() bool { return strings.Contains(o.log(), "the KV of dense:latest is not being kept") })
	o.chat("dense", tinyText(1, 100)).repeats(t, "the host's death", first)
	began := time.Now()
	if o.unload("dense"); time.Since(began) > 20*time.Second {
		t.Error("the engine was left to wait for a save that nobody could make")
	}
}

func TestRunNamesTheFixWhenOllamaIsRunningAlready(t *testing.T) {
	o := newOllama(t, false)
	_, err := runCommand(t, "run", "--cache-dir", o.cacheDir(), "--", "env", "OLLAMA_HOST="+o.url, o.program, "serve")
	if err == nil || !strings.Contains(err.Error(), "systemctl stop ollama") {
		t.Errorf("got %v", err)
	}
}

func TestOllamaKeepsASplitModel(t *testing.T) {
	o, shards := newOllama(t, true), t.TempDir()
	split := exec.Command(enginetest.Tool(t, "llamacpp/bin/llama-gguf-split"), "--split-max-tensors", "8", enginetest.Model(t, "dense-a.gguf"), filepath.Join(shards, "m"))
	must(t, split.Run())
	o.create("split", "FROM "+shards)
	first := o.chat("split", tinyText(1, 300))
	if !strings.Contains(o.log(), ".ollama-split-") {
		t.Error("Ollama did not load the model in shards")
	}
	wantOutput(t, "model split:latest", "doctor", "--cache-dir", o.cacheDir())
	o.unload("split")
	o.chat("split", tinyText(1, 300)).repeats(t, "an unload", first)
	otherwise := o.chat("split", tinyText(1, 300), object{"options": object{"num_batch": 16, "num_predict": 1}}) // which loads it anew
	if otherwise.cached < 300 {
		t.Errorf("with another batch size: %+v", otherwise)
	}
	if out := wantOutput(t, "model split:latest", "doctor", "--cache-dir", o.cacheDir()); strings.Contains(out, "rounds exactly") {
		t.Errorf("Ollama's engine is not fully known: %s", out)
	}
}

// Ollama shifts a full context, and the KV that it moves is approximate: none of that may come back.
func TestOllamaAnswersAsBareAfterAShiftedContext(t *testing.T) {
	long := object{"options": object{"num_predict": 200}, "keep_alive": 0}
	var replies [2][]ollamaReply
	for i, underRun := range []bool{false, true} {
		o := newOllama(t, underRun, "OLLAMA_CONTEXT_LENGTH=512")
		o.create("dense", "dense-a.gguf")
		for _, tokens := range []int{400, 400, 900} { // the last is cut to fit
			replies[i] = append(replies[i], o.chat("dense", tinyText(1, tokens), long))
			o.awaitUnloaded()
		}
		o.stop()
	}
	if first := replies[0][0]; first.prompt+first.generated <= 512 {
		t.Fatalf("the context never filled: %+v", first)
	}
	for i, bare := range replies[0] {
		if got := replies[1][i]; got.text != bare.text || got.prompt != bare.prompt {
			t.Errorf("request %d: %+v; bare: %+v", i, got, bare)
		}
	}
}
