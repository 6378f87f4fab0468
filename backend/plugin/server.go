package plugin

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"rekindle/cache"
)

const (
	upkeepEvery       = time.Second
	helloTimeout      = 5 * time.Second
	socketBufferBytes = 4 << 20
)

// announcement is what a plugin says of its engine.
type announcement struct {
	Engine       string   `json:"engine"`
	Boot         string   `json:"boot"`
	Started      float64  `json:"started"`
	Backend      string   `json:"backend"`
	Model        string   `json:"model"`
	Fingerprints []string `json:"fingerprints"`
	Declined     string   `json:"declined"`
	Lossy        bool     `json:"lossy"`
	Capacity     int      `json:"capacity"`
	// Shortest is the fewest tokens of a prompt that it can restore anything of.
	Shortest int `json:"shortest"`
	// Snapshots means that the engine computes whatever a prompt has past its last snapshot, in an errand too.
	Snapshots bool `json:"snapshots"`
	// Findable means that its engine gives the boot when asked, so that it need not be probed for.
	Findable bool `json:"findable"`
	// Detached means that the engine runs bare. Only its launcher speaks, to say why.
	Detached bool `json:"detached"`
	// Ahead is how it stops a prefill that no client waits for; "" if it cannot do one.
	Ahead string `json:"ahead"`
	// Recomputes means that it takes the errand of that name.
	Recomputes bool `json:"recomputes"`
	// Identity is what it knows of its model. Its names and fingerprints are those above.
	Identity cache.Model `json:"identity"`

	own     []string // the Fingerprints that it gave, once noteModel has replaced them
	notedBy *adapter
}

// server answers the plugins of one store.
type server struct {
	store   cache.KV
	config  Config
	log     *slog.Logger
	repeats repeats
	sizes   modelSizes
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	// spareRing is kept between loads, because a new one takes milliseconds to make.
	spareRing atomic.Pointer[ring]

	// Only upkeep uses these once it runs.
	socket *socketFile
	tcp    net.Listener

	mu        sync.Mutex // guards the rest, and the requests' and adapters' progress
	backends  map[string]int
	plugins   map[*session]*announcement
	requests  map[string]*request
	listenErr error
	refusal   error // of the last plugin that was turned away
}

func newServer(store cache.KV, config Config, log *slog.Logger) *server {
	s := &server{
		store: store, config: config, log: log,
		backends: map[string]int{}, plugins: map[*session]*announcement{}, requests: map[string]*request{},
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.listen()
	s.running.Go(s.upkeep)
	return s
}

func (s *server) close() {
	s.stop()
	s.running.Wait()
	s.keepRing(nil)
	s.abandon(func(*request) bool { return true })
}

func (s *server) upkeep() {
	ticker := time.NewTicker(upkeepEvery)
	defer ticker.Stop()
	for {
		select {
		case now := <-ticker.C:
			s.listen()
			s.abandon(func(req *request) bool { return req.finished && req.saving == 0 && now.Sub(req.heard) > silenceLimit })
		case <-s.ctx.Done():
			if s.socket != nil {
				s.socket.Close()
			}
			if s.tcp != nil {
				s.tcp.Close()
			}
			return
		}
	}
}

// listen opens what is not open, such as a socket that was deleted with its directory.
func (s *server) listen() {
	var socketErr, tcpErr error
	if s.socket != nil && !s.socket.exists() {
		s.socket.Close()
		s.socket = nil
	}
	if s.socket == nil {
		if s.socket, socketErr = listenIn(s.store.Dir()); socketErr == nil {
			socket := s.socket
			s.running.Go(func() { s.accept(socket, false) })
		}
	}
	if s.tcp == nil && s.config.Listen != "" {
		if s.tcp, tcpErr = net.Listen("tcp", s.config.Listen); tcpErr == nil {
			s.running.Go(func() { s.accept(s.tcp, true) })
		}
	}
	err := errors.Join(socketErr, tcpErr)
	s.mu.Lock()
	known := s.listenErr != nil
	s.listenErr = err
	s.mu.Unlock()
	if err != nil && !known {
		s.store.Failed("listen for engine plugins", err)
	}
}

func (s *server) accept(listener net.Listener, needsToken bool) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(100 * time.Millisecond) // out of descriptors, for now
			continue
		}
		if unix, ok := conn.(*net.UnixConn); ok {
			_ = unix.SetWriteBuffer(socketBufferBytes) // the default is only slower
		}
		s.running.Go(func() { s.serve(conn, needsToken) })
	}
}

// serve answers one connection's calls, until it closes or breaks the protocol.
func (s *server) serve(conn net.Conn, needsToken bool) {
	defer conn.Close()
	defer context.AfterFunc(s.ctx, func() { conn.Close() })()
	c := &session{server: s, stream: newStream(conn)}
	defer s.farewell(c)
	err := c.greet(needsToken)
	for err == nil {
		if c.awaitCall() != nil {
			return
		}
		err = c.answer()
	}
	if errors.Is(err, errCutShort) {
		return // the plugin would take another frame for the rest of the body
	}
	_ = c.send(message{Op: "error", Error: err.Error()}, nil) // the plugin may have gone
}

func (c *session) greet(needsToken bool) error {
	_ = c.conn.SetReadDeadline(time.Now().Add(helloTimeout)) // the read fails too
	hello, size, err := readHeader(c.reader)
	if err != nil {
		return err
	}
	given, want := sha256.Sum256([]byte(hello.Token)), sha256.Sum256([]byte(c.server.config.Token))
	switch {
	case hello.Op != "hello" || size != 0:
		return errors.New("the first frame must be hello")
	case needsToken && subtle.ConstantTimeCompare(given[:], want[:]) != 1:
		return errors.New("wrong token; set REKINDLE_TOKEN to the proxy's plugins.token")
	case hello.Version != version:
		err := fmt.Errorf("the plugin speaks protocol %d and rekindle %d; install both from one release", hello.Version, version)
		c.server.mu.Lock()
		c.server.refusal = err
		c.server.mu.Unlock()
		return err
	}
	c.boot = hello.Boot
	return c.send(message{Op: "hello", Version: version, Revision: revision}, nil)
}

// farewell gives up the saves of an engine whose last announcement has gone.
func (s *server) farewell(c *session) {
	s.mu.Lock()
	_, announced := s.plugins[c]
	delete(s.plugins, c)
	gone := announced && s.newest(func(p *announcement) bool { return p.Boot == c.boot }) == nil
	s.mu.Unlock()
	if gone {
		s.abandon(func(req *request) bool { return req.boot == c.boot })
	}
}

// newest picks among the plugins that fit: a dead server's workers may linger beside its successor.
// The caller holds mu.
func (s *server) newest(fits func(*announcement) bool) (found *announcement) {
	for _, p := range s.plugins {
		if fits(p) && (found == nil || p.Started > found.Started) {
			found = p
		}
	}
	return found
}

// abandon stops waiting for the plugin's word on some requests.
func (s *server) abandon(which func(*request) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, req := range s.requests {
		if req.open > 0 && which(req) {
			req.open = 0
			if !req.ticket.NoStore {
				s.store.CountDrop()
			}
			req.settle()
		}
	}
}
