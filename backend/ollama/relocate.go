package ollama

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"path"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"rekindle/backend"
	"rekindle/backend/process"
)

// relocate reads an Ollama command for `rekindle run`.
func relocate(command []string) (*backend.Relocation, error) {
	at := process.ProgramAt(command)
	if at < 0 || process.ProgramName(command[at]) != "ollama" {
		return nil, nil
	}
	before, args := command[:at], command[at+1:]
	switch {
	case slices.ContainsFunc(args, func(arg string) bool {
		return slices.Contains([]string{"-h", "--help", "help", "-v", "--version"}, arg)
	}):
		return &backend.Relocation{Bare: true}, nil
	case len(args) == 0 || args[0] != "serve" && args[0] != "start":
		return nil, errors.New("only Ollama's server has KV to keep; start `rekindle run -- ollama serve`, and use its other commands as before")
	case runtime.GOOS == "windows":
		return &backend.Relocation{Bare: true, WhyBare: "rekindle reaches Ollama's runners only on Linux and macOS; run both in WSL"}, nil
	}
	installed, err := findInstallation(command[at])
	if err != nil {
		return &backend.Relocation{Bare: true, WhyBare: err.Error()}, nil //nolint:nilerr // Ollama still runs
	}
	host, _ := process.Info{Env: process.Environ(command)}.Option(hostVariable)
	for _, arg := range before {
		if value, ok := strings.CutPrefix(arg, hostVariable+"="); ok {
			host = value
		}
	}
	address, err := net.ResolveTCPAddr("tcp", listenAddress(host))
	if err != nil {
		return nil, fmt.Errorf("%w; set %s to an address of this machine", err, hostVariable)
	}
	var start startup
	return &backend.Relocation{
		Listen:  []backend.Listen{{Network: "tcp", Address: address.String()}},
		IfTaken: "stop the Ollama app or service (`sudo systemctl stop ollama`), or set " + hostVariable + " to another port",
		Direct: func(w http.ResponseWriter, r *http.Request) bool {
			return admit(w, r, address.IP.IsLoopback()) && start.await(r.Context())
		},
		Command: func(private backend.Private, _ bool) (moved backend.Moved) {
			start.address = fmt.Sprintf("127.0.0.1:%d", private.Port)
			moved.Env = []string{hostVariable + "=" + start.address}
			program, err := installed.mirror(private.CacheDir, private.Run[0])
			if err == nil {
				moved.Env = append(moved.Env, orders{Server: installed.server(), CacheDir: private.CacheDir, Run: private.Run[1:]}.variable())
			} else {
				program, moved.NotSaving = command[at], fmt.Sprintf("%v; give a --cache-dir that can be written, and that programs may run from", err)
			}
			if at > 0 { // what stands before Ollama may set variables, or clear them
				before = slices.Concat(command[:at], []string{"env"}, moved.Env)
			}
			moved.Args = slices.Concat(before, []string{program}, args)
			return moved
		},
	}, nil
}

// startup holds requests back until Ollama has its private port. Bare, Ollama answers whoever can connect, so scripts
// wait only for its port, and its clients give up at an error.
type startup struct {
	address string // set before the first request
	over    atomic.Bool
}

// await reports whether Ollama has listened before ctx ended. If Ollama exits, the run does, and that ends each request.
func (s *startup) await(ctx context.Context) bool {
	for !s.over.Load() {
		if conn, err := new(net.Dialer).DialContext(ctx, "tcp", s.address); err == nil {
			conn.Close()
			s.over.Store(true)
			break
		}
		select {
		case <-ctx.Done():
			return false
		case <-time.After(5 * time.Millisecond):
		}
	}
	return true
}

// localOnly is the route that Ollama serves only to clients on its own machine.
const localOnly = "/api/codex"

// admit restores two of Ollama's checks that its move to a loopback port would change. It reports whether r may go on.
func admit(w http.ResponseWriter, r *http.Request, onLoopback bool) bool {
	if onLoopback {
		return true
	}
	// Behind rekindle, every client would seem to be on this machine.
	peer, _ := netip.ParseAddrPort(r.RemoteAddr) // the zero address is no loopback
	isLocalOnly := strings.HasPrefix(r.URL.Path, localOnly) || strings.HasPrefix(path.Clean(r.URL.Path), localOnly)
	if isLocalOnly && !peer.Addr().IsLoopback() {
		http.Error(w, `{"error":"Ollama serves this route only to its own machine."}`, http.StatusForbidden)
		return false
	}
	// On a loopback port, Ollama refuses names other than its machine's. On the address that the user chose, it takes any.
	if origin := r.Header.Get("Origin"); origin == "http://"+r.Host || origin == "https://"+r.Host {
		r.Header.Del("Origin") // it would no longer be seen to be the same origin
	}
	r.Host = "127.0.0.1"
	return true
}
