//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench"
	"rekindle/bench/rig"
)

// These benchmarks set a plugin's restore beside its engine's own from plain
// files. On both sides the engine keeps running, with the prompt out of its memory.

const peerTrials = 5

type byPageCache struct{ cold, warm timings }

func BenchmarkVLLMPeer(b *testing.B) {
	model := enginetest.Model(b, "smollm2-135m")
	restores, _ := timeRestores(b, enginetest.VLLM(b, binary, model), model)
	compareWithPeer(b, restores, timeExampleConnector(b, model))
}

// mlx_lm.server cannot restore from a file, so its side is a load of the library's cache file plus a memory hit.
func BenchmarkMLXPeer(b *testing.B) {
	model := enginetest.Model(b, "smollm2-135m-f32")
	restores, hits := timeRestores(b, enginetest.MLX(b, binary, model), model)
	out, err := exec.Command(enginetest.Tool(b, "mlx/bin/python"), "../../../backend/mlx/tests/peer.py", model, fmt.Sprint(pluginBenchContext)).Output()
	must(b, err)
	var loads struct{ Cold, Warm []float64 }
	must(b, json.Unmarshal(out, &loads))
	var own byPageCache
	for i, hit := range hits {
		own.cold, own.warm = append(own.cold, loads.Cold[i]+hit), append(own.warm, loads.Warm[i]+hit)
	}
	fmt.Printf("       %s: its file loads in %v cold, and %v warm\n", b.Name(), timings(loads.Cold), timings(loads.Warm))
	compareWithPeer(b, restores, own)
}

func compareWithPeer(b *testing.B, through, own byPageCache) {
	fmt.Printf("       %s: warm page cache: %v, the engine's own %v\n", b.Name(), through.warm, own.warm)
	ratio := through.cold.median() / own.cold.median()
	target(b, ratio <= 1.2, "cold page cache: %v, the engine's own %v: %.2f times; target 1.2", through.cold, own.cold, ratio)
	b.ReportMetric(ratio, "restore/own-cold")
}

func timeRestores(b *testing.B, config backend.Config, model string) (restores byPageCache, hits timings) {
	r := start(b, rig.Options{Backends: []backend.Config{config}})
	defer r.Kill()
	client := bench.NewClient(r.URL, "")
	client.IgnoreEOS = true
	defer client.Close()
	sizer, err := bench.NewSizer(b.Context(), client, model)
	must(b, err)
	ask := func(source string) bench.Reply {
		reply, record := askSettled(b, r, client, bench.Question(model, sizer.Prompt(1, pluginBenchContext-8), 8))
		if source != "" && record.Source != source {
			b.Fatalf("want a hit from %s, got %+v", source, record)
		}
		return reply
	}
	ask("")
	for range peerTrials {
		must(b, r.Forget(b.Context()))
		r.KillProxy() // mapped pages cannot be dropped
		dropPages(b, r.StoreDir)
		must(b, r.Launch(b.Context()))
		dropPages(b, r.StoreDir)
		restores.cold.add(ask("disk"))
		must(b, r.Forget(b.Context()))
		restores.warm.add(ask("disk"))
		hits.add(ask("memory"))
	}
	return restores, hits
}

// timeExampleConnector times vLLM's own disk connector. With no prefix cache, every repeat is a load.
func timeExampleConnector(b *testing.B, model string) (loads byPageCache) {
	files := b.TempDir()
	port, err := process.FreePort()
	must(b, err)
	connector, err := json.Marshal(fields{
		"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": fields{"shared_storage_path": files},
	})
	must(b, err)
	engine, err := process.Start(process.Spec{
		Command: slices.Concat([]string{enginetest.Tool(b, "vllm/bin/vllm"), "serve", model}, enginetest.VLLMFlags, []string{
			"--port", fmt.Sprint(port), "--kv-transfer-config", string(connector), "--no-enable-prefix-caching",
			"--enable-prompt-tokens-details", "--max-num-batched-tokens", "4608", // it saves only a prompt's first chunk
		}),
		Env: enginetest.VLLMEnv, LogPath: filepath.Join(b.TempDir(), "engine.log"),
	})
	must(b, err)
	defer engine.Kill()
	client := bench.NewClient(fmt.Sprint("http://127.0.0.1:", port), "")
	client.IgnoreEOS = true
	defer client.Close()
	for _, err := client.Models(b.Context()); err != nil; _, err = client.Models(b.Context()) {
		must(b, engine.Err())
		time.Sleep(time.Second)
	}
	sizer, err := bench.NewSizer(b.Context(), client, model)
	must(b, err)
	ask := func() bench.Reply {
		reply, err := client.Chat(b.Context(), bench.Question(model, sizer.Prompt(1, pluginBenchContext-8), 8))
		must(b, err)
		return reply
	}
	ask()
	for range peerTrials {
		dropPages(b, files)
		for _, into := range []*timings{&loads.cold, &loads.warm} {
			reply := ask()
			if into.add(reply); reply.CachedTokens < reply.PromptTokens-32 {
				b.Fatalf("it was not loaded: %+v", reply)
			}
		}
	}
	return loads
}
