package proxy

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/proxy/internal/pool"
)

// member is one fake engine of a fleet. It names itself in a header.
type member struct {
	*httptest.Server
	unwell atomic.Bool  // its health check fails
	frozen sync.RWMutex // it answers nothing while this is locked
	reply  atomic.Pointer[http.HandlerFunc]
	posts  atomic.Int64

	mu   sync.Mutex
	seen strings.Builder // every request's URL and headers
}

const wholeStream = tokenEvent + finishEvent + usageEvent + doneEvent

func newMember(t *testing.T, model string) *member {
	m := &member{}
	m.does(streams(wholeStream))
	m.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m.frozen.RLock()
		m.frozen.RUnlock() //nolint:staticcheck // it only waits
		m.mu.Lock()
		fmt.Fprintln(&m.seen, r.URL, r.Header)
		m.mu.Unlock()
		w.Header().Set("X-Engine", "http://"+r.Host)
		switch {
		case m.unwell.Load():
			w.WriteHeader(http.StatusServiceUnavailable)
		case r.Method == http.MethodGet:
			fmt.Fprintf(w, `{"data":[{"id":%q}]}`, model)
		default:
			m.posts.Add(1)
			_, _ = io.Copy(io.Discard, r.Body)
			(*m.reply.Load())(w, r)
		}
	}))
	t.Cleanup(m.Close)
	return m
}

func (m *member) does(reply http.HandlerFunc) { m.reply.Store(&reply) }

// holds has each stream stop after its first token, until release is called.
func (m *member) holds() (release func()) {
	released := make(chan struct{})
	m.does(func(w http.ResponseWriter, r *http.Request) {
		emit(w, tokenEvent)
		select {
		case <-released:
			emit(w, finishEvent+doneEvent)
		case <-r.Context().Done():
		}
	})
	return func() { close(released) }
}

func configsOf(limit int, members ...*member) (configs []backend.Config) {
	for _, m := range members {
		configs = append(configs, backend.Config{URL: m.URL, MaxRequests: limit})
	}
	return configs
}

func newFleet(t *testing.T, configs []backend.Config, keys ...Key) *bench {
	b := newBench(t, nil, func(o *Options) { o.Backends, o.Keys = configs, keys })
	b.proxy.pool.Probe(t.Context(), time.Minute)
	return b
}

func chatBody(model, text string) string {
	return fmt.Sprintf(`{"model":%q,"stream":true,"messages":[{"role":"user","content":%q}]}`, model, strings.Repeat(text, 2000))
}

// servedBy is the engine that gave a whole reply.
func (b *bench) servedBy(body string, header ...string) string {
	b.Helper()
	resp, text := b.post(chatPath, body, header...)
	if resp.StatusCode != http.StatusOK || !strings.HasSuffix(text, doneEvent) {
		b.Fatalf("got %d %q", resp.StatusCode, text)
	}
	return resp.Header.Get("X-Engine")
}

func (b *bench) wantRetryLater(status int) {
	b.Helper()
	resp, text := b.post(chatPath, streamRequest)
	if resp.StatusCode != status || resp.Header.Get("Retry-After") == "" || !gjson.Get(text, "error.message").Exists() {
		b.Errorf("got %d %v %s, want %d with Retry-After", resp.StatusCode, resp.Header, text, status)
	}
}

func (b *bench) read(path string, header ...string) (int, string) {
	b.Helper()
	req, err := http.NewRequestWithContext(b.Context(), http.MethodGet, b.url+path, nil)
	b.must(err)
	for pair := range slices.Chunk(header, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	resp, err := b.client.Do(req)
	b.must(err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	b.must(err)
	return resp.StatusCode, string(text)
}

// home returns the member that a prompt has gone to, and the other.
func (b *bench) home(body string, x, y *member) (home, other *member) {
	if b.servedBy(body) == x.URL {
		return x, y
	}
	return y, x
}

func TestARequestGoesToABackendOfItsModelAndTheListIsMerged(t *testing.T) {
	a1, a2, other := newMember(t, "a"), newMember(t, "a"), newMember(t, "b")
	configs := configsOf(0, a1, a2, other)
	configs[2].Models = map[string]string{"alias": "b"}
	b := newFleet(t, configs)
	for i := range 6 {
		for _, model := range []string{"a", "b", "alias"} {
			if got := b.servedBy(chatBody(model, fmt.Sprint(i))); (got == other.URL) == (model == "a") {
				t.Errorf("model %s went to %s", model, got)
			}
		}
	}
	if _, list := b.read("/v1/models"); gjson.Get(list, "data.#.id").Raw != `["a","alias","b"]` {
		t.Errorf("the models are %s", list)
	}
	if resp, text := b.post(chatPath, chatBody("c", "x")); resp.StatusCode != http.StatusNotFound || !strings.Contains(text, "model_not_found") {
		t.Errorf("an unknown model got %d %s", resp.StatusCode, text)
	}
	other.Close()
	if resp, _ := b.post(chatPath, chatBody("b", "x")); resp.StatusCode < 500 {
		t.Errorf("with its backend gone, model b got %d from %s", resp.StatusCode, resp.Header.Get("X-Engine"))
	}
}

func TestAnotherModelDoesNotAnswerForABackendThatIsStillLoading(t *testing.T) {
	up, loading := newMember(t, "a"), newMember(t, "b")
	loading.unwell.Store(true)
	configs := configsOf(0, up, loading)
	configs[1].Command = []string{"sleep", "600"}
	b := newFleet(t, configs)
	if serving := b.proxy.pool.Serving(pool.Query{Model: "b"}); len(serving) != 1 || serving[0].Name() != loading.URL {
		t.Errorf("%d backends would take the request", len(serving))
	}
	time.AfterFunc(100*time.Millisecond, func() { loading.unwell.Store(false) })
	if got := b.servedBy(chatBody("b", "x")); got != loading.URL {
		t.Errorf("it went to %s", got)
	}
}

func TestAnotherModelNeverAnswersForABackendThatIsDown(t *testing.T) {
	a, other := newMember(t, "a"), newMember(t, "b")
	other.unwell.Store(true)
	b := newFleet(t, configsOf(0, a, other))
	wantRefused := func(when string) {
		t.Helper()
		b.proxy.pool.Probe(t.Context(), time.Minute)
		if resp, text := b.post(chatPath, chatBody("b", "x")); resp.StatusCode != http.StatusServiceUnavailable || a.posts.Load() > 0 {
			t.Errorf("%s: got %d %s", when, resp.StatusCode, text)
		}
	}
	wantRefused("never up")
	other.unwell.Store(false)
	b.servedBy(chatBody("b", "x"))
	other.unwell.Store(true)
	wantRefused("gone")
	b.proxy.pool.Close()
	b.proxy.Reload(configsOf(0, a, other), nil)
	wantRefused("gone before the pool began")
}

func TestAReplicaThatIsKnownToHaveTheSameModelIsStoodInFor(t *testing.T) {
	x, y := newMember(t, "m"), newMember(t, "m")
	b := newFleet(t, configsOf(0, x, y))
	y.unwell.Store(true)
	b.proxy.pool.Close()
	b.proxy.Reload(configsOf(0, x, y), nil)
	b.proxy.pool.Probe(t.Context(), time.Minute)
	if got := b.servedBy(chatBody("any name", "x")); got != x.URL {
		t.Errorf("served by %s", got)
	}
}

func TestARememberedListDoesNotSpeakForABackendThatIsStarting(t *testing.T) {
	x, y := newMember(t, "m"), newMember(t, "m")
	configs := configsOf(0, x, y)
	configs[1].Command = []string{"sleep", "600"}
	b := newFleet(t, configs)
	y.unwell.Store(true)
	b.proxy.pool.Close()
	b.proxy.Reload(configs, nil)
	b.proxy.pool.Probe(t.Context(), time.Minute)
	if serving := b.proxy.pool.Serving(pool.Query{Model: "new"}); len(serving) != 1 || serving[0].Name() != y.URL {
		t.Errorf("%d backends would take the request", len(serving))
	}
}

func TestASpareThatNamesItsModelsHoldsUpNoOtherName(t *testing.T) {
	x, spare := newMember(t, "m"), newMember(t, "m")
	spare.unwell.Store(true)
	configs := configsOf(0, x, spare)
	configs[1].Models = map[string]string{"alias": "m"}
	if got := newFleet(t, configs).servedBy(chatBody("any name", "x")); got != x.URL {
		t.Errorf("served by %s", got)
	}
}

func TestRequestsThatWaitForAStartCountAgainstMaxRequests(t *testing.T) {
	const limit, sent = 3, 10
	loading := newMember(t, "m")
	loading.unwell.Store(true)
	configs := configsOf(limit, loading)
	configs[0].Command = []string{"sleep", "600"}
	b, statuses := newFleet(t, configs), make(chan int)
	for range sent {
		go func() {
			resp, _ := b.post(chatPath, streamRequest)
			statuses <- resp.StatusCode
		}()
	}
	for i := range sent {
		want := http.StatusTooManyRequests
		if i >= sent-limit {
			want = http.StatusOK
			loading.unwell.Store(false)
		}
		if got := <-statuses; got != want {
			t.Errorf("answer %d was %d", i, got)
		}
	}
}

func TestPromptsSpreadOverReplicasAndReturnToTheirOwn(t *testing.T) {
	x, y := newMember(t, "m"), newMember(t, "m")
	for _, m := range []*member{x, y} {
		m.does(streams(tokenEvent + finishEvent + doneEvent)) // no counts, so no rates that could differ by chance
	}
	b, homes := newFleet(t, configsOf(0, x, y)), map[string]string{}
	for _, text := range strings.Fields("a b c d a a c b d d c a") {
		got := b.servedBy(chatBody("any name", text))
		if home, known := homes[text]; known && got != home {
			t.Errorf("prompt %s moved", text)
		}
		homes[text] = got
	}
	if homes["a"] == homes["b"] {
		t.Errorf("the first two prompts went to one replica: %v", homes)
	}
}

func TestOneHotPromptUsesEveryReplica(t *testing.T) {
	x, y := newMember(t, "m"), newMember(t, "m")
	b := newFleet(t, configsOf(0, x, y))
	defer x.holds()()
	defer y.holds()()
	for range 16 {
		b.open(t.Context(), chatPath, chatBody("m", "hot"))
	}
	if most := max(x.posts.Load(), y.posts.Load()); most > 11 {
		t.Errorf("one replica has %d of 16 streams", most)
	}
}

func TestAFailureBeforeTheFirstByteIsRetriedOnAnotherReplica(t *testing.T) {
	for name, fail := range map[string]func(*member){
		"gone":    func(m *member) { m.Close() },
		"dropped": func(m *member) { m.does(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }) },
		"died during prefill": func(m *member) {
			m.does(func(w http.ResponseWriter, _ *http.Request) {
				emit(w, "")
				panic(http.ErrAbortHandler)
			})
		},
		"429": func(m *member) { m.does(answers(http.StatusTooManyRequests, "{}")) },
		"503": func(m *member) { m.does(answers(http.StatusServiceUnavailable, "{}")) },
	} {
		t.Run(name, func(t *testing.T) {
			x, y := newMember(t, "m"), newMember(t, "m")
			b, body := newFleet(t, configsOf(0, x, y)), chatBody("m", "a")
			home, other := b.home(body, x, y)
			fail(home)
			if got := b.servedBy(body); got != other.URL || len(b.stats().Recent) != 2 {
				t.Errorf("served by %s, with records %+v", got, b.stats().Recent)
			}
		})
	}
}

func TestNothingIsRetriedAfterTheFirstByteOrForTheRequestsOwnFault(t *testing.T) {
	x, y := newMember(t, "m"), newMember(t, "m")
	b := newFleet(t, configsOf(0, x, y))
	for _, m := range []*member{x, y} {
		m.does(func(w http.ResponseWriter, _ *http.Request) {
			emit(w, tokenEvent)
			panic(http.ErrAbortHandler)
		})
	}
	if text, err := io.ReadAll(b.open(t.Context(), chatPath, streamRequest).Body); err == nil || string(text) != tokenEvent {
		t.Errorf("the client got %q and %v", text, err)
	}
	x.does(answers(http.StatusBadRequest, "{}"))
	y.does(answers(http.StatusBadRequest, "{}"))
	if resp, _ := b.post(chatPath, streamRequest); resp.StatusCode != http.StatusBadRequest || x.posts.Load()+y.posts.Load() != 2 {
		t.Errorf("got %d, and two requests were sent %d times", resp.StatusCode, x.posts.Load()+y.posts.Load())
	}
}

func TestReplicasMarkedDownAreProbedBeforeARefusal(t *testing.T) {
	x, y := newMember(t, "m"), newMember(t, "m")
	b := newFleet(t, configsOf(1, x, y))
	markDown := func(members ...*member) {
		for _, m := range members {
			m.unwell.Store(true)
		}
		b.proxy.pool.Probe(t.Context(), time.Minute)
	}
	markDown(x, y)
	b.wantRetryLater(http.StatusServiceUnavailable)
	y.unwell.Store(false)
	release := y.holds()
	defer release()
	if got := b.open(t.Context(), chatPath, streamRequest).Header.Get("X-Engine"); got != y.URL {
		t.Fatalf("with all marked down: served by %q", got)
	}
	markDown(x)
	b.wantRetryLater(http.StatusTooManyRequests)
	x.unwell.Store(false)
	if got := b.servedBy(streamRequest); got != x.URL {
		t.Errorf("with the rest full: served by %s", got)
	}
}

func TestQueuesAreBoundedAndOverloadSaysWhenToRetry(t *testing.T) {
	x, y := newMember(t, "m"), newMember(t, "m")
	b := newFleet(t, configsOf(2, x, y))
	releaseX, releaseY := x.holds(), y.holds()
	var held []*http.Response
	for range 4 {
		held = append(held, b.open(t.Context(), chatPath, streamRequest))
	}
	b.wantRetryLater(http.StatusTooManyRequests)
	if status, _ := b.read("/v1/models"); status != http.StatusOK || x.posts.Load() != 2 || y.posts.Load() != 2 {
		t.Errorf("the list got %d; the replicas have %d and %d requests", status, x.posts.Load(), y.posts.Load())
	}
	releaseX()
	releaseY()
	for _, resp := range held {
		_, err := io.ReadAll(resp.Body)
		b.must(err)
	}
	b.servedBy(streamRequest)

	for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		x.does(answers(status, `{"error":{"message":"full"}}`))
		y.does(answers(status, `{"error":{"message":"full"}}`))
		b.wantRetryLater(status)
	}
}

func TestAReloadDropsNoStreamAndHoldsUpNoRequest(t *testing.T) {
	old, fresh := newMember(t, "m"), newMember(t, "m")
	b := newFleet(t, configsOf(0, old), Key{Tenant: "a", Token: "old-key"})
	release := old.holds()
	stream := bufio.NewReader(b.open(t.Context(), chatPath, streamRequest, "X-Api-Key", "old-key").Body)
	old.does(streams(wholeStream))

	b.proxy.Reload(configsOf(5, old), []Key{{Tenant: "a", Token: "new-key"}})
	b.servedBy(streamRequest, "X-Api-Key", "new-key")
	if resp, _ := b.post(chatPath, streamRequest, "X-Api-Key", "old-key"); resp.StatusCode != http.StatusUnauthorized {
		t.Errorf("the old key got %d", resp.StatusCode)
	}
	b.proxy.Reload(configsOf(0, fresh), nil)
	if got := b.servedBy(streamRequest); got != fresh.URL {
		t.Errorf("served by %s, which has left", got)
	}
	release()
	if text, err := io.ReadAll(stream); err != nil || !strings.HasSuffix(string(text), doneEvent) {
		t.Errorf("the stream ended with %q and %v", text, err)
	}
}
