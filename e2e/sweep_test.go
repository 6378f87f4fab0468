//go:build e2e

package e2e

import (
	"bytes"
	"encoding/json"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/pelletier/go-toml/v2"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/report"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
	"rekindle/bench/sweep"
)

// benchJSON runs a benchmark command with --json, decodes its report, and returns its progress.
func benchJSON(t *testing.T, into report.Report, args ...string) string {
	t.Helper()
	var progress bytes.Buffer
	cmd := exec.Command(rigtest.Binary, append(args, "--json")...)
	cmd.Stderr = &progress
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v\n%s\n%s", err, &progress, out)
	}
	must(t, json.Unmarshal(out, into))
	return progress.String()
}

func saveTOML(t *testing.T, content map[string]any) string {
	t.Helper()
	text, err := toml.Marshal(content)
	must(t, err)
	path := filepath.Join(t.TempDir(), "file.toml")
	must(t, os.WriteFile(path, text, 0o600))
	return path
}

// smallGrid adds a short workload to an engine's settings.
func smallGrid(t *testing.T, grid map[string]any) string {
	t.Helper()
	text := filepath.Join(t.TempDir(), "text.txt")
	must(t, os.WriteFile(text, []byte(tinyTokens(1, 600)), 0o600))
	grid["contexts"], grid["depths"], grid["perplexity"] = 1024, []int{200, 300, 2000}, text
	grid["trials"], grid["output_tokens"] = 3, 8
	return saveTOML(t, grid)
}

func expectMeasured(t *testing.T, r report.Sweep, scored int) {
	t.Helper()
	for _, row := range r.Rows[:scored] {
		if row.Score == nil || row.Trials < 3 || min(row.TPS, row.TTFT, row.ITL, row.PPL, row.PrefixTTFT, row.RestartTTFT, row.KVBytes) <= 0 || row.Warnings != nil {
			t.Fatalf("%#v", row)
		}
	}
	if r.Depths[1].Winner == nil || r.Depths[2].Error == "" || r.Method.Engine == "" {
		t.Errorf("depths %+v, method %+v", r.Depths, r.Method)
	}
}

// expectKVTypeInEffect takes the rows of one model with a 16-bit and a smaller KV type.
func expectKVTypeInEffect(t *testing.T, full, small sweep.Row) {
	t.Helper()
	if full.KV != "k16v16" {
		full, small = small, full
	}
	if full.PPL == small.PPL || math.Abs(math.Log(full.PPL/small.PPL)) > 1 || small.KVBytes > 0.6*full.KVBytes {
		t.Errorf("perplexity %v and %v, bytes a token %v and %v", full.PPL, small.PPL, full.KVBytes, small.KVBytes)
	}
}

func TestASweepResumesRanksAndWritesAConfigThatServes(t *testing.T) {
	grid := smallGrid(t, map[string]any{
		"engine": "llamacpp", "program": enginetest.LlamaServer(t), "flags": "-t 1", "kv": []string{"k16v16", "k4v4"}, "reruns": 0,
		"quant": map[string]any{"F16": enginetest.Model(t, "dense-a.gguf"), "Q4_0": "missing.gguf"},
	})
	journal := strings.TrimSuffix(grid, ".toml") + ".sweep/progress.json"
	firstTrial := func() string {
		text, _ := os.ReadFile(journal) // not there at first
		return gjson.GetBytes(text, "measurements.@values.#.depths.200.cold.0.ttft_ms|0").Raw
	}
	interrupted := exec.Command(rigtest.Binary, "sweep", "--config", grid)
	must(t, interrupted.Start())
	for deadline := time.Now().Add(3 * time.Minute); firstTrial() == "" && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
	must(t, interrupted.Process.Signal(os.Interrupt))
	if interrupted.Wait() == nil {
		t.Fatal("an interrupted sweep should fail")
	}
	kept := firstTrial()

	var r report.Sweep
	benchJSON(t, &r, "sweep", "--config", grid)
	if text, _ := os.ReadFile(journal); kept == "" || !strings.Contains(string(text), kept) {
		t.Errorf("the trial of %s ms was measured again", kept)
	}
	expectMeasured(t, r, 2)
	expectKVTypeInEffect(t, r.Rows[0], r.Rows[1])
	if failed := r.Rows[3]; failed.Score != nil || !strings.Contains(failed.Error, "does not start") {
		t.Errorf("%+v", failed)
	}

	var winner struct{ Backend []backend.Config }
	text, err := os.ReadFile(r.ConfigPath)
	must(t, err)
	must(t, toml.Unmarshal(text, &winner))
	if want := map[string]string{"k16v16": "f16", "k4v4": "q4_0"}[r.Best.KV]; !strings.Contains(strings.Join(winner.Backend[0].Command, " "), "-ctk "+want) {
		t.Errorf("the winner is %v, but its config is %s", r.Best, text)
	}
	start(t, rig.Options{Backends: winner.Backend})
}

func TestASweepRerunsACloseCall(t *testing.T) {
	grid := saveTOML(t, map[string]any{
		"engine": "llamacpp", "program": enginetest.LlamaServer(t), "flags": "-t 1", "contexts": 1024, "depths": 100, "output_tokens": 4, "perplexity": false,
		"trials": 1, "reruns": 1, // too few trials to separate anything
		"quant": map[string]any{"F16": enginetest.Model(t, "dense-a.gguf")}, "regime": map[string]any{"one": "", "same": ""},
	})
	var r report.Sweep
	benchJSON(t, &r, "sweep", "--config", grid)
	if r.Reruns != 1 || r.Before == nil || r.Confidence.Verdict != sweep.Tie || r.Rows[0].Trials != 2 || r.Rows[1].Trials != 2 {
		t.Errorf("%+v", r.Ranking)
	}
	if progress := benchJSON(t, &report.Sweep{}, "sweep", "--config", grid); progress != "" {
		t.Errorf("a finished sweep measured again: %s", progress)
	}
}

func TestASweepOnMLXMeasuresEachKVType(t *testing.T) {
	var r report.Sweep
	benchJSON(t, &r, "sweep", "--config", smallGrid(t, map[string]any{
		"engine": "mlx", "program": enginetest.Tool(t, "mlx/bin/python"), "kv": []string{"k16v16", "k8v8"}, "reruns": 0,
		"quant": map[string]any{"F32": enginetest.Model(t, "dense-a")}, "env": envTable(enginetest.MLX(t, rigtest.Binary, "")),
	}))
	expectMeasured(t, r, 2)
	expectKVTypeInEffect(t, r.Rows[0], r.Rows[1])
}

func TestASweepOnVLLMMeasuresPerplexityOnTheServer(t *testing.T) {
	var r report.Sweep
	benchJSON(t, &r, "sweep", "--config", smallGrid(t, map[string]any{
		"engine": "vllm", "program": enginetest.Tool(t, "vllm/bin/python"), "flags": enginetest.VLLMFlags, "kv": []string{"k16v16", "k4v4"},
		"quant": map[string]any{"F32": enginetest.Model(t, "dense-a")}, "env": envTable(enginetest.VLLM(t, rigtest.Binary, "")),
	}))
	expectMeasured(t, r, 1)
	if got := r.Rows[1].Error; !strings.Contains(got, "vLLM has no KV type k4v4") {
		t.Error(got)
	}
}

// envTable is the settings of a command that starts with env.
func envTable(b backend.Config) map[string]string {
	table := map[string]string{}
	for _, arg := range b.Command[1:] {
		name, value, ok := strings.Cut(arg, "=")
		if !ok {
			break
		}
		table[name] = value
	}
	return table
}
