//go:build e2e

package table_test

// The BenchmarkTable functions each add rows to the table of `make bench`, and bench/table/README.md has their method.
// They fail only on a miss or a wrong reply. This file has what they share.

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	openai "github.com/sashabaranov/go-openai"
	"golang.org/x/sys/unix"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
	"rekindle/bench/table"
)

// onGPU is set by bench/rivals/setup/gpu.sh.
func onGPU() bool { return os.Getenv("REKINDLE_BENCH_GPU") != "" }

func tableContexts(b *testing.B) []int {
	contexts, err := bench.ParseContexts(cmp.Or(os.Getenv("CONTEXTS"), "1k,2k,4k,8k,16k"))
	if err != nil || len(contexts) == 0 || slices.Max(contexts) > 16<<10 {
		b.Fatalf("CONTEXTS is %q; give sizes from 128 to 16k, such as 1k,4k", os.Getenv("CONTEXTS"))
	}
	return contexts
}

// contender is an engine with rekindle, with a rival or with neither. Each has a rig that starts and
// kills it, but only rekindle's requests go through the rig's proxy.
type contender struct {
	*rig.Rig
	name   string
	client *bench.Client
	// engine and slotDir are the engine's own, behind whatever stands in front of it.
	engine  *backend.Client
	slotDir string
	// manifest is a file that is rewritten once a reply's KV is saved.
	manifest string
}

// newContender starts nothing yet.
func newContender(b *testing.B, name string, config backend.Config) *contender {
	r, err := rig.New(rig.Options{Binary: rigtest.Binary, Backends: []backend.Config{config}, Timeout: 10 * time.Minute})
	must(b, err)
	c := &contender{Rig: r, name: name, engine: backend.NewClient(r.Backends[0].URL, ""), slotDir: r.Backends[0].SlotDir}
	c.answersAt(r.URL)
	b.Cleanup(func() {
		if b.Failed() {
			logs, _ := filepath.Glob(filepath.Join(r.StoreDir, "engine-*.log")) // the pattern is sound
			for _, path := range logs {
				text, _ := os.ReadFile(path) // no file, no log
				fmt.Printf("The end of the engine's log, with %s:\n%s\n", name, text[max(0, len(text)-4000):])
			}
		}
		must(b, r.Close())
	})
	return c
}

func (c *contender) String() string { return c.name }

func (c *contender) answersAt(url string) {
	c.client = bench.NewClient(url, "")
	c.client.IgnoreEOS = true
}

func withoutRekindle(b *testing.B, name string, config backend.Config) *contender {
	c := newContender(b, name, config)
	c.NoPersist, c.Backends[0].Kind, c.Backends[0].SlotDir = true, "openai", ""
	c.answersAt(c.Backends[0].URL)
	return c
}

func withHearth(b *testing.B, config backend.Config) *contender {
	c, port := withoutRekindle(b, "hearth", config), freePort(b)
	engine := &c.Backends[0]
	engine.Command = append([]string{rivalScript(b, "hearth"), port, engine.URL, c.slotDir}, engine.Command...)
	engine.URL = "http://127.0.0.1:" + port
	c.answersAt(engine.URL)
	c.manifest = filepath.Join(c.slotDir, "manifest.json")
	return c
}

func rivalScript(b *testing.B, name string) string {
	if _, err := os.Stat(filepath.Join(enginetest.Tools(b), "rivals")); err != nil {
		b.Fatalf("%v; run `make bench`, which installs the rivals", err)
	}
	path, err := filepath.Abs("../rivals/setup/" + name + ".sh")
	must(b, err)
	return path
}

func freePort(b *testing.B) string {
	port, err := process.FreePort()
	must(b, err)
	return strconv.Itoa(port)
}

// ask returns once the reply's KV is saved, so that no save disturbs the next trial.
func (c *contender) ask(b *testing.B, request openai.ChatCompletionRequest) bench.Reply {
	b.Helper()
	asked := time.Now()
	reply, err := c.client.Chat(b.Context(), request)
	if err != nil {
		b.Fatalf("%s: %v", c.name, err)
	}
	must(b, c.Settle(b.Context()))
	rigtest.Until(b, func() bool {
		info, err := os.Stat(c.manifest)
		return c.manifest == "" || err == nil && info.ModTime().After(asked)
	})
	return reply
}

// hit is ask for a prompt of which the engine must count at least so many tokens as cached.
func (c *contender) hit(b *testing.B, request openai.ChatCompletionRequest, cached int) bench.Reply {
	b.Helper()
	reply := c.ask(b, request)
	if reply.CachedTokens < cached {
		b.Fatalf("%s missed: the engine counts %d of %d tokens as cached, and not %d", c.name, reply.CachedTokens, reply.PromptTokens, cached)
	}
	return reply
}

// restart is kill -9 and a new start. Mapped pages cannot be dropped, so a cold page
// cache is made while nothing runs, and again after whatever the start has read.
func (c *contender) restart(b *testing.B, coldPageCache bool) {
	c.Kill()
	unix.Sync() // or the disk would still be writing the last contender's files
	if coldPageCache {
		table.DropPages(b, c.StoreDir, c.slotDir)
	}
	must(b, c.Launch(b.Context()))
	if c.NoPersist && c.slotDir != "" { // rekindle probes a new llama.cpp, and so pays for its first task before the clock starts
		_, err := c.engine.Post(b.Context(), "/completion", object{"prompt": "A short prompt of a dozen tokens or so, as a probe's is.", "n_predict": 1})
		must(b, err)
		c.slot(b, "erase")
	}
	if coldPageCache {
		table.DropPages(b, c.StoreDir, c.slotDir)
	}
}

// inTurn has another go first in each round.
func inTurn[T any](round int, contenders ...T) []T {
	first := round % len(contenders)
	return slices.Concat(contenders[first:], contenders[:first])
}
