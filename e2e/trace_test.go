//go:build e2e

package e2e

import (
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/report"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

// twoConversations has a turn of each, and then their next turns, which share 2048 of 2400 tokens with them.
const twoConversations = `{"timestamp":0,"input_length":2100,"output_length":4,"hash_ids":[1,2,3,4,5]}
{"timestamp":1,"input_length":2100,"output_length":4,"hash_ids":[11,12,13,14,15]}
{"timestamp":2,"input_length":2400,"output_length":4,"hash_ids":[1,2,3,4,6]}
{"timestamp":3,"input_length":2400,"output_length":4,"hash_ids":[11,12,13,14,16]}
`

func saveTrace(t *testing.T) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "trace.jsonl")
	must(t, os.WriteFile(path, []byte(twoConversations), 0o600))
	return path
}

func TestATraceKeepsItsHitsThroughKill9OnlyWithPersistence(t *testing.T) {
	config := saveTOML(t, map[string]any{"backend": []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf")}})
	var r report.Traffic
	benchJSON(t, &r, "replay", "--config", config, "--trace", saveTrace(t), "--concurrency", "1", "--restart-after", "2")
	with, without := r.States["restart"], r.Without.States["restart"]
	if with.Count != 2 || without.Count != 2 || with.CachedTokens < 2*2000 || without.CachedTokens > 50 || r.Errors+r.Without.Errors > 0 {
		t.Errorf("with %+v, without %+v", r.Result, r.Without)
	}
	if want := 9000.0; math.Abs(float64(r.PromptTokens)-want) > 0.03*want {
		t.Errorf("%d prompt tokens, want %v", r.PromptTokens, want)
	}
}

func TestARecordedTraceSimulatesTheHitRateThatTheEngineHad(t *testing.T) {
	recorded := filepath.Join(t.TempDir(), "recorded.jsonl")
	servers := start(t, rig.Options{Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf")}, Settings: map[string]any{"record": recorded}})
	path := saveTrace(t)
	var first, second report.Traffic
	benchJSON(t, &first, "replay", "--url", servers.URL, "--trace", path, "--concurrency", "1", "--limit", "1")
	must(t, servers.Settle(t.Context()))
	must(t, servers.Restart(t.Context()))
	benchJSON(t, &second, "replay", "--url", servers.URL, "--trace", path, "--concurrency", "1", "--limit", "3")
	must(t, servers.Settle(t.Context()))

	var sizing report.Sizing
	benchJSON(t, &sizing, "replay", "--trace", recorded, "--simulate", "--capacity", "1M", "--policy", "lru")
	// Each replay also sends two short requests to size its prompts. A cut is up to a block short of the truth.
	simulated := sizing.HitRate * float64(sizing.PromptTokens)
	if sizing.Requests != 8 || second.CachedTokens < 4000 || math.Abs(simulated-float64(second.CachedTokens)) > 600 {
		t.Errorf("%d requests; %.0f cached tokens simulated, %d real", sizing.Requests, simulated, second.CachedTokens)
	}
	if text, _ := os.ReadFile(recorded); strings.Contains(string(text), "farmer") {
		t.Error("the trace holds prompt text")
	}
}

func TestTraceFlagsThatMakeNoSenseAreNamed(t *testing.T) {
	for flags, want := range map[string]string{
		"":                              "give --url",
		"--simulate --speed 2":          "--speed does not apply to replay --simulate",
		"--simulate --capacity 0":       `"0" is no capacity`,
		"--simulate --capacity 500,000": "is ambiguous",
		"--simulate --capacity 20GiB":   "needs --kv-bytes",
		"--simulate --policy fifo":      "use alive or lru",
		"--simulate --out report.pdf":   "end the name in .html",
		"--url localhost:8080":          "give one such as http://",
	} {
		out, err := exec.Command(rigtest.Binary, append([]string{"replay", "--trace", saveTrace(t)}, strings.Fields(flags)...)...).CombinedOutput()
		if err == nil || !strings.Contains(string(out), want) || strings.Count(string(out), "\n") != 1 {
			t.Errorf("%s: got %q, want %q", flags, out, want)
		}
	}
}
