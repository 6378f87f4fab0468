package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/process"
	"rekindle/proxy/internal/pool"
)

// runFakeEngine is the test binary as an engine. It signs each reply with its model and process id.
// A request with "hold" stays open until its client leaves, and one with "crash" ends the process.
// That one, and one with "refuse", are quoted in its log.
func runFakeEngine(address, model string) {
	switch model {
	case "broken":
		fmt.Println("loading\nerror: no such file")
		os.Exit(1)
	case "slow":
		fmt.Println("downloading")
		time.Sleep(time.Hour)
	}
	server := http.Server{Addr: address, ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		switch {
		case r.Method == http.MethodGet:
			fmt.Fprint(w, `{"data":[{"id":"default"},{"id":"a"},{"id":"b"}]}`)
		case gjson.GetBytes(body, "crash").Bool():
			fmt.Printf("error: %s\n", body)
			os.Exit(2)
		case gjson.GetBytes(body, "refuse").Bool():
			fmt.Printf("error: %s\n", body)
			answers(http.StatusBadRequest, fmt.Sprintf(`{"error":{"message":%q}}`, body))(w, r)
		case gjson.GetBytes(body, "hold").Bool():
			emit(w, tokenEvent)
			<-r.Context().Done()
		default:
			answers(http.StatusOK, fmt.Sprintf(`{"engine":%q,"pid":%d}`, model, os.Getpid()))(w, r)
		}
	})}
	panic(server.ListenAndServe())
}

// onOnePort configures a group of fake engines that share a URL.
func onOnePort(t *testing.T, models ...string) (configs []backend.Config) {
	port, err := process.FreePort()
	if err != nil {
		t.Fatal(err)
	}
	address := fmt.Sprint("127.0.0.1:", port)
	for _, model := range models {
		configs = append(configs, backend.Config{
			URL: "http://" + address, Command: []string{os.Args[0], "engine", address, model},
			Models: map[string]string{model: "engine-" + model}, OnDemand: true, Group: "gpu",
		})
	}
	return configs
}

func benchOf(t *testing.T, configs []backend.Config, edits ...func(*Options)) *bench {
	return newBench(t, nil, append(edits, func(o *Options) { o.Backends = configs })...)
}

// answeredBy asks for a model, checks which engine answers, and returns its process id.
func (b *bench) answeredBy(model, engine string) int64 {
	b.Helper()
	_, reply := b.post(chatPath, fmt.Sprintf(`{"model":%q,"messages":[]}`, model))
	if gjson.Get(reply, "engine").Str != engine {
		b.Errorf("%q got %s, want a reply from %s", model, reply, engine)
	}
	return gjson.Get(reply, "pid").Int()
}

func (b *bench) hold(model string) (release func()) {
	ctx, cancel := context.WithCancel(b.Context())
	b.open(ctx, chatPath, fmt.Sprintf(`{"model":%q,"stream":true,"hold":true,"messages":[]}`, model))
	return cancel
}

// states has each backend's state, followed by how many requests it has.
func (b *bench) states() string {
	var states []string
	for _, s := range b.stats().Backends {
		states = append(states, strings.TrimSuffix(fmt.Sprint(s.State, ":", s.InFlight), ":0"))
	}
	return strings.Join(states, " ")
}

func (b *bench) awaitStates(want string) {
	b.Helper()
	for deadline := time.Now().Add(time.Minute); b.states() != want; time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			b.Fatalf("the backends are %q, want %q", b.states(), want)
		}
	}
}

func (b *bench) statusAndText(method, path string, header ...string) (int, string) {
	b.Helper()
	req, err := http.NewRequestWithContext(b.Context(), method, b.url+path, nil)
	b.must(err)
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	resp, err := b.client.Do(req)
	b.must(err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	b.must(err)
	return resp.StatusCode, string(text)
}

func (b *bench) logged() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.log.String()
}

func isRunning(pid int64) bool {
	info, err := process.Describe(int(pid))
	return err == nil && info.Running()
}

func TestOnlyARequestForAModelStartsAnEngine(t *testing.T) {
	b := benchOf(t, onOnePort(t, "a", "b"))
	for path, want := range map[string]int{
		"/readyz": 200, "/health": 200, "/v1/models": 200, "/v1/models/b": 200, "/v1/models/c": 404, "/props": 503, "/v1/responses/resp_1": 404, "/metrics": 200,
	} {
		if status, text := b.statusAndText(http.MethodGet, path); status != want {
			t.Errorf("%s gave %d %s, want %d", path, status, text, want)
		}
	}
	if _, text := b.statusAndText(http.MethodOptions, chatPath, "Origin", "http://page.test", "Access-Control-Request-Method", "POST"); !strings.Contains(text, "cors_origins") {
		t.Errorf("a preflight got %s", text)
	}
	if resp, text := b.post(chatPath, `{"model":"typo","messages":[]}`); resp.StatusCode != http.StatusNotFound {
		t.Errorf("an unknown model got %s", text)
	}
	b.post("/admin/forget", "{}")
	if log := b.logged(); strings.Contains(log, "started the engine") {
		t.Fatal(log)
	}

	_, before := b.statusAndText(http.MethodGet, "/v1/models")
	if _, text := b.post("/v1/embeddings", `{"model":"b"}`); gjson.Get(text, "engine").Str != "b" {
		t.Errorf("embeddings got %s", text)
	}
	if _, after := b.statusAndText(http.MethodGet, "/v1/models"); after != before || gjson.Get(after, "data.#.id").Raw != `["a","b"]` {
		t.Errorf("the list went from %s to %s", before, after)
	}
	if status, _ := b.statusAndText(http.MethodGet, "/props"); status != http.StatusOK {
		t.Errorf("/props of the running engine gave %d", status)
	}
	b.answeredBy("", "b")
	b.answeredBy("a", "a") // though the running engine lists it too
	b.answeredBy("engine-b", "b")
}

func TestAStarTakesTheNamesThatNoOtherBackendHas(t *testing.T) {
	configs := onOnePort(t, "x", "y")
	configs[1].Models = map[string]string{"*": "engine-y"}
	b := newBench(t, answers(http.StatusOK, `{"engine":"always on"}`), func(o *Options) { o.Backends = append(o.Backends, configs...) })
	b.awaitStates("running stopped stopped")
	if _, list := b.statusAndText(http.MethodGet, "/v1/models"); gjson.Get(list, "data.#.id").Raw != `["m","x","engine-y"]` {
		t.Errorf("the list is %s", list)
	}
	b.answeredBy("m", "always on")
	b.awaitStates("running stopped stopped")
	b.answeredBy("anything", "y")
	b.answeredBy("x", "x")
}

func TestASwapWaitsForTheRunningReplyAndIsNoFault(t *testing.T) {
	configs := onOnePort(t, "a", "b")
	configs[1].MaxRequests = 2
	b := benchOf(t, configs, func(o *Options) { o.KeepAlive = 10 * time.Millisecond })
	first, release := b.answeredBy("a", "a"), b.hold("a")

	// Its headers come with the first keep-alive.
	ctx, giveUp := context.WithCancel(t.Context())
	b.open(ctx, chatPath, `{"model":"b","stream":true,"messages":[]}`)
	var waiter sync.WaitGroup
	waiter.Go(func() { b.answeredBy("b", "b") })
	b.awaitStates("running:1 stopped:2")
	if resp, text := b.post(chatPath, `{"model":"b","messages":[]}`); resp.StatusCode != http.StatusTooManyRequests {
		t.Errorf("a request beyond max_requests got %s", text)
	}
	giveUp()
	b.awaitStates("running:1 stopped:1")
	release()
	waiter.Wait()
	b.awaitStates("stopped running")

	stopped := b.stats().Backends[0]
	if isRunning(first) || stopped.Error != "" || stopped.Name != stopped.URL+"#a" || stopped.Group != "gpu" || stopped.ConfiguredModels[0] != "a" {
		t.Errorf("the first engine is %+v", stopped)
	}
	_, metrics := b.statusAndText(http.MethodGet, "/metrics")
	if !strings.Contains(metrics, `#a",state="stopped"} 1`) || strings.Contains(metrics, `rekindle_backend_up{backend="`+stopped.Name) {
		t.Error(metrics)
	}
	if log := b.logged(); strings.Contains(log, `level=WARN msg="the engine`) {
		t.Error(log)
	}
}

func TestAnEngineThatCannotServeSaysWhyAndTheOthersStillWork(t *testing.T) {
	configs := onOnePort(t, "a", "broken", "slow", "squatted")
	b := newBench(t, nil, func(o *Options) {
		configs[3].URL, o.Backends = o.Backends[0].URL, configs
	})
	refused := func(body string, status int, why string) {
		t.Helper()
		if resp, text := b.post(chatPath, body); resp.StatusCode != status || !strings.Contains(text, why) {
			t.Errorf("%s got %d %s, want %d and %q", body, resp.StatusCode, text, status, why)
		}
	}
	b.answeredBy("a", "a")
	refused(`{"model":"broken"}`, 503, "error: no such file")
	refused(`{"model":"squatted"}`, 503, "a server that rekindle did not start")
	refused(`{"model":"a","crash":true}`, 502, "The engine failed")
	b.answeredBy("a", "a")
	b.awaitStates("running down stopped down")

	b.proxy.Update(Options{Backends: configs, StartTimeout: 50 * time.Millisecond})
	release := b.hold("a")
	refused(`{"model":"slow"}`, 503, "is still replying")
	release()
	b.awaitStates("running down stopped down")
	refused(`{"model":"slow"}`, 503, "has not come up within start_timeout")
	b.proxy.Update(Options{Backends: configs})
	b.answeredBy("a", "a")
}

func TestAReloadKeepsAnUnchangedEngineAndMovesTheWaitersOfAChangedOne(t *testing.T) {
	configs := onOnePort(t, "a", "b")
	b := benchOf(t, configs)
	first, release := b.answeredBy("a", "a"), b.hold("a")
	var waiter sync.WaitGroup
	waiter.Go(func() { b.answeredBy("b", "newer") })
	b.awaitStates("running:1 stopped:1")
	configs[1].Command = []string{os.Args[0], "engine", configs[1].Command[2], "newer"}
	b.proxy.Reload(configs, nil)
	b.awaitStates("running:1 stopped:1")
	if !isRunning(first) {
		t.Error("the unchanged engine was stopped")
	}
	release()
	waiter.Wait()

	configs[1].IdleTimeout.Duration = time.Millisecond
	b.proxy.Reload(configs, nil)
	b.awaitStates("stopped stopped")

	configs[0].OnDemand, configs[0].Group = false, ""
	b.proxy.Reload(configs[:1], nil)
	b.awaitStates("running")
}

func TestDoctorChecksOnDemandEnginesOneAtATimeAndLeavesThemStopped(t *testing.T) {
	configs := append(onOnePort(t, "a", "broken"), onOnePort(t, "b")...)
	configs[2].Group = ""
	b := benchOf(t, configs)
	found := b.proxy.admin.Doctor(t.Context())
	if !found[0].OK || !strings.Contains(found[1].Problem, "error: no such file") || !found[2].OK || b.states() != "stopped down stopped" {
		t.Errorf("it found %+v, and left them %s", found, b.states())
	}
}

func TestAnEngineLeftRunningIsAdoptedByItsOwnBackendOrStopped(t *testing.T) {
	for name, c := range map[string]struct{ command, states string }{
		"the same command": {"b", "stopped running"},
		"another command":  {"newer", "stopped stopped"},
	} {
		t.Run(name, func(t *testing.T) {
			configs := onOnePort(t, "a", "b")
			earlier := benchOf(t, configs)
			left := earlier.answeredBy("b", "b")
			configs[1].Command = []string{os.Args[0], "engine", configs[1].Command[2], c.command}
			b := benchOf(t, configs, func(o *Options) { // it finds what a killed proxy would have left
				records, _ := filepath.Glob(filepath.Join(earlier.proxy.store.Dir(), "engine-*.json"))
				earlier.must(os.Rename(records[0], filepath.Join(o.Store.Dir(), filepath.Base(records[0]))))
			})
			b.awaitStates(c.states)
			if c.command != "b" {
				earlier.awaitStates("stopped down")
			}
			if adopted := b.answeredBy("b", c.command) == left; adopted != (c.command == "b") {
				t.Errorf("adopted is %v", adopted)
			}
			b.answeredBy("a", "a")
		})
	}
}

func TestIdleWorkStartsNoEngineAndEndsAtAnyRequest(t *testing.T) {
	configs := onOnePort(t, "a", "b")
	b := newBench(t, answers(http.StatusOK, `{"engine":"m"}`), func(o *Options) { o.Backends = append(o.Backends, configs...) })
	all := b.proxy.pool.All()
	if _, _, err := b.proxy.pool.AcquireIdle(t.Context(), all[1].Name()); !errors.Is(err, pool.ErrNotRunning) {
		t.Errorf("a stopped engine gave %v", err)
	}
	b.answeredBy("a", "a")
	release := b.hold("a")
	if _, _, err := b.proxy.pool.AcquireIdle(t.Context(), all[1].Name()); !errors.Is(err, pool.ErrBusy) {
		t.Errorf("a busy engine gave %v", err)
	}
	release()
	for _, c := range []struct {
		on    *pool.Replica
		model string
	}{{all[0], "m"}, {all[1], "a"}, {all[1], "b"}} {
		b.awaitStates("running running stopped")
		lease, ctx, err := b.proxy.pool.AcquireIdle(t.Context(), c.on.Name())
		b.must(err)
		if ctx.Err() != nil || b.states() != "running running stopped" {
			t.Errorf("with the lease they are %s: %v", b.states(), ctx.Err())
		}
		var request sync.WaitGroup
		request.Go(func() { b.answeredBy(c.model, c.model) })
		<-ctx.Done()
		lease.Release()
		request.Wait()
	}
}
