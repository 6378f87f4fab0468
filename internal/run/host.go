package run

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"rekindle/backend"
	"rekindle/backend/process"
	"rekindle/proxy"
)

// A host that was started for runs waits this long for the first, and for the next after one that was killed, as in a swap.
const hostPatience = 3 * time.Second

// Host lets runs use the proxy that has the store. It is the handler of that proxy's control listener.
type Host struct {
	proxy    *proxy.Proxy
	hasToken func(http.Header) bool
	forRuns  bool

	life   context.Context
	end    context.CancelFunc
	visits sync.WaitGroup
	guests sync.Map // by secret

	mu      sync.Mutex
	runs    int
	orphans int
	idle    *time.Timer
	last    net.Conn // that of the last run, which waits for this process to end
}

// NewHost returns a proxy's host. One that is forRuns serves nobody else without the token, and ends with its last run.
func NewHost(p *proxy.Proxy, token string, forRuns bool) *Host {
	h := &Host{proxy: p, hasToken: proxy.KeyCheck([]string{token}), forRuns: forRuns}
	h.life, h.end = context.WithCancel(context.Background())
	h.idle = time.AfterFunc(hostPatience, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if forRuns && h.runs == 0 {
			h.end()
		}
	})
	return h
}

// Done is closed when a host that is for runs has none left.
func (h *Host) Done() <-chan struct{} { return h.life.Done() }

// Close saves the KV of the engines that are still there, and leaves them running. Their runs find another host.
func (h *Host) Close() {
	h.mu.Lock()
	h.end()
	h.mu.Unlock()
	h.visits.Wait()
	h.idle.Stop()
}

func (h *Host) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch path := r.URL.Path; {
	case strings.HasPrefix(path, guestPaths):
		h.serveGuest(w, r)
	case (h.forRuns || path == joinPath || path == quietPath) && !h.hasToken(r.Header):
		http.Error(w, "This address is for rekindle's own commands.", http.StatusUnauthorized)
	case path == joinPath:
		h.join(w)
	case path == quietPath:
		for h.hasOrphans() && r.Context().Err() == nil {
			time.Sleep(2 * time.Millisecond)
		}
	default:
		h.proxy.ServeHTTP(w, r)
	}
}

func (h *Host) serveGuest(w http.ResponseWriter, r *http.Request) {
	secret, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, guestPaths), "/")
	guest, ok := h.guests.Load(secret)
	if !ok {
		w.WriteHeader(http.StatusMisdirectedRequest)
		return
	}
	if peer := r.Header.Get(peerHeader); peer != "" {
		r.RemoteAddr = peer
	}
	http.StripPrefix(guestPaths+secret, guest.(http.Handler)).ServeHTTP(w, r)
}

func (h *Host) hasOrphans() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.orphans > 0
}

func (h *Host) countOrphans(change int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.orphans += change
}

func (h *Host) join(w http.ResponseWriter) {
	if !h.enter() {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		h.leave(nil, false)
		return
	}
	fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", protocol)
	h.leave(conn, h.attend(conn))
}

func (h *Host) enter() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.life.Err() != nil {
		return false
	}
	h.runs++
	h.visits.Add(1)
	return true
}

func (h *Host) leave(conn net.Conn, saidBye bool) {
	defer h.visits.Done()
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.runs--; h.runs == 0 && h.forRuns && saidBye {
		h.last = conn
		h.end()
		return
	}
	h.idle.Reset(hostPatience)
	if conn != nil {
		conn.Close()
	}
}

// attend serves one run until that has gone, or the host ends.
func (h *Host) attend(conn net.Conn) (saidBye bool) {
	defer context.AfterFunc(h.life, func() { _ = conn.SetReadDeadline(time.Now()) })() // it fails only if conn is closed
	in := json.NewDecoder(conn)
	var engine hello
	if in.Decode(&engine) != nil {
		return false
	}
	stopping, stop := context.WithCancel(h.life)
	var saved sync.WaitGroup
	saved.Go(func() { h.keep(stopping, engine, conn) })

	var err error
	for next := (order{}); err == nil && !saidBye; saidBye = next.Bye {
		err = in.Decode(&next)
		stop()
	}
	stop()
	orphan := err != nil && h.life.Err() == nil
	if orphan {
		h.countOrphans(1)
		defer h.countOrphans(-1)
	}
	saved.Wait()
	if orphan {
		process.Info{PID: engine.PID, Started: engine.Started}.KillGroup()
	}
	return saidBye
}

// keep has the proxy serve an engine and report on it until ctx ends, and then saves its KV.
func (h *Host) keep(ctx context.Context, engine hello, run io.Writer) {
	c := backend.Config{Guest: engine.Name, Kind: engine.Kind, URL: engine.URL, APIKey: engine.APIKey, SlotDir: engine.SlotDir}
	guest := h.proxy.Admit(c)
	for n := 2; guest == nil; n++ {
		c.Guest = fmt.Sprintf("%s (%d)", engine.Name, n)
		guest = h.proxy.Admit(c)
	}
	secret, out := rand.Text(), json.NewEncoder(run)
	h.guests.Store(secret, guest)
	for told := (report{}); ctx.Err() == nil; {
		status, changed := guest.Status()
		if now := (report{Path: guestPaths + secret, Up: status.Up, NotSaving: status.NotSaving}); now != told {
			told = now
			_ = out.Encode(now) // the reader finds out that the run has gone
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	h.guests.Delete(secret)
	saving, cancel := context.WithTimeout(context.Background(), savePatience)
	defer cancel()
	guest.Leave(saving)
	_ = out.Encode(report{Saved: true}) // likewise
}
