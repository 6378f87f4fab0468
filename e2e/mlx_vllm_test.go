//go:build e2e

package e2e

import (
	"bytes"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

const batching = "--continuous-batching"

func bareVLLMMLX(t testing.TB, model string, flags ...string) backend.Config {
	// On a clean exit it saves its prompt cache under HOME.
	return withoutLauncher(enginetest.VLLMMLX(t, rigtest.Binary, model, flags...), "HOME="+t.TempDir(), enginetest.Tool(t, "vllm-mlx/bin/vllm-mlx"), "serve")
}

func TestVLLMMLXKeepsKVAndNeverAnswersFromTheWrongKV(t *testing.T) {
	for name, flags := range map[string][]string{"default": nil, "batching": {batching}} {
		t.Run(name, func(t *testing.T) {
			p := startPlugin(t, enginetest.VLLMMLX, "dense-a", flags...)
			provePlugin(t, p, func(t *testing.T) {
				t.Run("every API counts its cached tokens", func(t *testing.T) { proveCounts(t, p) })
				t.Run("the server's log has no question", func(t *testing.T) {
					logs, _ := filepath.Glob(filepath.Join(p.StoreDir, "engine-*.log"))
					text, err := os.ReadFile(logs[0])
					must(t, err)
					for seed := range uint64(4) { // of proveCounts
						if !bytes.Contains(text, []byte("[REQUEST]")) || bytes.Contains(text, []byte(tinyTokens(30+seed, 10))) {
							t.Errorf("the log lacks the requests, or quotes prompt %d", seed)
						}
					}
				})
				t.Run("the server's own route empties its memory", func(t *testing.T) {
					body := p.conversation(tinyTokens(40, 300), "hi")
					p.chat(t, body)
					engine := backend.NewClient(p.Backends[0].URL, "")
					status, err := engine.Get(t.Context(), "/v1/status")
					if err != nil || gjson.GetBytes(status, "cache.entry_count").Int() == 0 || gjson.GetBytes(status, "cache.max_memory_mb").Num == 0 {
						t.Errorf("the server's status shows no cache, or no bound to it: %s, %v", status, err)
					}
					callOK(t, http.MethodDelete, p.Backends[0].URL+"/v1/cache/prefix", nil)
					p.chat(t, body).expect(t, "warm", "disk")
				})
			})
		})
	}
}

// callOK returns the whole body of a successful reply.
func callOK(t *testing.T, method, url string, body fields) (string, http.Header) {
	t.Helper()
	text, err := json.Marshal(body)
	must(t, err)
	req, err := http.NewRequestWithContext(t.Context(), method, url, bytes.NewReader(text))
	must(t, err)
	req.Header.Set("Content-Type", "application/json")
	resp, err := http.DefaultClient.Do(req)
	must(t, err)
	defer resp.Body.Close()
	if text, err = io.ReadAll(resp.Body); err != nil || resp.StatusCode != http.StatusOK {
		t.Fatalf("status %d, %v: %s", resp.StatusCode, err, text)
	}
	return string(text), resp.Header
}

// proveCounts sends each API a prompt cold, then from the disk, and then streams it from memory.
func proveCounts(t *testing.T, p pluginRig) {
	for _, api := range []struct {
		path, cached string
		body         fields
	}{
		{"/v1/chat/completions", "usage.prompt_tokens_details.cached_tokens", fields{
			"messages": []fields{{"role": "user", "content": tinyTokens(30, 300)}}, "max_tokens": 4,
		}},
		{"/v1/completions", "usage.prompt_tokens_details.cached_tokens", fields{"prompt": tinyTokens(31, 300), "max_tokens": 4}},
		{"/v1/responses", "usage.input_tokens_details.cached_tokens", fields{"input": tinyTokens(32, 300), "max_output_tokens": 4}},
		{"/v1/messages", "usage.cache_read_input_tokens", fields{
			"messages": []fields{{"role": "user", "content": tinyTokens(33, 300)}}, "max_tokens": 4,
		}},
	} {
		maps.Copy(api.body, fields{"model": p.model, "temperature": 0})
		for _, step := range [][2]string{{"cold", "none"}, {"warm", "disk"}, {"prefix", "memory"}} {
			if api.body["stream"] = step[1] == "memory"; step[1] == "disk" {
				must(t, p.Forget(t.Context()))
			}
			if step[1] == "memory" && strings.HasSuffix(api.path, "completions") {
				api.body["stream_options"] = fields{"include_usage": true}
			}
			reply, header := callOK(t, http.MethodPost, p.URL+api.path, api.body)
			must(t, p.Settle(t.Context()))
			got, _ := p.stats(t).Find(header.Get("X-Request-Id"))
			told := int64(-1)
			for line := range strings.Lines(reply) {
				data := gjson.Parse(strings.TrimPrefix(line, "data: "))
				for _, count := range []gjson.Result{data.Get(api.cached), data.Get("response." + api.cached)} {
					if count.Exists() {
						told = count.Int()
					}
				}
			}
			want := got.PromptTokens - 1
			if step[1] == "none" {
				want = min(got.CachedTokens, 8) // the template's opening
			}
			if got.State != step[0] || got.Source != step[1] || got.PromptTokens < 300 || got.CachedTokens != want || int(told) != want {
				t.Errorf("%s, %v: the client was told of %d cached tokens, and the proxy has %+v", api.path, step, told, got)
			}
		}
	}
}

func TestVLLMMLXStoresQ4AndTakesItsAPIKey(t *testing.T) {
	p := pluginRig{model: enginetest.Model(t, "dense-a")}
	config := withDiskKV(enginetest.VLLMMLX(t, rigtest.Binary, p.model, "--api-key", "secret", "--lazy-load-model"), "q4")
	config.APIKey = "secret"
	p.Rig = start(t, rig.Options{Backends: []backend.Config{config}})
	proveQ4(t, p)
	must(t, p.Forget(t.Context()))
	_, err := postForReply(p.Backends[0].URL+"/rekindle/errand", nil, http.Header{"X-Rekindle-Ticket": {`{"id":"1","errand":"forget"}`}})
	if err == nil || !strings.Contains(err.Error(), "status 401") {
		t.Errorf("an errand without the key gave %v", err)
	}
}

func TestVLLMMLXAnswersAsItDoesWithoutThePluginAndDoctorNamesTheLauncher(t *testing.T) {
	bare := pluginRig{model: enginetest.Model(t, "hybrid")}
	bare.Rig = start(t, rig.Options{Backends: []backend.Config{bareVLLMMLX(t, bare.model, batching)}})
	body := bare.conversation(tinyTokens(1, 300), tinyTokens(2, 100), fields{"repetition_penalty": 5})
	want := bare.chat(t, body)
	out, err := exec.Command(rigtest.Binary, "doctor", "--config", bare.ConfigPath).CombinedOutput()
	if err == nil || !bytes.Contains(out, []byte("rekindle engine vllm-mlx")) {
		t.Errorf("doctor gave %v: %s", err, out)
	}
	bare.Kill()

	p := pluginRig{model: bare.model}
	p.Rig = start(t, rig.Options{Backends: []backend.Config{enginetest.VLLMMLX(t, rigtest.Binary, p.model, batching)}})
	p.chat(t, body).expect(t, "cold", "none").sameAs(t, want)
	must(t, p.Forget(t.Context()))
	p.chat(t, body).expect(t, "warm", "disk").sameAs(t, want)
}

func TestVLLMMLXKeepsSaltsApartOnAModelThatThePluginDeclinesAndDoctorSaysWhy(t *testing.T) {
	p := startPlugin(t, enginetest.VLLMMLX, "multimodal", batching)
	var first pluginReply
	for i, step := range []struct {
		salt string
		hits int64 // in the server's own cache, so far
	}{{"a", 0}, {"a", 1}, {"b", 1}, {"", 1}, {"", 2}, {"b", 3}} {
		got := p.chat(t, p.conversation(tinyTokens(1, 200), "hi", fields{"cache_salt": step.salt}))
		if i == 0 {
			first = got
		}
		got.sameAs(t, first)
		stats, _ := callOK(t, http.MethodGet, p.Backends[0].URL+"/v1/cache/stats", nil)
		if hits := gjson.Get(stats, "engine_cache.prefix_cache.hits"); !hits.Exists() || hits.Int() != step.hits {
			t.Fatalf("after request %d, want %d hits in %s", i, step.hits, stats)
		}
	}
	out, err := exec.Command(rigtest.Binary, "doctor", "--config", p.ConfigPath).CombinedOutput()
	if err == nil || !bytes.Contains(out, []byte("remove "+batching)) {
		t.Errorf("doctor gave %v: %s", err, out)
	}
}

func TestVLLMMLXKeepsABoundedCacheAcrossAnIdleUnload(t *testing.T) {
	p := startPlugin(t, enginetest.VLLMMLX, "dense-a", batching, "--max-kv-size", "128", "--auto-unload-idle-seconds", "1")
	body := p.conversation(tinyTokens(1, 400), tinyTokens(2, 100))
	want := p.chat(t, body)
	until(t, func() bool {
		health, _ := callOK(t, http.MethodGet, p.Backends[0].URL+"/health", nil)
		return gjson.Get(health, "residency_state").Str == "unloaded"
	})
	p.chat(t, body).expect(t, "warm", "disk").sameAs(t, want)
	wantNoCacheTrouble(t, p.Rig)
}

func TestVLLMMLXKeepsEachOfSeveralModelsApart(t *testing.T) {
	models := filepath.Join(t.TempDir(), "models.yaml")
	text, err := json.Marshal(fields{"manager": fields{"memory_budget_gb": 4}, "models": []fields{
		{"name": "a", "path": enginetest.Model(t, "dense-a")},
		{"name": "b", "path": enginetest.Model(t, "dense-b"), "continuous_batching": true},
	}})
	must(t, err)
	must(t, os.WriteFile(models, text, 0o600))
	p := pluginRig{Rig: start(t, rig.Options{Backends: []backend.Config{enginetest.VLLMMLX(t, rigtest.Binary, "--models-config="+models)}})}
	ask := func(model string) pluginReply {
		return p.chat(t, p.conversation(tinyTokens(1, 300), "hi", fields{"model": model}))
	}
	a, b := ask("a").expect(t, "cold", "none"), ask("b").expect(t, "cold", "none")
	must(t, p.Forget(t.Context()))
	ask("a").expect(t, "warm", "disk").sameAs(t, a)
	ask("b").expect(t, "warm", "disk").sameAs(t, b)
}
