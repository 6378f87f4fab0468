//go:build e2e

package table_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/dustin/go-humanize"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
	"rekindle/bench/table"
	"rekindle/cache"
)

// cost is what one run of a command took.
type cost struct {
	wall, cpu time.Duration
	memory    float64 // its peak of anonymous memory, in bytes
}

func runTimed(b *testing.B, program string, args ...string) (c cost) {
	b.Helper()
	log, err := os.Create(filepath.Join(b.TempDir(), "log"))
	must(b, err)
	defer log.Close()
	cmd, began, done := exec.Command(program, args...), time.Now(), make(chan error)
	cmd.Stdout, cmd.Stderr = log, log
	must(b, cmd.Start())
	go func() { done <- cmd.Wait() }()
	for {
		select {
		case err := <-done:
			if c.wall = time.Since(began); err != nil {
				out, _ := os.ReadFile(log.Name()) // the failure is reported either way
				b.Fatalf("%v: %v: %s", args, err, out)
			}
			c.cpu = cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
			return c
		case <-time.After(20 * time.Millisecond):
			kiB, _ := table.ProcNumber(cmd.Process.Pid, "status", "RssAnon") // it may just have ended
			c.memory = max(c.memory, kiB*1024)
		}
	}
}

// saveMadeUp stores a chain of random blocks that shares no token with one of another seed.
func saveMadeUp(b *testing.B, store *cache.Store, ns cache.Namespace, seed, blocks, blockBytes int) cache.Chain {
	chain := cache.Chain{Namespace: ns, Tokens: make([]int32, blocks*cache.DefaultBlockTokens)}
	for i := range chain.Tokens {
		chain.Tokens[i] = int32(seed + i)
	}
	noise := make([]byte, blockBytes+blocks)
	_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(noise) // it never fails
	must(b, store.Save(b.Context(), chain, func(i int) ([]byte, error) { return noise[i : i+blockBytes], nil }))
	return chain
}

// BenchmarkTableExport moves one pin of EXPORT_SIZE through the real commands, with no proxy. Every side reads from
// the page cache and syncs what it writes.
func BenchmarkTableExport(b *testing.B) {
	const blockBytes = 64 * 23040 // SmolLM2 135M's
	size := uint64(2 << 30)
	if text := os.Getenv("EXPORT_SIZE"); text != "" {
		var err error
		size, err = humanize.ParseBytes(text)
		must(b, err)
	}
	dir := b.TempDir()
	sender, file, target := filepath.Join(dir, "sender"), filepath.Join(dir, "docs.kv"), filepath.Join(dir, "target")
	store, err := cache.Open(cache.Options{Dir: sender})
	must(b, err)
	must(b, store.Pin(b.Context(), "docs", saveMadeUp(b, store, cache.Namespace{Fingerprint: "model", Label: "model"}, 1, int(size/blockBytes), blockBytes)))
	must(b, store.Close())
	runTimed(b, rigtest.Binary, "cache", "export", "--pin", "docs", file, "--cache-dir", sender)

	commands := [][]string{
		{"sh", "-c", `cp --reflink=never "$0" "$1" && sync "$1"`, file, target},
		{rigtest.Binary, "cache", "export", "--pin", "docs", target, "--cache-dir", sender},
		{rigtest.Binary, "cache", "import", file, "--cache-dir", target},
	}
	var speeds, memory [3][]float64
	var fileSizes []float64
	for round := range table.Rounds(b, 3) {
		for turn := range commands {
			i := (turn + round) % len(commands)
			table.TouchMemory(b, int64(size)+512<<20)
			took := runTimed(b, commands[i][0], commands[i][1:]...)
			speeds[i], memory[i] = append(speeds[i], float64(size)/1e6/took.wall.Seconds()), append(memory[i], took.memory/(1<<20))
			b.Logf("%s: %s, with %s of CPU", commands[i][2], took.wall, took.cpu)
			must(b, os.RemoveAll(target))
		}
		fileSizes = append(fileSizes, float64(size>>20))
	}
	for i, name := range []string{"Export", "Import"} {
		what := name + ", " + humanize.IBytes(size)
		table.Add(b, table.Row{What: what, Beside: "copying a plain file", Unit: "MB/s", Ours: speeds[i+1], Theirs: speeds[0]})
		table.Add(b, table.Row{What: what + ", peak memory", Beside: "the file's size", Unit: "MiB", Ours: memory[i+1], Theirs: fileSizes})
	}
}

// BenchmarkTableImportTTFT times `cache import` into a running proxy with an empty store, and then a question on the
// imported manual, beside the same question with no import. The engine is started anew for each.
func BenchmarkTableImportTTFT(b *testing.B) {
	tokens := 8192
	if text := os.Getenv("IMPORT_TOKENS"); text != "" {
		var err error
		tokens, err = strconv.Atoi(text)
		must(b, err)
	}
	launch := func() (*rig.Rig, *bench.Client) {
		r := rigtest.Start(b, rig.Options{Backends: []backend.Config{enginetest.DemoLlamaCpp(b)}})
		return r, bench.NewClient(r.URL, "")
	}
	sender, client := launch()
	sizer, err := bench.NewSizer(b.Context(), client, "m")
	must(b, err)
	manual, text, file := "Manual: "+sizer.Prompt(1, tokens-64)+".", filepath.Join(b.TempDir(), "manual.txt"), filepath.Join(b.TempDir(), "docs.kv")
	must(b, os.WriteFile(text, []byte(manual), 0o600))
	runTimed(b, rigtest.Binary, "cache", "warm", text, "--pin", "docs", "--config", sender.ConfigPath)
	runTimed(b, rigtest.Binary, "cache", "export", "--pin", "docs", file, "--config", sender.ConfigPath)
	sender.Kill()

	question := bench.Question("m", "", 1)
	question.Messages = transcript{}.with("system", manual).with("user", "What is this about?")
	millis := map[bool][]float64{}
	for range table.Rounds(b, 3) {
		for _, imports := range []bool{true, false} {
			r, client := launch()
			table.TouchMemory(b, 1<<30)
			var took time.Duration
			if imports {
				took = runTimed(b, rigtest.Binary, "cache", "import", file, "--config", r.ConfigPath).wall
			}
			reply, err := client.Chat(b.Context(), question)
			if must(b, err); imports != (reply.CachedTokens > reply.PromptTokens-64) {
				b.Fatalf("%d of %d tokens were cached", reply.CachedTokens, reply.PromptTokens)
			}
			millis[imports] = append(millis[imports], bench.Millis(took+reply.TTFT))
			r.Kill()
		}
	}
	what := fmt.Sprintf("Import and first token, llama.cpp, %s", bench.ContextLabel(tokens))
	table.Add(b, table.Row{What: what, Beside: "a cold prompt", Unit: "ms", Ours: millis[true], Theirs: millis[false]})
}
