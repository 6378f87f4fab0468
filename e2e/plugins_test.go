//go:build e2e

package e2e

import (
	"bytes"
	byteorder "encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"
	bolt "go.etcd.io/bbolt"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

// pluginRig is a proxy with vLLM or MLX behind it. A start of vLLM takes most of a
// minute, so each engine's proofs are the steps of one test, in order, on one rig.
type pluginRig struct {
	*rig.Rig
	model string // a folder, and the name that requests give
}

func startPlugin(t testing.TB, config func(testing.TB, string, string, ...string) backend.Config, model string, flags ...string) pluginRig {
	t.Helper()
	p := pluginRig{model: filepath.Join(t.TempDir(), "model")}
	p.install(t, model)
	p.Rig = start(t, rig.Options{Backends: []backend.Config{config(t, rigtest.Binary, p.model, flags...)}})
	return p
}

func (p pluginRig) install(t testing.TB, model string) {
	t.Helper()
	must(t, os.RemoveAll(p.model))
	must(t, os.CopyFS(p.model, os.DirFS(enginetest.Model(t, model))))
	teachThinking(t, p.model)
}

// tinyTokens is that many tokens of the tiny models.
func tinyTokens(seed uint64, n int) string {
	random, text := rand.New(rand.NewPCG(seed, 0)), make([]byte, 0, 3*n)
	for range n {
		text = append(text, ' ', 'a'+byte(random.IntN(26)), 'a'+byte(random.IntN(26)))
	}
	return string(text)
}

type fields = map[string]any

func (p pluginRig) conversation(system, user string, more ...fields) fields {
	body := fields{"model": p.model, "max_tokens": 8, "temperature": 0, "messages": []fields{
		{"role": "system", "content": system}, {"role": "user", "content": user},
	}}
	for _, extra := range more {
		maps.Copy(body, extra)
	}
	return body
}

// pluginReply is the engine's own reply, and the proxy's record of it.
type pluginReply struct {
	text           string
	prompt, cached int
	logprobs       []gjson.Result // if they were asked for
	choices        []gjson.Result // each token with its likeliest rivals, likewise
	record         rig.Request
}

func postForReply(url string, body fields, header http.Header) (reply pluginReply, err error) {
	text, err := json.Marshal(body)
	if err != nil {
		return reply, err
	}
	req, err := http.NewRequest(http.MethodPost, url, bytes.NewReader(text))
	if err != nil {
		return reply, err
	}
	maps.Copy(req.Header, header)
	req.Header.Set("Content-Type", "application/json")
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return reply, err
	}
	defer resp.Body.Close()
	if text, err = io.ReadAll(resp.Body); err != nil || resp.StatusCode != http.StatusOK {
		return reply, fmt.Errorf("status %d, %v: %s", resp.StatusCode, err, text)
	}
	for _, path := range []string{"choices.0.message.content", "output.0.content.0.text", "content.0.text"} {
		reply.text += gjson.GetBytes(text, path).Str
	}
	if reply.text == "" {
		return reply, fmt.Errorf("an empty reply: %s", text)
	}
	reply.prompt = int(gjson.GetBytes(text, "usage.prompt_tokens").Int())
	reply.cached = int(gjson.GetBytes(text, "usage.prompt_tokens_details.cached_tokens").Int())
	reply.logprobs = gjson.GetBytes(text, "choices.0.logprobs.content.#.logprob").Array()
	reply.choices = gjson.GetBytes(text, "choices.0.logprobs.content").Array()
	reply.record.ID = resp.Header.Get("X-Request-Id")
	return reply, nil
}

// send asks the proxy, and waits for the save.
func (p pluginRig) send(t testing.TB, path string, body fields) pluginReply {
	t.Helper()
	reply, err := postForReply(p.URL+path, body, nil)
	must(t, err)
	must(t, p.Settle(t.Context()))
	reply.record, _ = p.stats(t).Find(reply.record.ID)
	return reply
}

func (p pluginRig) chat(t testing.TB, body fields) pluginReply {
	t.Helper()
	return p.send(t, "/v1/chat/completions", body)
}

func (p pluginRig) stats(t testing.TB) rig.Stats {
	t.Helper()
	stats, err := p.Stats(t.Context())
	must(t, err)
	return stats
}

// expect checks the proxy's verdict, and that the engine reused at least 90% of the prompt unless the source is none.
func (r pluginReply) expect(t testing.TB, state, source string) pluginReply {
	t.Helper()
	got := r.record
	if got.State != state || got.Source != source || source != "none" && got.CachedTokens*10 < got.PromptTokens*9 {
		t.Errorf("got %+v, want state %s from %s", got, state, source)
	}
	if r.prompt > 0 && r.cached != got.CachedTokens {
		t.Errorf("the engine counts %d cached tokens and the proxy %d", r.cached, got.CachedTokens)
	}
	return r
}

func (r pluginReply) sameAs(t testing.TB, want pluginReply) {
	t.Helper()
	if r.text != want.text {
		t.Errorf("the reply is %q, want %q", r.text, want.text)
	}
	near := func(a, b gjson.Result) bool { return math.Abs(a.Num-b.Num) < 1e-3 }
	if !slices.EqualFunc(r.logprobs, want.logprobs, near) {
		t.Errorf("the reply's logprobs are %v, want %v", r.logprobs, want.logprobs)
	}
}

// unshared computes a reply from nothing, under a salt of its own.
func (p pluginRig) unshared(t testing.TB, body fields) pluginReply {
	t.Helper()
	body = maps.Clone(body)
	body["cache_salt"], body["prompt_cache_retention"] = fmt.Sprint(rand.Uint64()), "in_memory"
	return p.chat(t, body).expect(t, "cold", "none")
}

// provePlugin runs the proofs that hold for both engines, with three starts.
func provePlugin(t *testing.T, p pluginRig, own func(*testing.T)) {
	ctx := t.Context()
	t.Run("a damaged block misses and is not counted as a hit", func(t *testing.T) {
		body := p.conversation(tinyTokens(1, 2000), "hi")
		want := p.chat(t, body).expect(t, "cold", "none")
		must(t, p.Forget(ctx))
		p.KillProxy()
		damageAnEarlyBlock(t, p.StoreDir)
		must(t, p.Launch(ctx))
		got := p.chat(t, body)
		got.sameAs(t, want)
		if got.record.State != "cold" || got.cached == 0 || got.cached != got.record.CachedTokens || got.cached > got.prompt/4 {
			t.Errorf("got %+v, want a cold request that reused only the blocks before the damage", got)
		}
		if p.stats(t).Cache.Errors == 0 {
			t.Error("the damage was not counted")
		}
		must(t, p.Forget(ctx))
		p.chat(t, body).expect(t, "warm", "disk").sameAs(t, want)
	})
	t.Run("a salt shares nothing in memory or on disk", func(t *testing.T) {
		body := func(salt string) fields { return p.conversation(tinyTokens(2, 600), "hi", fields{"cache_salt": salt}) }
		p.chat(t, body("a"))
		p.chat(t, body("a")).expect(t, "prefix", "memory")
		if got := p.chat(t, body("b")); got.cached != 0 {
			t.Errorf("another salt got %d cached tokens", got.cached)
		}
	})
	t.Run("in_memory retention writes nothing", func(t *testing.T) {
		written := p.stats(t).Cache.BytesWritten
		p.unshared(t, p.conversation(tinyTokens(3, 600), "hi"))
		if now := p.stats(t).Cache.BytesWritten; now != written {
			t.Errorf("%d bytes were written", now-written)
		}
	})
	t.Run("concurrent requests each get their own KV back", func(t *testing.T) { proveConcurrency(t, p) })
	t.Run("doctor proves a restore and prints both rates", func(t *testing.T) {
		out, err := exec.Command(rigtest.Binary, "doctor", "--config", p.ConfigPath).CombinedOutput()
		if err != nil || !bytes.Contains(out, []byte("the same reply")) || !bytes.Contains(out, []byte("prefill")) {
			t.Errorf("%v: %s", err, out)
		}
	})
	t.Run("every API is timed unstreamed", func(t *testing.T) { proveUnstreamedTimings(t, p.URL, p.model, tinyTokens) })
	own(t)
	// The replies so far had no next turn, which has taught the proxy to compute none for this client.
	p.KillProxy()
	must(t, p.Launch(ctx))
	proveNextTurn(t, p, 64)
	proveRecomputeFromTokens(t, p, 64)
	t.Run("the store vanishing fails no request", func(t *testing.T) { proveVanishing(t, p) })

	system := tinyTokens(5, 2000)
	first, second := p.conversation(system, tinyTokens(6, 30)), p.conversation(system, tinyTokens(7, 30))
	var want pluginReply
	t.Run("kill -9 of engine and proxy keeps a prompt and its reply", func(t *testing.T) {
		want = p.chat(t, first).expect(t, "cold", "none")
		must(t, p.Restart(ctx))
		p.chat(t, first).expect(t, "restart", "disk").sameAs(t, want)
		p.chat(t, first).expect(t, "prefix", "memory").sameAs(t, want)
	})
	t.Run("a second conversation reuses the system prompt and writes only its own tokens", func(t *testing.T) {
		must(t, p.Forget(ctx))
		p.chat(t, second).expect(t, "warm", "disk").sameAs(t, p.unshared(t, second))
		const bytesPerToken = 4096
		if written := p.stats(t).Cache.BytesWritten; written == 0 || written > 200*bytesPerToken {
			t.Errorf("%d tokens' KV was written", written/bytesPerToken)
		}
	})
	t.Run("a prewarmed prefix's first hit is the disk's and loads nothing", func(t *testing.T) {
		must(t, p.Forget(ctx))
		p.KillProxy()
		p.Prewarm = true
		must(t, p.Launch(ctx))
		if got := p.chat(t, second).expect(t, "warm", "disk"); got.record.Restore != 0 {
			t.Errorf("the request spent %v ms on a load", got.record.Restore)
		}
		p.chat(t, second).expect(t, "prefix", "memory")
		wantNoCacheTrouble(t, p.Rig)
	})
	t.Run("other weights under the same name miss", func(t *testing.T) {
		p.Kill()
		p.install(t, "dense-b")
		must(t, p.Launch(ctx))
		if got := p.chat(t, first).expect(t, "cold", "none"); got.cached != 0 || got.text == want.text {
			t.Errorf("got %+v, want another reply with no cached token", got)
		}
	})
	t.Run("no log holds a prompt", func(t *testing.T) {
		logs := p.Log()
		files, _ := filepath.Glob(filepath.Join(p.StoreDir, "*.log"))
		for _, file := range files {
			text, _ := os.ReadFile(file)
			logs += string(text)
		}
		if len(files) == 0 || strings.Contains(logs, system[:30]) {
			t.Errorf("the logs (%v) are missing or quote the prompt", files)
		}
	})
}

func proveConcurrency(t *testing.T, p pluginRig) {
	var rounds [2][4]pluginReply
	for round := range rounds {
		must(t, p.Forget(t.Context()))
		var running sync.WaitGroup
		for i := range rounds[round] {
			running.Go(func() {
				var err error
				body := p.conversation(tinyTokens(uint64(10+i), 1100+10*i), "hi", fields{"max_tokens": 160 - 150*round})
				if rounds[round][i], err = postForReply(p.URL+"/v1/chat/completions", body, nil); err != nil {
					t.Error(err)
				}
			})
		}
		running.Wait()
		must(t, p.Settle(t.Context()))
	}
	hits := 0
	for i, again := range rounds[1] {
		if !strings.HasPrefix(rounds[0][i].text, again.text) {
			t.Errorf("request %d got %q, and before that %.40q", i, again.text, rounds[0][i].text)
		}
		if again.cached*10 >= again.prompt*9 {
			hits++
		}
	}
	// In a pool this small, a save may be dropped. Then it must be counted.
	if dropped := p.stats(t).Cache.SavesDropped; hits == 0 || hits+dropped < len(rounds[1]) {
		t.Errorf("%d of %d requests hit, and %d saves were dropped", hits, len(rounds[1]), dropped)
	}
}

func proveVanishing(t *testing.T, p pluginRig) {
	body := p.conversation(tinyTokens(4, 600), "hi")
	want := p.unshared(t, body)

	// A store that offers the whole prompt, and dies as the load begins.
	p.KillProxy()
	socket := filepath.Join(p.StoreDir, "plugin.sock")
	must(t, os.Remove(socket))
	listener, err := net.Listen("unix", socket)
	must(t, err)
	loadsBegun := serveDyingStore(listener)
	direct := maps.Clone(body)
	direct["kv_transfer_params"] = fields{"rekindle": fields{"id": "1"}}
	got, err := postForReply(p.Backends[0].URL+"/v1/chat/completions", direct, http.Header{"X-Rekindle-Ticket": {`{"id":"1"}`}})
	if loads := loadsBegun(); err != nil || loads == 0 || got.cached > got.prompt/10 {
		t.Errorf("after %d loads the engine gave %+v, %v", loads, got, err)
	}
	got.sameAs(t, want)

	// The real one, with its directory deleted under a request.
	must(t, p.Launch(t.Context()))
	must(t, p.Forget(t.Context()))
	deleted := make(chan error)
	go func() { deleted <- os.RemoveAll(p.StoreDir) }()
	p.chat(t, body).sameAs(t, want)
	<-deleted // it may race the proxy, which makes its files again
	p.chat(t, body).sameAs(t, want)
	p.KillProxy()
	must(t, p.Launch(t.Context()))
}

// serveDyingStore answers until stop, which returns how many loads it broke off.
func serveDyingStore(listener net.Listener) (stop func() int) {
	var running sync.WaitGroup
	var mu sync.Mutex
	var conns []net.Conn
	loads := 0
	answer := func(conn net.Conn) {
		defer conn.Close()
		for {
			var lengths struct {
				Header uint32
				Body   uint64
			}
			if byteorder.Read(conn, byteorder.LittleEndian, &lengths) != nil {
				return
			}
			call := make([]byte, uint64(lengths.Header)+lengths.Body)
			if _, err := io.ReadFull(conn, call); err != nil {
				return
			}
			reply := fmt.Sprintf(`{"op":"end","tokens":%d}`, lengths.Body/4)
			switch gjson.GetBytes(call[:lengths.Header], "op").Str {
			case "load":
				mu.Lock()
				loads++
				mu.Unlock()
				return
			case "save":
				return
			}
			_, _ = conn.Write(slices.Concat([]byte{byte(len(reply))}, make([]byte, 11), []byte(reply)))
		}
	}
	accepting := make(chan struct{})
	go func() {
		defer close(accepting)
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			conns = append(conns, conn)
			running.Go(func() { answer(conn) })
		}
	}()
	return func() int {
		listener.Close()
		<-accepting
		for _, conn := range conns {
			conn.Close()
		}
		running.Wait()
		return loads
	}
}

// damageAnEarlyBlock flips a byte an eighth of the way into the only chain in a store.
func damageAnEarlyBlock(t *testing.T, dir string) {
	damagePiece(t, dir, func(sizes []int) int { return len(sizes) / 8 })
}

// damagePiece flips a byte in one of a store's pieces. It is chosen from their sizes, in the order of their saves.
func damagePiece(t *testing.T, dir string, choose func(sizes []int) int) {
	db, err := bolt.Open(filepath.Join(dir, "kv.db"), 0o600, nil)
	must(t, err)
	defer db.Close()
	must(t, db.Update(func(tx *bolt.Tx) error {
		pieces := tx.Bucket([]byte("pieces"))
		var names [][]byte
		var sizes []int
		_ = pieces.ForEachBucket(func(name []byte) error {
			_, value := pieces.Bucket(name).Cursor().First()
			names, sizes = append(names, name), append(sizes, len(value))
			return nil
		})
		piece := pieces.Bucket(names[choose(sizes)])
		key, value := piece.Cursor().First()
		value = bytes.Clone(value)
		value[len(value)/2] ^= 0x40
		return piece.Put(key, value)
	}))
}
