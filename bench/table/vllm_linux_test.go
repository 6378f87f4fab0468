//go:build e2e

package table_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	openai "github.com/sashabaranov/go-openai"
	"golang.org/x/sys/unix"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig/rigtest"
	"rekindle/bench/table"
)

// lmcacheChunk is the unit in which LMCache stores tokens.
const lmcacheChunk = 256

// vllmField is the same vLLM with rekindle, which comes first, with LMCache, and with its own example connector.
func vllmField(b *testing.B) []*contender {
	// The example connector saves only a prompt's first step, so a step must hold the longest.
	flags := []string{"--served-model-name", "m", "--max-model-len", "17408", "--max-num-batched-tokens", "17408", "--enable-prompt-tokens-details"}
	device, env := "gpu", []string{"env", "VLLM_HOST_IP=127.0.0.1", "VLLM_NO_USAGE_STATS=1"}
	python, model := os.Getenv("VLLM_PYTHON"), os.Getenv("VLLM_MODEL")
	if onGPU() {
		flags = append(flags, "--host", "127.0.0.1")
	} else {
		device, python, model = "cpu", enginetest.Tool(b, "vllm/bin/python"), enginetest.Model(b, "thin")
		env = slices.Concat(env, enginetest.VLLMEnv, []string{"VLLM_CPU_KVCACHE_SPACE=2", "VLLM_ENABLE_V1_MULTIPROCESSING=0", "TORCH_COMPILE_DISABLE=1"})
		flags = slices.Concat(enginetest.VLLMFlags, flags)
	}
	config := func(launcher []string, more ...string) backend.Config {
		return backend.Config{
			URL: "http://127.0.0.1:8000", Kind: "auto", // the rig moves it to a free port
			Command: slices.Concat(env, launcher, []string{model, "--port", "8000"}, flags, more),
		}
	}
	ours := newContender(b, "rekindle", config([]string{rigtest.Binary, "engine", "vllm", "--python", python, "--"}))

	chunks, port := b.TempDir(), freePort(b)
	b.Cleanup(func() { _ = os.Remove("/dev/shm/lmcache_l1_pool_rekindle_" + port) }) // there is none on a GPU
	lmcache := withoutRekindle(b, "LMCache, disk tier", config([]string{rivalScript(b, "lmcache"), device, chunks, port, freePort(b)}))
	lmcache.slotDir = chunks

	files := b.TempDir()
	connector, err := json.Marshal(object{
		"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": object{"shared_storage_path": files},
	})
	must(b, err)
	example := withoutRekindle(b, "vLLM's example connector",
		config([]string{python, "-m", "vllm.entrypoints.cli.main", "serve"}, "--kv-transfer-config", string(connector)))
	example.slotDir = files
	return []*contender{ours, lmcache, example}
}

// BenchmarkTableVLLM has one restart serve every context, since the engine takes long to start. The prompts share nothing.
func BenchmarkTableVLLM(b *testing.B) {
	contexts, rounds, field := tableContexts(b), table.Rounds(b, 3), vllmField(b)
	ours, requests := field[0], make([]openai.ChatCompletionRequest, len(contexts))
	for i, context := range contexts {
		// With its template the prompt ends a few tokens into a new chunk, so that all have the same left to compute.
		requests[i] = bench.Question("m", rigtest.TinyText(uint64(i), context-10), 4)
	}
	// On a CPU they start and prefill together, which saves minutes. A GPU has room for one at a time.
	together, prewarmed := len(field), min(4, len(requests))
	if onGPU() {
		together, prewarmed = 1, 1
	}
	running := func(round int, work func(group []*contender)) {
		for group := range slices.Chunk(inTurn(round, field...), together) {
			atOnce(b, group, func(c *contender) error { return c.Launch(b.Context()) })
			unix.Sync()
			work(group)
			for _, c := range group {
				c.Kill()
			}
		}
	}

	memoryHits := map[*contender][]bench.Reply{}
	running(0, func(group []*contender) {
		atOnce(b, group, func(c *contender) error {
			for _, request := range requests {
				if _, err := c.client.Chat(b.Context(), request); err != nil {
					return err
				}
			}
			return nil
		})
		for _, c := range group {
			for _, request := range requests {
				memoryHits[c] = append(memoryHits[c], c.ask(b, request))
			}
			if c != ours {
				awaitLastWrite(b, c.slotDir)
			}
		}
	})

	ttft := make([]map[*contender]rigtest.Timings, len(requests))
	for i := range ttft {
		ttft[i] = map[*contender]rigtest.Timings{}
	}
	for round := range rounds {
		running(round, func(group []*contender) {
			for i, request := range requests {
				for _, c := range group {
					table.TouchMemory(b, 1<<30)
					reply, want := c.ask(b, request), memoryHits[c][i]
					fmt.Printf("Round %d, %s: %.0f ms, with %d of %d tokens cached\n", round+1, c.name, bench.Millis(reply.TTFT), reply.CachedTokens, reply.PromptTokens)
					// A bad trial fails the benchmark and costs its row, but the other rows took minutes and are kept.
					if reply.CachedTokens < (want.PromptTokens-1)/lmcacheChunk*lmcacheChunk || reply.Text != want.Text {
						b.Errorf("%s gave %+v, but its memory hit was %+v", c.name, reply, want)
						continue
					}
					ttft[i][c] = append(ttft[i][c], bench.Millis(reply.TTFT))
				}
			}
		})
	}
	for _, rival := range field[1:] {
		for i, context := range contexts {
			if len(ttft[i][ours]) < rounds || len(ttft[i][rival]) < rounds {
				continue
			}
			table.Add(b, table.Row{
				What: "Restart TTFT, vLLM, " + bench.ContextLabel(context), Beside: rival.name, Unit: "ms", Ours: ttft[i][ours], Theirs: ttft[i][rival],
			})
		}
	}
	// Prewarming takes the latest few prompts, up to 2 GiB.
	measurePrewarmed(b, "vLLM", ours.Rig, ours.client, rounds, requests[len(requests)-prewarmed:]...)
}

func atOnce[T fmt.Stringer](b *testing.B, group []T, work func(T) error) {
	failures := make([]error, len(group))
	var working sync.WaitGroup
	for i, c := range group {
		working.Go(func() {
			if err := work(c); err != nil {
				failures[i] = fmt.Errorf("%s: %w", c, err)
			}
		})
	}
	working.Wait()
	must(b, errors.Join(failures...))
}

// awaitLastWrite waits until nothing in a folder has changed for two seconds: a rival does not say when it has saved.
func awaitLastWrite(b *testing.B, dir string) {
	rigtest.Until(b, func() bool {
		quiet := true
		_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error { // the callback never fails
			quiet = quiet && err == nil && time.Since(info.ModTime()) > 2*time.Second
			return nil
		})
		return quiet
	})
}
