package vllm

import (
	"encoding/binary"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/plugin"
	"rekindle/cache"
)

// literalPlugin sends frames as text, so that no change to the proxy's own types can hide a change to the protocol.
type literalPlugin struct {
	t       *testing.T
	conn    net.Conn
	store   *cache.Store
	adapter backend.Adapter
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (p literalPlugin) send(header string, body []byte) {
	p.t.Helper()
	frame := binary.LittleEndian.AppendUint32(nil, uint32(len(header)))
	frame = binary.LittleEndian.AppendUint64(frame, uint64(len(body)))
	_, err := p.conn.Write(append(append(frame, header...), body...))
	must(p.t, err)
}

// expect reads a frame. Its header must have the given fields, and may have more.
func (p literalPlugin) expect(fields, body string) {
	p.t.Helper()
	var size struct {
		Header uint32
		Body   uint64
	}
	must(p.t, binary.Read(p.conn, binary.LittleEndian, &size))
	frame := make([]byte, uint64(size.Header)+size.Body)
	_, err := io.ReadFull(p.conn, frame)
	must(p.t, err)
	same := string(frame[size.Header:]) == body
	for key, want := range gjson.Parse(fields).Map() {
		same = same && gjson.GetBytes(frame[:size.Header], key).Raw == want.Raw
	}
	if !same {
		p.t.Fatalf("got the frame %s, want %s%s", frame, fields, body)
	}
}

// attach connects to a new store as the first release's connector did.
func attach(t *testing.T) literalPlugin {
	dir, err := os.MkdirTemp("/tmp", "store") // short enough for a socket
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	store, err := cache.Open(cache.Options{Dir: dir, MaxSize: 1 << 26})
	must(t, err)
	t.Cleanup(func() { store.Close() })
	engine := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(engine.Close)
	client := backend.NewClient(engine.URL, "")
	t.Cleanup(client.Close)
	adapter := Engine(plugin.NewHub(plugin.Config{})).New(backend.Env{
		Config: backend.Config{URL: engine.URL}, Client: client, Store: store, Persist: true, Log: slog.New(slog.DiscardHandler),
	})
	t.Cleanup(adapter.Close)
	conn, err := net.Dial("unix", filepath.Join(dir, "plugin.sock"))
	must(t, err)
	t.Cleanup(func() { conn.Close() })

	p := literalPlugin{t, conn, store, adapter}
	p.send(`{"op": "hello", "version": 1, "token": "", "boot": "b"}`, nil)
	p.expect(`{"op": "hello"}`, "")
	p.send(`{"op": "announce", "plugin": {"engine": "vllm", "boot": "b", "model": "m", "fingerprints": ["weights"], `+
		`"declined": "", "lossy": false, "capacity": 4096, "backend": "`+engine.URL+`", "started": 1.5}}`, nil)
	p.expect(`{"op": "end"}`, "")
	return p
}

// begin returns the fields that name a new request's chain, and a function that ends it and counts the restored tokens.
func (p literalPlugin) begin() (chain string, finish func() int) {
	req := backend.Request{Body: []byte(`{}`), Header: http.Header{}, Tenant: "team", Salt: "salt"}
	active, err := p.adapter.Begin(p.t.Context(), req)
	must(p.t, err)
	id := gjson.GetBytes(active.Body, "kv_transfer_params.rekindle.id").Raw
	return `"id": ` + id + `, "fingerprint": "weights", "block_tokens": 16`, func() int { return active.Finish(backend.NoCounts).Restored }
}

func countTo(n int32) (tokens []int32, body []byte) {
	for token := range n {
		tokens, body = append(tokens, token), binary.LittleEndian.AppendUint32(body, uint32(token))
	}
	return tokens, body
}

// The store's own tests hold a namespace to the keys that a release gave it. This one holds a request to its namespace.
func TestTheFirstReleasesPluginLoadsWhatThatReleaseStoredAndSavesBesideIt(t *testing.T) {
	p := attach(t)
	tokens, body := countTo(48)
	chain := cache.Chain{Namespace: cache.Namespace{Fingerprint: "weights", Tenant: "team", Salt: "salt"}, BlockTokens: 16, Tokens: tokens[:32]}
	must(t, p.store.Save(t.Context(), chain, func(i int) ([]byte, error) { return fmt.Append(nil, "block ", i), nil }))

	about, finish := p.begin()
	id, _, _ := strings.Cut(about, ",")
	p.send(`{"op": "match", `+about+`, "have": 0, "begin": true, "ranks": [], "blocks": true, "snapshot": false}`, body)
	p.expect(`{"op": "end", "tokens": 32}`, "")
	p.send(`{"op": "load", `+about+`, "first": 1}`, body[:4*32])
	p.expect(`{"op": "block", "tokens": 16, "used": 16}`, "block 1")
	p.expect(`{"op": "end"}`, "")
	p.send(`{"op": "report", `+id+`, "tokens": 32, "seconds": 0.01, "failed": ""}`, nil)
	p.expect(`{"op": "end"}`, "")
	if got := finish(); got != 32 {
		t.Errorf("%d tokens count as restored, want 32", got)
	}

	p.send(`{"op": "save", `+about+`, "behind": false}`, body)
	p.expect(`{"op": "want", "first": 2, "count": 1}`, "")
	p.send(`{"op": "block"}`, []byte("block 2"))
	p.expect(`{"op": "end"}`, "")
	p.send(`{"op": "done", `+id+`, "tokens": 16, "seconds": 0.01, "dropped": false, "failed": ""}`, nil)
	p.expect(`{"op": "end"}`, "")
	chain.Tokens = tokens
	if got := p.store.Match(chain).Tokens; got != 48 {
		t.Errorf("the store has %d tokens, want 48", got)
	}
}

// At the end of a chunk, a chunked window holds nothing.
func TestASnapshotOfNoBytesIsKeptAndLoadsWithNoPart(t *testing.T) {
	p := attach(t)
	_, body := countTo(64)
	about, finish := p.begin()
	defer finish()
	p.send(`{"op": "save_snapshot", `+about+`}`, body)
	p.expect(`{"op": "want", "count": 1}`, "")
	p.send(`{"op": "part"}`, nil)
	p.expect(`{"op": "end"}`, "")
	p.send(`{"op": "match", `+about+`, "snapshot": true}`, body)
	p.expect(`{"op": "end", "tokens": 64}`, "")
	p.send(`{"op": "load_snapshot", `+about+`}`, body)
	p.expect(`{"op": "end"}`, "")
}
