// Package openai adapts any OpenAI-compatible server. It moves no KV; it only
// tells the server's runs apart, so that a restart shows in the figures.
package openai

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"sync"
	"time"

	"rekindle/backend"
	"rekindle/backend/process"
	"rekindle/internal/portable"
)

// Engine accepts any server, so it goes last in the wiring.
var Engine = backend.Engine{
	Kind:   "openai",
	Detect: func(context.Context, backend.Env) bool { return true },
	New: func(env backend.Env) backend.Adapter {
		a := &adapter{env: env, noteKey: "openai/run/" + env.Client.Name()}
		_ = json.Unmarshal(env.Store.History().Note(a.noteKey), &a.run) // none is the zero run
		return a
	},
}

// run is one start of the server, with whatever signs of it can be had.
type run struct {
	ID        string
	Process   process.Info // if it runs on this machine
	StartTime string       // from its Prometheus metrics
}

type adapter struct {
	env     backend.Env
	noteKey string

	mu     sync.Mutex
	run    run
	looked bool // run describes the server that answers now
	gone   bool // a connection was refused since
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
			now.ID = rand.Text()
		}
		a.run = now
		if now.ID != known.ID || !looked {
			note, _ := json.Marshal(now) // plain data
			a.env.Store.History().SetNote(a.noteKey, note)
		}
	}
	a.looked, a.gone = true, false
	return backend.Identity{Run: a.run.ID}, nil
}

// salt keeps tenants apart in the memory of a server that honours cache_salt.
// It goes last, where it overrides however many the client sent.
func salt(req backend.Request) []byte {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d:%s%s", len(req.Tenant), req.Tenant, req.Salt))
	front := bytes.TrimSpace(req.Body[:bytes.LastIndexByte(req.Body, '}')])
	if len(front) <= 1 { // an empty request has no prompt
		return req.Body
	}
	return fmt.Appendf(slices.Clip(front), `,"cache_salt":"%x"}`, sum)
}

func (a *adapter) Begin(ctx context.Context, req backend.Request) (backend.Admission, error) {
	body := req.Body
	if send := a.env.Config.SendSalt; req.Tenant != "" && !req.Opaque && (send == nil || *send) {
		body = salt(req)
	}
	a.mu.Lock()
	identity, pid := backend.Identity{Run: a.run.ID}, a.run.Process.PID
	a.mu.Unlock()
	var err error
	if pid != 0 && portable.ProcessGone(pid) {
		identity, err = a.Identify(ctx)
	}
	return backend.Admission{ActiveRequest: backend.PlainRequest{Engine: identity}, Body: body, DoneWithBody: true}, err
}

func (*adapter) Prefill(context.Context, backend.Request, string) (backend.Prefill, error) {
	return backend.Prefill{}, nil
}

func (*adapter) AwaitSaves(context.Context) error { return nil }

func (*adapter) Prewarm(context.Context) error { return nil }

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
	return []string{"requests are timed and classified; this kind of server cannot hand its KV over, so nothing is saved"}, nil
}

func (*adapter) WhyNotSaving() string { return "this kind of server cannot hand its KV over" }

func (*adapter) Close() {}
