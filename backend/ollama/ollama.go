// Package ollama keeps the KV of Ollama's models, by standing in for the llama-server that it starts for each.
//
//	client ── rekindle run ── ollama serve ── stand-in ── host ── llama-server
//
// Ollama looks for llama-server beside its own program, so it is started from a folder of links in which that name
// leads to rekindle (folder.go). Started under that name, rekindle is a second `rekindle run` (standin.go). It sees the
// final prompt, whichever of Ollama's APIs that came through, and it is there that a request is restored and timed.
//
// Ollama unloads a model with SIGKILL, and then waits for the child's output to close. The real llama-server holds that
// output open while the host saves its slots and ends it, so the next model never finds its memory taken.
//
// Invariant: where the stand-in cannot help, Ollama gets its own llama-server, with its own arguments.
package ollama

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	ps "github.com/shirou/gopsutil/v4/process"

	"rekindle/backend"
	"rekindle/backend/openai"
	"rekindle/backend/process"
)

// Engine is Ollama's entry for the wiring. It is never detected: without `rekindle run`, Ollama is a plain server.
var Engine = backend.Engine{
	Kind:         "ollama",
	TakesSlot:    openai.Engine.TakesSlot,
	Relocate:     relocate,
	LogsRequests: true,
	Detect:       func(context.Context, backend.Env) bool { return false },
	New: func(env backend.Env) backend.Adapter {
		return &adapter{Adapter: openai.Engine.New(env), url: env.Client.Base(), unreachable: map[string]bool{}}
	},
}

// lookEvery is how often Ollama's children are listed. By default a model stays loaded for five minutes.
const lookEvery = 5 * time.Second

// adapter only reports. The runners are backends of their own, with llama.cpp's adapter.
type adapter struct {
	backend.Adapter
	url string

	mu          sync.Mutex
	server      process.Info // zero unless it runs on this machine
	run         string
	looked      time.Time
	unreachable map[string]bool // the models that this run has given to another runner than llama-server
}

func (a *adapter) Identify(ctx context.Context) (backend.Identity, error) {
	return a.look(ctx, lookEvery), nil
}

// look reads the list of processes, where asking Ollama would add a line to its log each time.
func (a *adapter) look(ctx context.Context, unlessWithin time.Duration) backend.Identity {
	a.mu.Lock()
	server, run, fresh := a.server, a.run, time.Since(a.looked) < unlessWithin
	a.mu.Unlock()
	if fresh && server.Running() {
		return backend.Identity{Run: run}
	}
	if !server.Running() {
		var found bool
		if server, found = process.Listener(ctx, a.url); found {
			run = rand.Text()
		}
	}
	models := modelsInOwnRunner(ctx, server.PID)

	a.mu.Lock()
	defer a.mu.Unlock()
	if run != a.run {
		clear(a.unreachable)
	}
	a.server, a.run, a.looked = server, run, time.Now()
	for _, model := range models {
		a.unreachable[model] = true
	}
	return backend.Identity{Run: run}
}

// modelsInOwnRunner finds the children that are `ollama runner --model NAME`, which is its MLX runner.
func modelsInOwnRunner(ctx context.Context, pid int) (models []string) {
	if pid == 0 {
		return nil
	}
	children, _ := (&ps.Process{Pid: int32(pid)}).ChildrenWithContext(ctx) // no list, no runner
	for _, child := range children {
		args, _ := child.CmdlineSliceWithContext(ctx) // it may just have ended
		if model, ok := (process.Info{Args: args}).Option("", "--model"); ok && slices.Contains(args, "runner") {
			models = append(models, model)
		}
	}
	return models
}

func (a *adapter) WhyNotSaving() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case len(a.server.Args) > 0 && !slices.ContainsFunc(a.server.Args, isMirrored):
		return "Ollama starts its llama-server without rekindle; start it as `rekindle run -- ollama serve`, and see what that prints"
	case len(a.unreachable) > 0:
		return fmt.Sprintf("the models in Ollama's MLX runner (%s) are out of rekindle's reach; pull their GGUF builds, whose KV is kept",
			strings.Join(slices.Sorted(maps.Keys(a.unreachable)), ", "))
	}
	return ""
}

func (a *adapter) Check(ctx context.Context) ([]string, error) {
	a.look(ctx, 0)
	if why := a.WhyNotSaving(); why != "" {
		return nil, errors.New(why)
	}
	return []string{"each loaded GGUF model is a backend of its own here; to prove a save and a restore, load one with `ollama run MODEL ''` first"}, nil
}
