// Package run is `rekindle run`: it listens where an engine would have, and has the engine's KV kept.
//
//	client ── run ── host ── engine
//	           └─────────────┘
//
// Only one process can have a store open. That is the host: a `rekindle serve` if there is one, and else a proxy that
// the first run starts and that ends with the last. The engine is the run's own child, with its output and its signals.
//
// Invariants:
//
//   - Without a host, the engine still serves.
//   - An engine is signalled only after its KV is saved, unless a second signal comes first.
//   - An engine outlives its run by orphanLimit at most.
package run

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/cespare/xxhash/v2"

	"rekindle/backend"
	"rekindle/backend/process"
	"rekindle/internal/running"
)

// streamPatience is how long the replies that are under way hold a stop up. The engines themselves cut them at once.
const streamPatience = time.Second

// Options say what to run.
type Options struct {
	Command []string
	Engines []backend.Engine
	// Name is the engine's in the figures. The default is the address that clients use.
	Name     string
	CacheDir string
	Persist  bool
	// HostCommand starts a host for CacheDir.
	HostCommand []string
	// RunCommand starts another run with the same config and CacheDir.
	RunCommand []string
	// RunnerOf is set if it is another engine that has started this run, for that model. Its requests are recorded under that name.
	// It is no address for users, so it is not announced, and speaks up only if KV is not kept.
	RunnerOf string
	Messages io.Writer
}

// Run returns how the engine ended. A command that is to run as it is replaces this process.
// ctx counts only until the engine starts: from then on, Run takes the signals itself.
func Run(ctx context.Context, opts Options) (*os.ProcessState, error) {
	kind, place, err := recognise(opts)
	if err != nil {
		return nil, err
	}
	s := &session{Options: opts, kind: kind, place: place}
	if place.Bare {
		if place.WhyBare != "" {
			s.say("KV is not being kept: %s", place.WhyBare)
		}
		return nil, process.Become(opts.Command)
	}
	listeners, err := listen(place)
	if err != nil {
		return nil, err
	}
	defer closeAll(listeners)
	return s.serve(ctx, listeners)
}

func recognise(opts Options) (kind string, place *backend.Relocation, err error) {
	for _, at := range []int{0, max(process.ProgramAt(opts.Command), 0)} {
		if _, err := exec.LookPath(opts.Command[at]); err != nil {
			return "", nil, fmt.Errorf("%w; install it, or give its full path", err)
		}
	}
	for _, e := range opts.Engines {
		if e.Relocate == nil {
			continue
		}
		if place, err := e.Relocate(opts.Command); place != nil || err != nil {
			return e.Kind, place, err
		}
	}
	if last := opts.Command[len(opts.Command)-1]; slices.Contains([]string{"-h", "--help", "--version"}, last) {
		return "", &backend.Relocation{Bare: true}, nil
	}
	return "", nil, fmt.Errorf("%q %w", opts.Command[:min(len(opts.Command), 2)], ErrUnknownCommand)
}

// ErrUnknownCommand means that no engine took the command for its own.
var ErrUnknownCommand = errors.New("starts no engine that `run` knows")

// session is one run. Only serve's goroutine uses it.
type session struct {
	Options
	kind  string
	place *backend.Relocation
	url   string // the clients'

	private      backend.Private
	front        *front
	engine       *process.Process
	link         *link
	needsSaving  bool
	announcement *running.Announcement
	said         string
}

func (s *session) say(format string, args ...any) {
	fmt.Fprintf(s.Messages, "rekindle: "+format+"\n", args...)
}

func (s *session) serve(ctx context.Context, listeners []net.Listener) (*os.ProcessState, error) {
	stops, others := notify(process.StopSignals), notify(process.OtherSignals)
	notify([]os.Signal{syscall.SIGPIPE}) // a closed log must not end the run before its engine
	s.url = "unix:" + listeners[0].Addr().String()
	if address, isTCP := listeners[0].Addr().(*net.TCPAddr); isTCP {
		s.url = running.URL(address, s.place.CertFile != "" && s.place.KeyFile != "")
	}
	s.Name = cmp.Or(s.Name, s.url)
	if awaitOrphans(ctx, s.CacheDir); ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	port, claim, err := privatePort(s.Name)
	if err != nil {
		return nil, err
	}
	defer claim.Close()
	base := fmt.Sprintf("http://127.0.0.1:%d", port)
	s.private = backend.Private{Port: port, CacheDir: s.CacheDir, Run: s.RunCommand, Config: backend.Config{Guest: s.Name, URL: base + s.place.Prefix}}
	s.front = newFront(s.place, base)
	s.front.model = s.RunnerOf
	if err := s.start(false); err != nil {
		return nil, err
	}
	server := &http.Server{Handler: s.front, ReadHeaderTimeout: 20 * time.Second, IdleTimeout: 2 * time.Minute, ErrorLog: noLog}
	for _, l := range listeners {
		go server.Serve(l) //nolint:errcheck // it ends with the server
	}

	var asked os.Signal
	for asked == nil && s.engine.Err() == nil && err == nil {
		select {
		case n := <-s.link.News:
			err = s.hear(n)
		case other := <-others:
			s.engine.Signal(other)
		case asked = <-stops:
		case <-s.engine.Done():
		}
	}
	s.stop(server, asked, stops)
	if state := s.engine.State(); err == nil && asked == nil && !state.Success() && s.RunnerOf == "" {
		s.say("the engine has ended (%s); see its own output for the cause, and try its command without rekindle", state)
	}
	return s.engine.State(), err
}

// notify leaves out a signal that is ignored, as under nohup, so that the engine inherits that.
func notify(signals []os.Signal) <-chan os.Signal {
	c := make(chan os.Signal, 2)
	for _, s := range signals {
		if !signal.Ignored(s) {
			signal.Notify(c, s)
		}
	}
	return c
}

// start starts the engine, and has it join a host meanwhile.
func (s *session) start(withOwnCache bool) (err error) {
	moved := s.place.Command(s.private, s.Persist)
	if _, missing := os.Stat(s.cannotSaveMark()); moved.NeedsSaving && (withOwnCache || missing == nil) {
		moved = s.place.Command(s.private, false)
	}
	if moved.NotSaving != "" {
		s.say("KV is not being kept: %s", moved.NotSaving)
	}
	engine, err := process.Start(process.Spec{Command: moved.Args, Env: moved.Env, Foreground: true})
	if err != nil {
		return err
	}
	if err := engine.Guard(orphanLimit); err != nil {
		s.say("if all of rekindle is killed, the engine will stay: %v", err)
	}
	info, _ := process.Describe(engine.PID()) // one that has ended already is noticed next
	h := hello{Name: s.Name, Kind: s.kind, URL: s.private.Config.URL, SlotDir: moved.SlotDir, PID: info.PID, Started: info.Started}
	if len(s.place.Keys) > 0 {
		h.APIKey = s.place.Keys[0]
	}
	s.engine, s.needsSaving, s.link = engine, moved.NeedsSaving, startLink(&s.Options, h)
	s.limitWait(false)
	return nil
}

// limitWait is for a runner, which is unloaded by killing this run and waiting for the engine. With no host to save that, it is to end at once.
func (s *session) limitWait(hasHost bool) {
	if s.RunnerOf != "" && hasHost {
		s.engine.SetGrace(orphanLimit)
	} else if s.RunnerOf != "" {
		s.engine.SetGrace(0)
	}
}

// cannotSaveMark is a file that stands while this command is known not to save, so that its model is loaded twice only once.
func (s *session) cannotSaveMark() string {
	command := process.WithoutOptions(s.Command, func(flag string) bool { return flag == "--port" })
	return filepath.Join(s.CacheDir, fmt.Sprintf("cannot-save-%016x", xxhash.Sum64String(fmt.Sprintf("%q", command))))
}

// hear acts on what the link says.
func (s *session) hear(n news) error {
	s.useHost(n)
	s.limitWait(n.Path != "")
	if n.lost || n.Path != "" && !n.Up {
		return nil
	}
	if !s.front.isSettled() {
		if n.NotSaving != "" && s.needsSaving {
			return s.restartWithOwnCache(n)
		}
		if n.NotSaving == "" {
			_ = os.Remove(s.cannotSaveMark()) // usually there is none
		}
		close(s.front.settled)
	}
	if s.RunnerOf != "" {
		if n.NotSaving != s.said && n.NotSaving != "" {
			s.say("the KV of %s is not being kept: %s", s.RunnerOf, n.NotSaving)
		}
		s.said = n.NotSaving
		return nil
	}
	state := "its KV is kept in " + s.CacheDir
	if n.NotSaving != "" {
		state = "KV is not being kept: " + n.NotSaving
	}
	if n.Path != "" {
		state = fmt.Sprintf("the dashboard is at %s/rekindle/, and %s", s.url, state)
	}
	if state != s.said {
		s.said = state
		s.say("the engine is at %s; %s", s.url, state)
	}
	return nil
}

// useHost sends requests to the host that n names, or to none, and lets commands find it through this run.
func (s *session) useHost(n news) {
	base := ""
	if n.Path != "" {
		base = n.host.Control + n.Path
	}
	if old := s.front.host.Load(); old != nil && old.Base() == base {
		return
	}
	if old := s.front.host.Swap(nil); old != nil {
		old.Close()
	}
	if s.announcement != nil {
		s.announcement.Close()
		s.announcement = nil
	}
	if base != "" {
		s.front.host.Store(backend.NewClient(base, ""))
	}
	if base != "" && s.RunnerOf == "" {
		self := running.Proxy{URL: s.url + s.place.Prefix, Control: base, Token: n.host.Token}
		s.announcement = running.Announce(s.CacheDir, self, slog.New(slog.DiscardHandler))
	}
}

// restartWithOwnCache is for an engine that has given up its own cache in vain. No request has reached it yet.
func (s *session) restartWithOwnCache(n news) error {
	s.say("starting the engine again with its own cache, because KV cannot be kept: %s", n.NotSaving)
	if n.Path != "" {
		_ = os.WriteFile(s.cannotSaveMark(), nil, 0o600) // without it, the next start tries again
	}
	s.useHost(news{})
	s.engine.Stop(10 * time.Second)
	await(s.link.Close(), nil)
	return s.start(true)
}

// stop saves, and only then gives the engine the signal that was asked for. Each further signal cuts the waiting short.
func (s *session) stop(server *http.Server, asked os.Signal, more <-chan os.Signal) {
	streams, cancel := context.WithTimeout(context.Background(), streamPatience)
	defer cancel()
	if server.Shutdown(streams) != nil {
		server.Close()
	}
	s.useHost(news{})
	s.front.engine.Close() // a server may wait for its idle connections before it exits
	saved, unlinked := s.link.Save()
	select {
	case <-saved:
	case <-unlinked:
	case <-s.engine.Done():
	case <-more:
	case <-time.After(orphanLimit):
	}
	for s.engine.Err() == nil {
		s.engine.Signal(asked)
		select {
		case asked = <-more:
		case <-s.engine.Done():
		}
	}
	process.AwaitGroupExit(s.engine.PID()) // a worker may still hold the memory that the next engine needs
	await(s.link.Close(), more)
}

func await(done <-chan struct{}, signals <-chan os.Signal) {
	select {
	case <-done:
	case <-signals:
	case <-time.After(orphanLimit):
	}
}
