//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
	"rekindle/bench/table"
)

// This benchmark sets the plugin's restore beside mlx-lm's own from a plain
// file. On both sides the engine keeps running, with the prompt out of its memory.

const peerTrials = 5

type byPageCache struct{ cold, warm rigtest.Timings }

// mlx_lm.server cannot restore from a file, so its side is a load of the library's cache file plus a memory hit.
func BenchmarkMLXPeer(b *testing.B) {
	model := enginetest.Model(b, "smollm2-135m-f32")
	restores, hits := timeRestores(b, enginetest.MLX(b, rigtest.Binary, model), model)
	out, err := exec.Command(enginetest.Tool(b, "mlx/bin/python"), "../backend/mlx/tests/peer.py", model, fmt.Sprint(pluginBenchContext)).Output()
	must(b, err)
	var loads struct{ Cold, Warm []float64 }
	must(b, json.Unmarshal(out, &loads))
	var own byPageCache
	for i, hit := range hits {
		own.cold, own.warm = append(own.cold, loads.Cold[i]+hit), append(own.warm, loads.Warm[i]+hit)
	}
	fmt.Printf("       %s: its file loads in %v cold, and %v warm\n", b.Name(), rigtest.Timings(loads.Cold), rigtest.Timings(loads.Warm))
	const what, beside = "TTFT from disk, mlx-lm, 4K, ", "its own file and a memory hit"
	table.Add(b, table.Row{What: what + "warm page cache", Beside: beside, Unit: "ms", Ours: restores.warm, Theirs: own.warm})
	table.Add(b, table.Row{What: what + "cold page cache", Beside: beside, Unit: "ms", Ours: restores.cold, Theirs: own.cold})
}

func timeRestores(b *testing.B, config backend.Config, model string) (restores byPageCache, hits rigtest.Timings) {
	r := start(b, rig.Options{Backends: []backend.Config{config}})
	defer r.Kill()
	client := bench.NewClient(r.URL, "")
	client.IgnoreEOS = true
	defer client.Close()
	sizer, err := bench.NewSizer(b.Context(), client, model)
	must(b, err)
	ask := func(source string) bench.Reply {
		reply, record := rigtest.AskSettled(b, r, client, bench.Question(model, sizer.Prompt(1, pluginBenchContext-8), 8))
		if source != "" && record.Source != source {
			b.Fatalf("want a hit from %s, got %+v", source, record)
		}
		return reply
	}
	ask("")
	for range peerTrials {
		must(b, r.Forget(b.Context()))
		r.KillProxy() // mapped pages cannot be dropped
		table.DropPages(b, r.StoreDir)
		must(b, r.Launch(b.Context()))
		table.DropPages(b, r.StoreDir)
		restores.cold.Add(ask("disk"))
		must(b, r.Forget(b.Context()))
		restores.warm.Add(ask("disk"))
		hits.Add(ask("memory"))
	}
	return restores, hits
}
