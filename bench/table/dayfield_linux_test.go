//go:build e2e

package table_test

// This file has the day's contenders: their settings, and what each event is for them.

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/day"
	"rekindle/bench/rig/rigtest"
)

type dayEngine struct {
	name string
	// field has rekindle first. models is the folder that bench/day/setup/models.sh wrote.
	field func(b *testing.B, models, model string) []*dayServer
	// tokens has the engine tokenize an exchange.
	tokens func(b *testing.B, s *dayServer, e day.Exchange) (prompt, reply []int32)
	// startsSlowly has all contenders start at the same time, and not each just before its turn.
	startsSlowly bool
}

var (
	llamaCppDay = dayEngine{name: "llama.cpp", field: llamaCppDayField, tokens: func(b *testing.B, s *dayServer, e day.Exchange) (prompt, reply []int32) {
		rendered, err := s.api.Post(b.Context(), "/apply-template", e.Chat)
		must(b, err)
		return s.tokenize(b, object{"content": gjson.GetBytes(rendered, "prompt").Str}), s.tokenize(b, object{"content": e.Generated()})
	}}
	vllmDay = dayEngine{name: "vLLM", field: vllmDayField, startsSlowly: true, tokens: func(b *testing.B, s *dayServer, e day.Exchange) (prompt, reply []int32) {
		return s.tokenize(b, e.Chat), s.tokenize(b, object{"prompt": e.Generated()})
	}}
)

func (s *dayServer) tokenize(b *testing.B, request any) (tokens []int32) {
	body, err := s.api.Post(b.Context(), "/tokenize", request)
	must(b, err)
	must(b, json.Unmarshal([]byte(gjson.GetBytes(body, "tokens").Raw), &tokens))
	return tokens
}

func modelAfter(event day.Event) string {
	if event == day.SwapAway {
		return "other"
	}
	return "main"
}

// isRestart tells the events that a user makes from those that a waiting request meets.
func isRestart(event day.Event) bool {
	return event == day.Morning || event == day.Restart || event == day.Upgrade
}

func (s *dayServer) underRun(command []string) []string {
	return append([]string{rigtest.Binary, "run", "--cache-dir", s.store(), "--"}, command...)
}

// llamaCppDayField stops llama-server and starts it again at every event, as a swapping proxy does.
func llamaCppDayField(b *testing.B, models, model string) []*dayServer {
	files := map[string]string{"main": filepath.Join(models, model+".gguf"), "other": filepath.Join(models, "other.gguf")}
	contender := func(key, name string, front func(s *dayServer, engine []string) []string) *dayServer {
		s, server := newDayServer(b, key, name), enginetest.Tool(b, "llamacpp/bin/llama-server")
		s.counter = regexp.MustCompile(`\nllamacpp:prompt_tokens_total (\S+)`)
		s.meet = func(ctx context.Context, event day.Event) error {
			if event == day.Upgrade {
				server = enginetest.LlamaServer(b)
			}
			s.model = modelAfter(event)
			engine := []string{server, "-m", files[s.model], "--alias", s.model, "-c", fmt.Sprint(day.Context), "-np", "1", "--metrics"}
			err := s.restart(ctx, "/health", front(s, append(engine, strings.Fields(os.Getenv("ENGINE_FLAGS"))...)))
			pauseAfter(event)
			return err
		}
		return s
	}
	return []*dayServer{
		contender("rekindle", "rekindle", func(s *dayServer, engine []string) []string { return s.underRun(append(engine, "--port", s.port)) }),
		contender("hearth", "hearth", func(s *dayServer, engine []string) []string {
			port := freePort(b)
			hearth := []string{rivalScript(b, "hearth"), s.port, "http://127.0.0.1:" + port, s.store()}
			return slices.Concat(hearth, engine, []string{"--port", port, "--slot-save-path", s.store(), "-np", "1"})
		}),
		contender("bare", "bare llama.cpp", func(s *dayServer, engine []string) []string { return append(engine, "--port", s.port) }),
		bareOllama(b, files),
	}
}

func pauseAfter(event day.Event) {
	if isRestart(event) {
		time.Sleep(day.UserPause)
	}
}

// bareOllama swaps and unloads by itself. It has one version here, so its upgrade is a restart.
func bareOllama(b *testing.B, files map[string]string) *dayServer {
	s, program := newDayServer(b, "ollama", "bare Ollama"), enginetest.Tool(b, "ollama/bin/ollama")
	env := []string{
		"HOME=" + s.dir, "OLLAMA_HOST=127.0.0.1:" + s.port, "OLLAMA_MODELS=", "OLLAMA_NO_CLOUD=1",
		"OLLAMA_MAX_LOADED_MODELS=1", "OLLAMA_KEEP_ALIVE=-1", fmt.Sprint("OLLAMA_CONTEXT_LENGTH=", day.Context),
	}
	create := func(ctx context.Context, name string) error {
		path := filepath.Join(s.dir, "Modelfile")
		if err := os.WriteFile(path, fmt.Appendf(nil, "FROM %q", files[name]), 0o600); err != nil {
			return err
		}
		cmd := exec.CommandContext(ctx, program, "create", name, "-f", path)
		cmd.Env = append(os.Environ(), env...)
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("ollama create: %w\n%s", err, out)
		}
		return nil
	}
	s.meet = func(ctx context.Context, event day.Event) (err error) {
		s.model = modelAfter(event)
		if isRestart(event) {
			err = s.restart(ctx, "/api/version", []string{program, "serve"}, env...)
		}
		if err == nil && (event == day.Morning || event == day.SwapAway) {
			err = create(ctx, s.model)
		}
		if err == nil && event == day.Unload {
			if _, err = s.api.Post(ctx, "/api/generate", object{"model": s.model, "keep_alive": 0}); err == nil {
				err = s.await(ctx, 10*time.Millisecond, func() bool {
					loaded, err := s.api.Get(ctx, "/api/ps")
					return err == nil && gjson.GetBytes(loaded, "models.#").Int() == 0
				})
			}
		}
		if err == nil {
			_, err = s.api.Post(ctx, "/api/generate", object{"model": s.model}) // with no prompt, this only loads
		}
		pauseAfter(event)
		return err
	}
	return s
}

// vllmDayField has one version, so its upgrade is a restart. vLLM makes room for another model by sleeping, which frees
// nothing on a CPU. So a swap and an unload empty its prefix cache, as sleep does, and it answers for the other model too.
func vllmDayField(b *testing.B, models, model string) []*dayServer {
	python := enginetest.Tool(b, "vllm/bin/python")
	block, lmcacheFlags := "32", ""
	if model == "hybrid" { // a block must hold a layer's state, and LMCache's chunk whole blocks
		block, lmcacheFlags = "384", "--chunk-size 384 --separate-object-groups"
	}
	env := append(slices.Clone(enginetest.VLLMEnv), "OMP_NUM_THREADS=2", "VLLM_ENABLE_V1_MULTIPROCESSING=0", "TORCH_COMPILE_DISABLE=1", "VLLM_SERVER_DEV_MODE=1")
	contender := func(key, name string, front func(s *dayServer, arguments []string) []string) *dayServer {
		s := newDayServer(b, key, name)
		s.counter = regexp.MustCompile(`\nvllm:prompt_tokens_by_source_total\{[^}]*source="local_compute"[^}]*\} (\S+)`)
		arguments := []string{
			filepath.Join(models, model), "--served-model-name", s.model, "--host", "127.0.0.1", "--port", s.port,
			"--enforce-eager", "--max-model-len", fmt.Sprint(day.Context), "--enable-prefix-caching", "--enable-prompt-tokens-details",
			"--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--block-size", block,
		}
		s.meet = func(ctx context.Context, event day.Event) error {
			if !isRestart(event) {
				return s.await(ctx, 100*time.Millisecond, func() bool {
					answer, _ := s.api.Post(ctx, "/reset_prefix_cache", object{}) // it refuses while a save holds blocks
					return gjson.GetBytes(answer, "success").Bool()
				})
			}
			if err := s.restart(ctx, "/health", front(s, arguments), env...); err != nil {
				return err
			}
			// rekindle probes a new engine, so all have had a first request before the clock starts.
			if _, err := s.player.Client.Chat(ctx, bench.Question(s.model, "Hello.", 2)); err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
			return s.settle(ctx)
		}
		return s
	}
	serve := []string{python, "-m", "vllm.entrypoints.cli.main", "serve"}
	lmcachePort := freePort(b)
	b.Cleanup(func() { _ = os.Remove("/dev/shm/lmcache_l1_pool_rekindle_" + lmcachePort) }) // a clean stop removes it
	return []*dayServer{
		contender("rekindle", "rekindle", func(s *dayServer, arguments []string) []string { return s.underRun(slices.Concat(serve, arguments)) }),
		contender("lmcache", "LMCache", func(s *dayServer, arguments []string) []string {
			return append([]string{"env", "SERVER_FLAGS=" + lmcacheFlags, rivalScript(b, "lmcache"), "cpu", s.store(), lmcachePort, freePort(b)}, arguments...)
		}),
		contender("bare", "bare vLLM", func(_ *dayServer, arguments []string) []string { return slices.Concat(serve, arguments) }),
	}
}
