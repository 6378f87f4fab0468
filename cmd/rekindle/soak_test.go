//go:build e2e

package main

import (
	"context"
	"flag"
	"fmt"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/pelletier/go-toml/v2"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
)

var allFaults = flag.Bool("all-faults", false, "soak for 30 minutes, as `make faults` does")

const (
	soakStoreBytes = 8 << 20
	// The directory may be over by one save, and the longest conversation's KV is under this.
	soakSaveBytes = 4 << 20
	soakLogBytes  = 256 << 10 // the engine's log lies there too
)

// soakPlan is the pace of a soak. A round is a spell of traffic and faults, then a look at the idle process.
type soakPlan struct {
	rounds, warmUps int
	traffic         time.Duration
	pause           time.Duration // the mean between a client's requests
	calm            time.Duration // between faults
	// patient soaks sit out the proxy's own timeouts, which are 20 s and 60 s.
	patient bool
}

// soak runs serve in this process, so that the race detector and the runtime's counts cover it.
type soak struct {
	t    *testing.T
	plan soakPlan
	dir  string
	addr string
	http *http.Client

	llama      backend.Config
	fakes      [2]*soakEngine
	llamaDeath atomic.Int64 // when each kind last broke its streams, in Unix nanoseconds
	fakeDeath  atomic.Int64
	reloads    int

	mu     sync.Mutex
	counts map[string]int
}

func TestSoakStaysFlatAndFailsNoRequest(t *testing.T) {
	plan := soakPlan{rounds: 3, warmUps: 1, traffic: 4 * time.Second, pause: 10 * time.Millisecond, calm: 300 * time.Millisecond}
	if *allFaults {
		plan = soakPlan{rounds: 15, warmUps: 3, traffic: 115 * time.Second, pause: 400 * time.Millisecond, calm: 10 * time.Second, patient: true}
	}
	s := startSoak(t, plan)
	var base footprint
	for round := range plan.rounds {
		s.round(uint64(round))
		now := s.rest(func(f footprint) bool { return round < plan.warmUps || f.within(base) })
		t.Logf("round %d: %+v", round+1, now)
		if round < plan.warmUps {
			base = now
		} else if !now.within(base) {
			var stacks strings.Builder
			_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1) // a Builder never fails
			t.Fatalf("grew from %+v to %+v\n%s", base, now, &stacks)
		}
	}
	cache := s.stats().Get("cache")
	t.Log(s.counts, cache)
	for _, counter := range []string{"bytes_written", "bytes_read", "blocks_evicted"} {
		if cache.Get(counter).Int() == 0 {
			t.Errorf("the soak left %s at 0", counter)
		}
	}
}

func startSoak(t *testing.T, plan soakPlan) *soak {
	port, err := process.FreePort()
	if err != nil {
		t.Fatal(err)
	}
	s := &soak{
		t: t, plan: plan, dir: t.TempDir(), addr: fmt.Sprint("127.0.0.1:", port), counts: map[string]int{},
		http:  &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 16}, Timeout: 3 * time.Minute},
		fakes: [2]*soakEngine{startSoakEngine(t), startSoakEngine(t)},
	}
	if *stubSlots {
		s.llama = slotStubConfig(t)
	} else {
		s.llama = enginetest.LlamaCpp(t, "dense-a.gguf", "--alias", "tiny", "-np", "2")
	}
	s.writeConfig()
	log, err := os.Create(filepath.Join(s.dir, "log"))
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan error, 1)
	go func() {
		stopped <- serve(ctx, &sourceFlags{path: filepath.Join(s.dir, "config.toml")}, slog.New(slog.NewTextHandler(log, nil)))
	}()
	t.Cleanup(func() {
		stop()
		if err := <-stopped; err != nil {
			t.Error(err)
		}
		log.Close()
		s.checkLog(log.Name())
	})
	s.awaitEngines()
	return s
}

func (s *soak) checkLog(path string) {
	text, _ := os.ReadFile(path) // it was just written
	if strings.Contains(string(text), "panic") {
		s.t.Error("a handler panicked")
	}
	for line := range strings.Lines(string(text)) {
		if s.t.Failed() && !strings.Contains(line, "msg=request") || strings.Contains(line, "cache failure") {
			s.t.Log(strings.TrimSpace(line))
		}
	}
}

// writeConfig changes one fake's table each time, so that a reload replaces that backend.
func (s *soak) writeConfig() {
	s.reloads++
	text, err := toml.Marshal(map[string]any{
		"listen": s.addr,
		"cache":  map[string]any{"dir": filepath.Join(s.dir, "store"), "max_size": fmt.Sprint(soakStoreBytes>>20, "MiB")},
		"backend": []backend.Config{
			s.llama,
			{URL: s.fakes[0].url(), Kind: "openai"},
			{URL: s.fakes[1].url(), MaxRequests: 1000 + s.reloads},
		},
	})
	if err == nil {
		err = os.WriteFile(filepath.Join(s.dir, "config.toml"), text, 0o600)
	}
	if err != nil {
		s.t.Error(err)
	}
}

func (s *soak) round(seed uint64) {
	ctx, cancel := context.WithTimeout(context.Background(), s.plan.traffic)
	defer cancel()
	var clients sync.WaitGroup
	for i, act := range []func(context.Context, *rand.Rand){
		s.converse, s.converse, s.callFake, s.callFake, s.callFake, s.readSlowly, s.neverFinish, s.observe,
	} {
		random := rand.New(rand.NewPCG(seed, uint64(i)))
		clients.Go(func() {
			for soakSleep(ctx, time.Duration(random.Int64N(2*int64(s.plan.pause)))) {
				act(ctx, random)
			}
		})
	}
	s.disturb(ctx, rand.New(rand.NewPCG(seed, 99)))
	clients.Wait()
}

// disturb causes every fault once, one at a time, so that some engine could always serve.
func (s *soak) disturb(ctx context.Context, random *rand.Rand) {
	freeze := 300 * time.Millisecond
	if s.plan.patient {
		freeze = 25 * time.Second
	}
	faults := []func(){
		s.killLlama,
		func() { s.fakes[random.IntN(2)].restart(&s.fakeDeath) },
		func() { s.fakes[random.IntN(2)].freeze(freeze, &s.fakeDeath) },
		func() {
			s.writeConfig()
			_ = syscall.Kill(os.Getpid(), syscall.SIGHUP) // this process exists
		},
		func() { s.fetch(http.MethodPost, "/admin/cache/compact") },
		func() {
			if report := s.fetch(http.MethodPost, "/admin/cache/verify"); gjson.Get(report, "damaged").Int()+gjson.Get(report, "damaged_files").Int() > 0 {
				s.t.Errorf("verify: %s", report)
			}
		},
	}
	for _, i := range random.Perm(len(faults)) {
		soakSleep(ctx, s.plan.calm)
		faults[i]()
		s.count("faults")
		s.awaitEngines()
	}
}

func (s *soak) killLlama() {
	engine, found := process.Listener(context.Background(), s.llama.URL)
	if !found {
		s.t.Error("llama-server is not running")
		return
	}
	s.llamaDeath.Store(time.Now().UnixNano())
	process.Adopt(engine, "").Kill()
	s.llamaDeath.Store(time.Now().UnixNano())
	s.fetch(http.MethodGet, "/readyz") // has the proxy look
}

func (s *soak) awaitEngines() {
	s.await("three ready engines", func() bool {
		resp, err := s.http.Get("http://" + s.addr + "/healthz")
		return err == nil && resp.Body.Close() == nil && len(s.stats().Get("backends.#(ready==true)#").Array()) == 3
	})
}

func (s *soak) await(what string, done func() bool) {
	for deadline := time.Now().Add(3 * time.Minute); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.t.Errorf("waited in vain for %s: %s %s", what, s.stats().Get("cache"), s.stats().Get("backends"))
			return
		}
	}
}

func (s *soak) stats() gjson.Result { return gjson.Parse(s.fetch(http.MethodGet, "/stats")) }

func (s *soak) count(what string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts[what]++
}

type footprint struct {
	Goroutines, Descriptors int
	Heap, Disk              int64
}

// within allows for less than one leak of each fault: a health check may be under way, and the figures' sketches fill slowly.
func (f footprint) within(base footprint) bool {
	return f.Goroutines <= base.Goroutines+3 && f.Descriptors <= base.Descriptors+2 &&
		f.Heap <= base.Heap+1<<20 && f.Disk <= soakStoreBytes+soakLogBytes
}

// rest lets the proxy go idle, and measures it until good or for a while.
func (s *soak) rest(good func(footprint) bool) (f footprint) {
	s.await("an idle proxy", func() bool {
		stats := s.stats()
		return stats.Get("cache.pending_saves").Int() == 0 && !stats.Get("backends.#(in_flight>0)").Exists()
	})
	// The hand-overs in memory are a cache that is meant to fill. Any that outlasts this has leaked.
	resp, err := s.http.Post("http://"+s.addr+"/admin/forget", "application/json", nil)
	if err != nil {
		s.t.Fatal(err)
	}
	resp.Body.Close()
	s.http.CloseIdleConnections()
	const idleEngineConnections = 3500 * time.Millisecond
	time.Sleep(idleEngineConnections)
	for range 30 {
		runtime.GC()
		runtime.GC() // pools empty on the second
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		descriptors, err := os.ReadDir("/dev/fd")
		if err != nil {
			s.t.Error(err)
		}
		f = footprint{runtime.NumGoroutine(), len(descriptors), int64(memory.HeapAlloc), treeBytes(filepath.Join(s.dir, "store")) + treeBytes(s.llama.SlotDir)}
		if good(f) {
			break
		}
		time.Sleep(time.Second)
	}
	return f
}

func treeBytes(dir string) (total int64) {
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error { // files come and go
		if err == nil && entry.Type().IsRegular() {
			if info, err := entry.Info(); err == nil {
				total += info.Size()
			}
		}
		return nil
	})
	return total
}

func soakSleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
