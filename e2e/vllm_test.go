//go:build e2e

package e2e

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

func TestVLLMKeepsKVAndNeverAnswersFromTheWrongKV(t *testing.T) {
	// Prefill goes in chunks, and the pool is too small for four long requests.
	p := startPlugin(t, withEnv(inOneProcess, "VLLM_SERVER_DEV_MODE=1"), "dense-a", "--max-num-batched-tokens", "512", "--num-gpu-blocks-override", "150")
	provePlugin(t, p, func(t *testing.T) {
		t.Run("the dashboard shows its hits and failures", func(t *testing.T) { proveDashboard(t, p) })
		t.Run("those concurrent requests were preempted", func(t *testing.T) {
			if !p.counts(t, "vllm:num_preemptions_total") {
				t.Error("vLLM counts no preemption")
			}
		})
		t.Run("KV comes back after sleep, and never for other weights", func(t *testing.T) { proveSleepAndReload(t, p) })
		for path, body := range map[string]fields{
			"/v1/responses": {"input": tinyTokens(20, 600), "max_output_tokens": 8},
			"/v1/messages":  {"messages": []fields{{"role": "user", "content": tinyTokens(21, 600)}}, "max_tokens": 8},
		} {
			t.Run(path+" carries the ticket and the salt", func(t *testing.T) {
				body["model"], body["temperature"], body["cache_salt"] = p.model, 0, "a"
				want := p.send(t, path, body).expect(t, "cold", "none")
				must(t, p.Forget(t.Context()))
				p.send(t, path, body).expect(t, "warm", "disk").sameAs(t, want)
				body["cache_salt"] = "b"
				p.send(t, path, body).expect(t, "cold", "none")
			})
		}
	})
}

// proveSleepAndReload uses vLLM's development routes. On a CPU, sleep empties the prefix cache and frees no memory.
func proveSleepAndReload(t *testing.T, p pluginRig) {
	engine := backend.NewClient(p.Backends[0].URL, "")
	defer engine.Close()
	tell := func(path, body string) {
		t.Helper()
		_, err := engine.Post(t.Context(), path, []byte(body))
		must(t, err)
	}
	reload := func(folder string) {
		t.Helper()
		tell("/collective_rpc", fmt.Sprintf(`{"method": "reload_weights", "kwargs": {"weights_path": %q}}`, folder))
	}
	body := p.conversation(tinyTokens(22, 600), "hi", withLogprobs)
	want := p.chat(t, body).expect(t, "cold", "none")
	wantFromDisk := func() {
		t.Helper()
		p.wantFromDisk(t, survivor{body: body, memory: pluginReply{text: want.text, logprobs: want.logprobs, cached: want.prompt - 32}})
	}
	tell("/sleep?level=1", "{}")
	tell("/wake_up", "{}")
	wantFromDisk()

	p.chat(t, body) // so that vLLM has the old KV in memory too
	reload(enginetest.Model(t, "dense-b"))
	if got := p.chat(t, body); got.cached != 0 || got.text == want.text {
		t.Errorf("other weights got %+v, want another reply with no cached token", got)
	}
	tell("/sleep?level=2", "{}")
	tell("/wake_up", "{}")
	reload(p.model)
	wantFromDisk()
}

func TestVLLMRestoresEachTensorParallelRanksOwnShare(t *testing.T) {
	p := startPlugin(t, enginetest.VLLM, "dense-a", "--tensor-parallel-size", "2")
	body := p.conversation(tinyTokens(1, 600), "hi")
	want := p.chat(t, body).expect(t, "cold", "none")
	must(t, p.Forget(t.Context()))
	p.unshared(t, p.conversation(tinyTokens(2, 600), "hi"))
	p.chat(t, body).expect(t, "warm", "disk").sameAs(t, want)
}

func TestVLLMRunsADeclinedModelBareAndEveryReportSaysWhy(t *testing.T) {
	p := startPlugin(t, startedByHand, "dense-a", "--load-format", "dummy")
	p.wantNoRequestYet(t)
	body := p.conversation(tinyTokens(1, 600), "hi", fields{"cache_salt": "a", "logit_bias": fields{"500": 100}})
	p.chat(t, body).expect(t, "cold", "none")
	p.chat(t, body).expect(t, "prefix", "memory")
	if log := p.engineLog(t); strings.Contains(log, "RekindleConnector") || strings.Contains(log, "kv_transfer_params") {
		t.Errorf("vLLM got a connector or a ticket:\n%s", log)
	}
	const why = "--load-format"
	if got := gjson.GetBytes(p.stats(t).Raw, "backends.0.not_saving").Str; !strings.Contains(got, why) {
		t.Errorf("/stats gives the reason %q", got)
	}
	for _, command := range [][]string{{"doctor", "--config", p.ConfigPath}, {"stats", "--url", p.URL}} {
		out, err := exec.Command(rigtest.Binary, command...).CombinedOutput()
		if (err != nil) != (command[0] == "doctor") || !bytes.Contains(out, []byte("othing is saved")) || !bytes.Contains(out, []byte(why)) {
			t.Errorf("%s gave %v: %s", command[0], err, out)
		}
	}
	browser := openBrowser(t)
	browser.do(chromedp.Navigate(p.URL))
	browser.sees("#notices", "Nothing is saved", why)
	browser.sees("#backends", "Nothing is saved")
}

var released = flag.String("released", "", "an earlier release's rekindle `executable`, for the test of an upgrade on vLLM")

func TestVLLMKeepsItsKVThroughAnUpgrade(t *testing.T) {
	if *released == "" {
		t.Skip("it needs -released")
	}
	p := pluginRig{model: enginetest.Model(t, "dense-a")}
	var err error
	p.Rig, err = rig.Start(t.Context(), rig.Options{Binary: *released, Backends: []backend.Config{inOneProcess(t, *released, p.model)}})
	must(t, err)
	t.Cleanup(func() { must(t, p.Close()) })
	saved := func(seed uint64, more ...fields) survivor {
		body := with(p.conversation(tinyTokens(seed, 600), "hi", withLogprobs), more...)
		return p.survivor(t, "", body, p.chat(t, body).expect(t, "cold", "none").prompt-32)
	}
	survivors := []survivor{saved(1), saved(2, fields{"cache_salt": "a"})}

	t.Run("the released plugin saves and loads through the new proxy", func(t *testing.T) {
		engine := p.Engines()[0].PID
		p.KillProxy()
		p.Binary = rigtest.Binary
		must(t, p.Launch(t.Context()))
		survivors = append(survivors, saved(3))
		must(t, p.Forget(t.Context()))
		for _, s := range survivors {
			p.wantFromDisk(t, s)
		}
		if p.Engines()[0].PID != engine {
			t.Error("the engine was started anew")
		}
		wantNoCacheTrouble(t, p.Rig)
	})
	t.Run("the new plugin loads what the released one saved", func(t *testing.T) {
		p.Kill()
		p.Backends[0].Command[slices.Index(p.Backends[0].Command, *released)] = rigtest.Binary
		must(t, p.Launch(t.Context()))
		for _, s := range survivors {
			p.wantFromDisk(t, s)
		}
		wantNoCacheTrouble(t, p.Rig)
	})
}

type engineConfig = func(t testing.TB, rekindle, model string, flags ...string) backend.Config

// withEnv runs an engine under env with these arguments.
func withEnv(engine engineConfig, arguments ...string) engineConfig {
	return func(t testing.TB, rekindle, model string, flags ...string) backend.Config {
		config := engine(t, rekindle, model, flags...)
		config.Command = slices.Concat([]string{"env"}, arguments, config.Command)
		return config
	}
}

var (
	// inOneProcess has vLLM run a lone worker within its scheduler's process, as it does on one GPU.
	// That starts sooner, and so does the first request for logprobs if nothing is compiled for it.
	inOneProcess = withEnv(enginetest.VLLM, "VLLM_ENABLE_V1_MULTIPROCESSING=0", "TORCH_COMPILE_DISABLE=1")
	// startedByHand keeps from the engine the URL that the proxy knows it by.
	startedByHand = withEnv(inOneProcess, "-u", "REKINDLE_BACKEND")
)

// counts reports whether one of vLLM's counters is above 0.
func (p pluginRig) counts(t testing.TB, metric string) bool {
	t.Helper()
	client := backend.NewClient(p.Backends[0].URL, "")
	defer client.Close()
	metrics, err := client.Get(t.Context(), "/metrics")
	must(t, err)
	if !bytes.Contains(metrics, []byte(metric)) {
		t.Errorf("vLLM has no counter %s", metric)
	}
	return regexp.MustCompile(`(?m)^` + metric + `\S* [1-9]`).Match(metrics)
}

func (p pluginRig) wantNoRequestYet(t testing.TB) {
	t.Helper()
	if p.counts(t, "vllm:prompt_tokens_total") {
		t.Error("attaching sent the engine a prompt")
	}
}

func (p pluginRig) engineLog(t testing.TB) string {
	t.Helper()
	files, _ := filepath.Glob(filepath.Join(p.StoreDir, "*.log"))
	if len(files) != 1 {
		t.Fatalf("the engine's logs are %v", files)
	}
	text, err := os.ReadFile(files[0])
	must(t, err)
	return string(text)
}
