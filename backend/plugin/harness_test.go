package plugin

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"rekindle/backend"
	"rekindle/cache"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	testBlockTokens = 16
	testFingerprint = "weights"
)

// bed is a real store and hub, with an engine that only answers /health.
type bed struct {
	tb      testing.TB
	store   *cache.Store
	hub     *Hub
	adapter *adapter
	dialect *fakeDialect
}

type bedOptions struct {
	maxSize   int64
	dir       string
	config    Config
	noPersist bool
}

func newBed(tb testing.TB, options bedOptions) *bed {
	tb.Helper()
	store, err := cache.Open(cache.Options{Dir: cmp.Or(options.dir, tb.TempDir()), MaxSize: cmp.Or(options.maxSize, 1<<30)})
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { store.Close() })
	b := &bed{tb: tb, store: store, hub: NewHub(options.config)}
	b.adapter, b.dialect = b.addBackend(!options.noPersist)
	return b
}

func (b *bed) addBackend(persist bool) (*adapter, *fakeDialect) {
	engine := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	env := backend.Env{
		Config: backend.Config{URL: engine.URL}, Client: backend.NewClient(engine.URL, ""),
		Store: b.store, Persist: persist, Log: slog.New(slog.DiscardHandler),
	}
	dialect := &fakeDialect{}
	a := b.hub.Adapter(env, "fake", dialect, noPlugin{}).(*adapter)
	b.tb.Cleanup(func() {
		a.Close()
		env.Client.Close()
		engine.Close()
	})
	return a, dialect
}

type noPlugin struct{ backend.Adapter }

func (noPlugin) Identify(context.Context) (backend.Identity, error) {
	return backend.Identity{Run: "plain"}, nil
}

func (noPlugin) Begin(_ context.Context, req backend.Request) (backend.Admission, error) {
	return backend.Admission{ActiveRequest: backend.PlainRequest{Engine: backend.Identity{Run: "plain"}}, Body: req.Body}, nil
}

func (noPlugin) Close() {}

type fakeDialect struct {
	onErrand func(Ticket, []int32)
	mu       sync.Mutex
	tagged   Ticket // the latest
}

func (d *fakeDialect) Tag(_ *backend.Request, ticket Ticket) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.tagged = ticket
}

func (*fakeDialect) Model(context.Context) (string, error) { return "model", nil }
func (d *fakeDialect) Errand(_ context.Context, ticket Ticket, tokens []int32) error {
	if d.onErrand != nil {
		d.onErrand(ticket, tokens)
	}
	return nil
}

func (b *bed) begin(req backend.Request) *request {
	b.tb.Helper()
	t, err := b.adapter.Begin(b.tb.Context(), req)
	if err != nil {
		b.tb.Fatal(err)
	}
	return t.ActiveRequest.(*request)
}

// fakePlugin speaks the protocol by hand.
type fakePlugin struct {
	*stream
	tb testing.TB
}

func (b *bed) dial(network, address string) *fakePlugin {
	b.tb.Helper()
	conn, err := net.Dial(network, address)
	if err != nil {
		b.tb.Fatal(err)
	}
	b.tb.Cleanup(func() { conn.Close() })
	return &fakePlugin{newStream(conn), b.tb}
}

func (b *bed) socket() string { return filepath.Join(b.store.Dir(), socketName) }

// connect announces a plugin. An empty url leaves the proxy to find out whose it is.
func (b *bed) connect(boot, url string) *fakePlugin {
	b.tb.Helper()
	return b.announce(boot, announcement{Backend: url, Fingerprints: []string{testFingerprint}})
}

func (b *bed) announce(boot string, plugin announcement) *fakePlugin {
	b.tb.Helper()
	p := b.dial("unix", b.socket())
	plugin.Engine, plugin.Started = "fake", float64(time.Now().UnixMicro())
	p.call(message{Op: "hello", Version: version, Boot: boot}, nil)
	p.call(message{Op: "announce", Plugin: &plugin}, nil)
	// As the backend's watcher would, have the model noted before any request. That counts as a pending save.
	b.adapter.server.mu.Lock()
	b.adapter.plugin()
	b.adapter.server.mu.Unlock()
	b.store.History().Flush()
	return p
}

func (p *fakePlugin) call(m message, tokens []int32) message {
	p.tb.Helper()
	if err := p.send(m, tokenBytes(tokens)); err != nil {
		p.tb.Fatal(err)
	}
	reply, _ := p.next()
	return reply
}

func (p *fakePlugin) next() (message, []byte) {
	p.tb.Helper()
	m, size, err := readHeader(p)
	body := make([]byte, size)
	if err == nil {
		_, err = io.ReadFull(p, body)
	}
	if err != nil {
		p.tb.Fatal(err)
	}
	return m, body
}

func about(op, id string) message {
	return message{Op: op, ID: id, Fingerprint: testFingerprint, BlockTokens: testBlockTokens, Blocks: true}
}

func (p *fakePlugin) match(active *request, tokens []int32, have int) int {
	m := about("match", active.ticket.ID)
	m.Begin, m.Have = true, have
	return p.call(m, tokens).Tokens
}

// save returns which blocks the store asked for.
func (p *fakePlugin) save(m message, tokens []int32) (first, count int) {
	p.tb.Helper()
	want := p.call(m, tokens)
	for i := range want.Count {
		if err := p.send(message{Op: "block"}, payload(want.First+i)); err != nil {
			p.tb.Fatal(err)
		}
	}
	if reply, _ := p.next(); reply.Op != "end" {
		p.tb.Fatalf("the save ended with %+v", reply)
	}
	return want.First, want.Count
}

// serve is a whole request that finds nothing in memory. It returns the tokens on offer.
func (b *bed) serve(p *fakePlugin, req backend.Request, tokens []int32) int {
	active := b.begin(req)
	offered := p.match(active, tokens, 0)
	active.Finish(backend.NoCounts)
	p.save(about("save", active.ticket.ID), tokens)
	p.call(message{Op: "done", ID: active.ticket.ID}, nil)
	return offered
}

func tokenBytes(tokens []int32) []byte {
	body, _ := binary.Append(nil, binary.LittleEndian, tokens)
	return body
}

func payload(block int) []byte { return bytes.Repeat([]byte{byte(block)}, 1000) }

func prompt(first int32, blocks int) []int32 {
	tokens := make([]int32, blocks*testBlockTokens)
	for i := range tokens {
		tokens[i] = first + int32(i)
	}
	return tokens
}

func equal[T comparable](tb testing.TB, what string, got, want T) {
	tb.Helper()
	if got != want {
		tb.Errorf("%s is %v, want %v", what, got, want)
	}
}

func eventually(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("never: %s", what)
		}
	}
}
