// Package rig runs a real `rekindle serve` and its engines, to be measured or
// tested and killed.
//
// Invariants: the store, the ports and the slot folders are the rig's own. It
// signals only the proxy that it started and that proxy's children. Nothing of
// it outlives the calling process, however that ends.
package rig

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"

	"rekindle/backend"
	"rekindle/backend/process"
)

const (
	maxPause = 100 * time.Millisecond // between polls
	// A large model can take many minutes to load, and a large save to commit.
	defaultTimeout = 15 * time.Minute
)

// Options says what to run. A Rig's copy may be edited between launches.
type Options struct {
	Binary string // the rekindle executable
	// Backends with a command are moved to a free port and a temporary slot
	// folder. One without is the caller's own server, and is used as it is.
	Backends  []backend.Config
	NoPersist bool
	Prewarm   bool
	Settings  map[string]any // the rest of the config file, by key; tables are maps
	Env       []string       // added to the environment of the proxy and its engines
	APIKey    string         // for the rig's own calls, if Settings has keys
	Timeout   time.Duration  // bounds each wait; 15 minutes by default
}

// Rig is a proxy and its engines. Its methods are for one goroutine at a time,
// except Stats, Settle and Log.
type Rig struct {
	Options
	URL        string // the proxy's, the same in every launch
	StoreDir   string
	ConfigPath string

	dir      string
	api      *backend.Client
	proxy    *process.Process
	engines  []process.Info // the leaders of their process groups
	watchdog *watchdog
}

// Start launches a rig with an empty store, and waits until it is ready.
func Start(ctx context.Context, options Options) (*Rig, error) {
	r, err := New(options)
	if err != nil {
		return nil, err
	}
	if err := r.Launch(ctx); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// New prepares a rig and writes its config file, but launches nothing.
func New(options Options) (*Rig, error) {
	dir, err := os.MkdirTemp("", "rekindle-")
	if err != nil {
		return nil, fmt.Errorf("%w; set TMPDIR to a folder with room for the temporary store", err)
	}
	r := &Rig{Options: options, dir: dir}
	if err := r.prepare(); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

func (r *Rig) prepare() (err error) {
	if r.dir, err = filepath.Abs(r.dir); err != nil {
		return err
	}
	r.StoreDir, r.ConfigPath = filepath.Join(r.dir, "store"), filepath.Join(r.dir, "config.toml")
	if r.Timeout == 0 {
		r.Timeout = defaultTimeout
	}
	if r.watchdog, err = startWatchdog(r.dir); err != nil {
		return err
	}
	port, err := process.FreePort()
	if err != nil {
		return err
	}
	r.URL = fmt.Sprintf("http://127.0.0.1:%d", port)
	r.api = backend.NewClient(r.URL, r.APIKey)
	r.Backends = slices.Clone(r.Backends)
	for i, b := range r.Backends {
		if r.Backends[i], err = relocate(b, r.Binary, filepath.Join(r.dir, fmt.Sprint("slots", i))); err != nil {
			return err
		}
	}
	return r.writeConfig()
}

func (r *Rig) writeConfig() error {
	config, cache := map[string]any{}, map[string]any{}
	maps.Copy(config, r.Settings)
	if given, ok := config["cache"].(map[string]any); ok {
		maps.Copy(cache, given)
	}
	cache["dir"], cache["persist"], cache["prewarm"] = r.StoreDir, !r.NoPersist, r.Prewarm
	config["listen"], config["cache"], config["backend"] = strings.TrimPrefix(r.URL, "http://"), cache, r.Backends
	text, err := toml.Marshal(config)
	if err != nil {
		return err
	}
	return os.WriteFile(r.ConfigPath, text, 0o600)
}

// Launch starts the proxy, which starts or adopts its engines, and waits until it is ready.
func (r *Rig) Launch(ctx context.Context) error {
	if err := r.StartProxy(); err != nil {
		return err
	}
	return r.WaitReady(ctx)
}

// StartProxy is Launch without the wait.
func (r *Rig) StartProxy() error {
	if r.proxy != nil && r.proxy.Err() == nil {
		return errors.New("the proxy is already running")
	}
	if err := r.writeConfig(); err != nil {
		return err
	}
	proxy, err := process.Start(process.Spec{
		Command: []string{r.Binary, "serve", "--config", r.ConfigPath},
		Env:     append(slices.Clone(r.Env), "REKINDLE_STORE="+r.StoreDir),
		LogPath: r.logPath(),
	})
	if err != nil {
		return err
	}
	r.proxy = proxy
	r.track()
	return nil
}

// Proxy is the proxy's latest process.
func (r *Rig) Proxy() *process.Process { return r.proxy }

// Engines lists the engine processes that are running.
func (r *Rig) Engines() []process.Info {
	r.track()
	return slices.Clone(r.engines)
}

// Restart is kill -9 on the proxy and its engines, and a new launch.
// Call Settle first, unless pending saves are meant to be lost.
func (r *Rig) Restart(ctx context.Context) error {
	r.Kill()
	return r.Launch(ctx)
}

// Kill is kill -9 on the proxy and its engines. It returns once they have gone.
func (r *Rig) Kill() {
	r.KillProxy()
	r.KillEngines()
}

// KillProxy is kill -9 on the proxy alone.
func (r *Rig) KillProxy() {
	if r.proxy == nil || r.proxy.Err() != nil {
		return
	}
	// Frozen, it cannot start an engine between the census and its death.
	freeze(r.proxy.PID())
	r.track()
	r.proxy.Kill()
	r.track()
}

// KillEngines is kill -9 on each engine's process group. A running proxy starts them again.
func (r *Rig) KillEngines() {
	for _, engine := range r.Engines() {
		process.Adopt(engine, "").Kill()
		process.AwaitGroupExit(engine.PID)
	}
	r.track()
}

// Close kills everything and deletes the rig's files.
func (r *Rig) Close() error {
	if r.watchdog != nil {
		r.Kill()
		r.watchdog.stop()
	}
	if r.api != nil {
		r.api.Close()
	}
	return os.RemoveAll(r.dir)
}

// Log is what the proxy has printed, in all launches.
func (r *Rig) Log() string {
	text, _ := os.ReadFile(r.logPath()) // no file, no log
	return string(text)
}

func (r *Rig) logPath() string { return filepath.Join(r.dir, "proxy.log") }
