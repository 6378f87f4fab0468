// Package openai adapts any OpenAI-compatible server. It moves no KV. It tells the server's
// runs apart, so that a restart shows in the figures, and it guards the server's prompt cache.
//
// Invariant: a run of the server gets a second tenant's requests only once it has
// proved that cache_salt divides its cache, or if the config says that they may share it.
package openai

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"rekindle/backend"
	"rekindle/backend/process"
	"rekindle/cache"
	"rekindle/internal/portable"
)

// Engine accepts any server, so it goes last in the wiring.
var Engine = backend.Engine{
	Kind:      "openai",
	TakesSlot: mayUsePromptCache,
	Detect:    func(context.Context, backend.Env) bool { return true },
	New: func(env backend.Env) backend.Adapter {
		a := &adapter{env: env, runs: env.Store.History().Notes("openai/run")}
		_ = json.Unmarshal(a.runs.Note(env.Client.Name()), &a.run) // none is the zero run
		a.life, a.stop = context.WithCancel(context.Background())
		return a
	},
}

// run is one start of the server, with whatever signs of it can be had.
type run struct {
	ID        string
	Process   process.Info // if it runs on this machine
	StartTime string       // from its Prometheus metrics
	// FirstTenant is a digest of the first tenant that the run served. The server's cache outlives a proxy, and a purge.
	FirstTenant string `json:",omitempty"`
}

type adapter struct {
	env  backend.Env
	runs cache.Notes // by backend

	life    context.Context
	stop    context.CancelFunc
	provers sync.WaitGroup

	takesSalt  atomic.Bool  // a proof has passed
	keyProblem atomic.Value // a string; see WhyNotSaving

	mu     sync.Mutex
	run    run
	looked bool              // run describes the server that answers now
	gone   bool              // a connection was refused since
	proofs map[string]*proof // of this run, by model
}

var startTimeMetric = regexp.MustCompile(`(?m)^process_start_time_seconds\S* (\S+)`)

func (a *adapter) Identify(ctx context.Context) (backend.Identity, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	a.mu.Lock()
	known, looked := a.run, a.looked
	a.mu.Unlock()

	now, path := known, "/health"
	if !looked || known.StartTime != "" {
		path = "/metrics"
	}
	reply, err := a.env.Client.Get(ctx, path)
	if _, answered := errors.AsType[*backend.StatusError](err); err != nil && !answered {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.looked, a.gone = false, a.gone || portable.IsRefused(err)
		return backend.Identity{}, err
	}
	if m := startTimeMetric.FindSubmatch(reply); m != nil {
		now.StartTime = string(m[1])
	}
	if !looked {
		a.keyProblem.Store(a.checkKey(ctx, err))
	}
	exited := known.Process.PID != 0 && !known.Process.Running()
	if !looked || exited {
		info, _ := process.Listener(ctx, a.env.Client.Base())
		now.Process = process.Info{PID: info.PID, Started: info.Started}
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	if a.run.ID == known.ID { // else another caller has just seen the same change
		// A refused connection proves a restart only where nothing better is known.
		unsigned := now.StartTime == "" || known.StartTime == ""
		if now.ID == "" || exited || a.gone && unsigned || !unsigned && now.StartTime != known.StartTime {
			now.ID, a.run.FirstTenant, a.proofs = rand.Text(), "", nil
			a.takesSalt.Store(false)
		}
		now.FirstTenant = a.run.FirstTenant
		a.run = now
		if now.ID != known.ID || !looked {
			a.noteRun()
			a.proveOnAttach()
		}
	}
	a.looked, a.gone = true, false
	return backend.Identity{Run: a.run.ID}, nil
}

// checkKey finds a server that could not be told from a plain one for want of its key. metrics is the error of its /metrics.
// Engines differ in which routes they leave open, and a gateway may close one to all, so a refusal is tried on the API itself.
func (a *adapter) checkKey(ctx context.Context, metrics error) string {
	client := a.env.Client
	if client.WhyKeyRefused(metrics) == "" {
		if _, err := client.Get(ctx, "/v1/models"); client.WhyKeyRefused(err) == "" {
			return ""
		}
	}
	_, err := client.Post(ctx, "/v1/chat/completions", []byte("{}"))
	return client.WhyKeyRefused(err)
}

// noteRun lets the next proxy recognise the run. The caller holds mu.
func (a *adapter) noteRun() {
	note, _ := json.Marshal(a.run) // plain data
	a.runs.SetNote(a.env.Client.Name(), note)
}

func (a *adapter) Begin(ctx context.Context, req backend.Request) (backend.Admission, error) {
	a.mu.Lock()
	identity, pid := backend.Identity{Run: a.run.ID}, a.run.Process.PID
	a.mu.Unlock()
	var err error
	if pid != 0 && portable.ProcessGone(pid) {
		identity, err = a.Identify(ctx)
	}
	body := req.Body
	if err == nil {
		body, err = a.isolate(ctx, req)
	}
	return backend.Admission{ActiveRequest: backend.PlainRequest{Engine: identity}, Body: body}, err
}

func (*adapter) Prefill(context.Context, backend.Request, string) (backend.Prefill, error) {
	return backend.Prefill{}, nil
}

func (*adapter) AwaitSaves(context.Context) error { return nil }

func (*adapter) Prewarm(context.Context) error { return nil }

func (*adapter) Recomputers() []backend.Recomputer { return nil }

func (*adapter) Forget(context.Context) error {
	return errors.New("a plain OpenAI-compatible server has no call that empties its memory")
}

func (a *adapter) Check(ctx context.Context) ([]string, error) {
	// A server refuses an empty request either way, but checks its key first.
	_, err := a.env.Client.Post(ctx, "/v1/chat/completions", []byte("{}"))
	if refusal, answered := errors.AsType[*backend.StatusError](err); answered && refusal.Status == http.StatusUnauthorized {
		return nil, fmt.Errorf("%w; set the backend's api_key", err)
	}
	if _, err := a.env.Client.Get(ctx, "/v1/models"); err != nil {
		return nil, err
	}
	details := []string{"requests are timed and classified; this kind of server cannot hand its KV over, so nothing is saved"}
	if model, single := a.onlyModel(ctx); single && a.guardsTenants() {
		if err := a.awaitProof(ctx, model, ""); err != nil {
			return details, err
		}
		details = append(details, "cache_salt keeps tenants apart in its cache")
	}
	return details, nil
}

func (a *adapter) WhyNotSaving() string {
	problem, _ := a.keyProblem.Load().(string) // there is none before the first look
	return cmp.Or(problem, "this kind of server cannot hand its KV over")
}

func (a *adapter) Close() {
	a.mu.Lock()
	a.stop()
	a.mu.Unlock()
	a.provers.Wait()
}
