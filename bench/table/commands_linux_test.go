//go:build e2e

package table_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/shirou/gopsutil/v4/process"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	engineprocess "rekindle/backend/process"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
	"rekindle/bench/table"
	"rekindle/cache"
)

// The usual size. A store of 5,000 blocks has 40 GiB of an 8B model; here the blocks are small, so that their number is what costs.
const (
	usualChains, chainBlocks, smallBlockBytes = 50, 100, 2 << 10
	usualRequests                             = 50
	usualPromptTokens                         = 800
)

// workplace is a store with a history, and the proxy and engine that use it.
type workplace struct {
	*rig.Rig
	b      *testing.B
	scale  int
	client *bench.Client
	names  []string // of what has been timed, in order
	millis map[string][]float64
}

// BenchmarkTableCommands times what a user waits for, at ten times the usual size beside the usual size.
// It also logs the CPU time of each, with the proxy's.
func BenchmarkTableCommands(b *testing.B) {
	var places []*workplace
	for _, scale := range []int{1, 10} {
		w := newWorkplace(b, scale)
		rounds := table.Rounds(b, 3)
		for round := range rounds {
			w.timeWithProxy(round)
		}
		w.timeDashboard(rounds)
		must(b, w.Settle(b.Context()))
		w.Kill()
		for range rounds {
			w.timeWithoutProxy()
		}
		places = append(places, w)
	}
	for _, name := range places[0].names {
		table.Add(b, table.Row{What: name + ", ten times the size", Beside: "the usual size", Unit: "ms", Ours: places[1].millis[name], Theirs: places[0].millis[name]})
	}
}

func newWorkplace(b *testing.B, scale int) *workplace {
	r, err := rig.New(rig.Options{Binary: rigtest.Binary, Backends: []backend.Config{enginetest.LlamaCpp(b, "dense-a.gguf", "-np", "1", "-c", "10240")}})
	must(b, err)
	b.Cleanup(func() { must(b, r.Close()) })
	store, err := cache.Open(cache.Options{Dir: r.StoreDir})
	must(b, err)
	for seed := range usualChains * scale {
		saveMadeUp(b, store, cache.Namespace{Fingerprint: "archived", Label: "archived"}, seed, chainBlocks, smallBlockBytes)
	}
	must(b, store.Close())
	must(b, r.Launch(b.Context()))
	w := &workplace{Rig: r, b: b, scale: scale, client: bench.NewClient(r.URL, ""), millis: map[string][]float64{}}
	for seed := range usualRequests * scale {
		w.ask(rigtest.TinyText(uint64(seed), 8))
	}
	return w
}

func (w *workplace) ask(text string) bench.Reply {
	reply, err := w.client.Chat(w.b.Context(), bench.Question("tiny", text, 1))
	must(w.b, err)
	return reply
}

func (w *workplace) proxyCPU() time.Duration {
	times, err := (&process.Process{Pid: int32(w.Proxy().PID())}).Times()
	if err != nil { // it has been stopped
		return 0
	}
	return time.Duration((times.User + times.System) * float64(time.Second))
}

func (w *workplace) note(name string, work func() cost) {
	before := w.proxyCPU()
	took := work()
	fmt.Printf("%s, size %d: %s; CPU %s, and %s in the proxy\n", name, w.scale, took.wall.Round(time.Microsecond), took.cpu, (w.proxyCPU() - before).Round(time.Millisecond))
	if w.millis[name] = append(w.millis[name], bench.Millis(took.wall)); !slices.Contains(w.names, name) {
		w.names = append(w.names, name)
	}
}

func (w *workplace) command(name string, args ...string) {
	w.note(name, func() cost { return runTimed(w.b, rigtest.Binary, args...) })
}

func (w *workplace) call(name string, work func()) {
	w.note(name, func() cost {
		began := time.Now()
		work()
		return cost{wall: time.Since(began)}
	})
}

func (w *workplace) timeWithProxy(round int) {
	b, config, dir := w.b, "--config="+w.ConfigPath, w.b.TempDir()
	must(b, w.Settle(b.Context()))
	w.command("`stats`", "stats", config)
	w.command("`cache ls`", "cache", "ls", config)

	must(b, os.WriteFile(filepath.Join(dir, "claude"), []byte("#!/bin/sh\n"), 0o700)) // an agent that ends at once
	b.Setenv("PATH", dir+string(os.PathListSeparator)+os.Getenv("PATH"))
	w.command("`launch`", "launch", "claude", config)

	// Only the first round computes the prompt, and is not timed: that would measure the engine.
	system, text, file := "Manual"+rigtest.TinyText(1<<20, usualPromptTokens*w.scale), filepath.Join(dir, "manual.txt"), filepath.Join(dir, "docs.kv")
	must(b, os.WriteFile(text, []byte(system), 0o600))
	warm := []string{"cache", "warm", text, "--pin", "docs", config}
	if round == 0 {
		runTimed(b, rigtest.Binary, warm...)
	}
	w.command("`cache warm` of a stored prompt", warm...)
	w.command("`cache export` of a pin", "cache", "export", "--pin", "docs", file, config)
	w.command("`cache import` of a pin into a new store", "cache", "import", file, "--cache-dir", filepath.Join(dir, "new"))

	api, user := backend.NewClient(w.URL, ""), []object{{"role": "user", "content": "hi"}}
	defer api.Close()
	for _, call := range []struct {
		name, path string
		body       object
	}{
		{"Chat", "chat/completions", object{"messages": append([]object{{"role": "system", "content": system}}, user...), "max_tokens": 1}},
		{"Messages", "messages", object{"system": system, "messages": user, "max_tokens": 1}},
		{"Responses", "responses", object{"instructions": system, "input": "hi", "max_output_tokens": 1}},
		{"Completions", "completions", object{"prompt": system, "max_tokens": 1}},
	} {
		call.body["model"] = "tiny"
		send := func() {
			_, err := api.Post(b.Context(), "/v1/"+call.path, call.body)
			must(b, err)
		}
		send()
		must(b, w.Settle(b.Context()))
		w.call(call.name+", a memory hit", send)
	}

	id := w.ask(rigtest.TinyText(uint64(1<<21+round), 200)).ID
	must(b, w.Settle(b.Context()))
	w.command("`cache purge` of a conversation", "cache", "purge", "--conversation", id, config)
}

func (w *workplace) timeDashboard(rounds int) {
	allocator, stop := chromedp.NewExecAllocator(context.Background(), rigtest.Chromium(w.b)...)
	defer stop()
	tab, closeTab := chromedp.NewContext(allocator)
	defer closeTab()
	must(w.b, chromedp.Do(tab, chromedp.Navigate("about:blank")))
	for range rounds {
		w.call("The dashboard, until it shows requests", func() {
			must(w.b, chromedp.Do(tab, chromedp.Navigate(w.URL+"/rekindle/")))
			rigtest.Until(w.b, func() bool {
				drawn, err := chromedp.Run(tab, chromedp.Evaluate[bool](`!!document.querySelector("#recent tr[data-id]")?.checkVisibility()`))
				must(w.b, err)
				return drawn
			})
		})
		must(w.b, chromedp.Do(tab, chromedp.Navigate("about:blank")))
	}
}

func (w *workplace) timeWithoutProxy() {
	b, store, dir := w.b, "--cache-dir="+w.StoreDir, w.b.TempDir()
	file, copied := filepath.Join(dir, "all.kv"), "--cache-dir="+filepath.Join(dir, "copy")
	w.command("`cache ls`, with no proxy", "cache", "ls", store)
	w.command("`cache export` of a model", "cache", "export", "--model", "archived", file, store)
	w.command("`cache import` of a model", "cache", "import", file, copied)
	w.command("`cache purge` of a model", "cache", "purge", "--model", "archived", copied)
	must(b, os.RemoveAll(dir))

	engine := enginetest.LlamaCpp(b, "dense-a.gguf", "-np", "1")
	api := backend.NewClient(engine.URL, "")
	defer api.Close()
	var run *engineprocess.Process
	w.call("`run`, until it is ready", func() {
		var err error
		run, err = engineprocess.Start(engineprocess.Spec{Command: slices.Concat([]string{rigtest.Binary, "run", store, "--"}, engine.Command)})
		must(b, err)
		rigtest.Until(b, func() bool {
			_, err := api.Get(b.Context(), "/readyz")
			return err == nil || run.Err() != nil
		})
	})
	err := run.Err()
	run.Stop(time.Minute)
	must(b, err)
	rigtest.Until(b, func() bool { // the store's host ends after its last run
		store, err := cache.Open(cache.Options{Dir: w.StoreDir})
		return err == nil && store.Close() == nil
	})
}
