package supervise

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"rekindle/backend"
	"rekindle/backend/openai"
	"rekindle/backend/process"
	"rekindle/cache"
)

// The test binary doubles as an engine that answers every request with its process id, one at a time.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == "engine" {
		var thread sync.Mutex
		server := http.Server{Addr: os.Args[2], ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			thread.Lock()
			defer thread.Unlock()
			if r.Method == http.MethodPost { // a prefill, for as long as its client waits
				<-r.Context().Done()
			}
			_, _ = w.Write([]byte(strconv.Itoa(os.Getpid())))
		})}
		panic(server.ListenAndServe())
	}
	m.Run()
}

func fakeEngine(t *testing.T) backend.Config {
	port, err := process.FreePort()
	if err != nil {
		t.Fatal(err)
	}
	address := "127.0.0.1:" + strconv.Itoa(port)
	return backend.Config{URL: "http://" + address + "/v1", Command: []string{os.Args[0], "engine", address}}
}

func watch(t *testing.T, config backend.Config) *Backend {
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: cache.MinSize})
	if err != nil {
		t.Fatal(err)
	}
	b := Watch(backend.Env{Config: config, Store: store, Log: slog.New(slog.DiscardHandler)}, Options{
		Engines: []backend.Engine{openai.Engine}, StallAfter: time.Second,
	})
	t.Cleanup(func() {
		b.Close()
		store.Close()
	})
	return b
}

func await(t *testing.T, b *Backend, reached func(Status) bool) Status {
	t.Helper()
	for limit := time.After(2 * time.Minute); ; {
		status, changed := b.Status()
		if reached(status) {
			return status
		}
		select {
		case <-changed:
		case <-limit:
			t.Fatalf("stuck at %+v", status)
		}
	}
}

func isUp(s Status) bool { return s.Up }

func enginePID(t *testing.T, b *Backend) int {
	reply, _ := b.Client().Get(t.Context(), "/")
	pid, err := strconv.Atoi(string(reply))
	if err != nil {
		t.Fatal(err)
	}
	return pid
}

func TestACommandIsStartedRestartedAsANewRunAndStopped(t *testing.T) {
	b := watch(t, fakeEngine(t))
	first := await(t, b, isUp)
	engine, err := os.FindProcess(enginePID(t, b))
	if err != nil {
		t.Fatal(err)
	}
	if err := engine.Kill(); err != nil {
		t.Fatal(err)
	}
	await(t, b, func(s Status) bool { return s.Up && s.Identity.Run != first.Identity.Run })
	pid := enginePID(t, b)
	b.Close()
	if _, err := process.Describe(pid); err == nil {
		t.Error("the engine outlived its backend")
	}
}

func TestASilentEngineIsGivenTimeForItsRequestAndThenKilled(t *testing.T) {
	b := watch(t, fakeEngine(t))
	first := await(t, b, isUp)
	pid, done := enginePID(t, b), b.Busy()
	prefill := make(chan error, 1)
	go func() {
		_, err := b.Client().Post(t.Context(), "/", []byte{})
		prefill <- err
	}()
	for stall := range 8 {
		if stall == 4 {
			done() // as when its client gives up
		}
		select {
		case <-b.Stalled().Done():
		case err := <-prefill:
			t.Fatalf("the prefill ended with %v", err)
		}
	}
	await(t, b, func(s Status) bool { return s.Up && s.Identity.Run != first.Identity.Run })
	if _, err := process.Describe(pid); err == nil {
		t.Error("the hung engine is still there")
	}
}

func TestACommandThatKeepsFailingStopsBeingWaitedForAndSaysWhy(t *testing.T) {
	for want, command := range map[string][]string{
		"error: no such model": {"sh", "-c", "echo loading; echo error: no such model; exit 1"},
		"install it":           {"no-such-engine"},
	} {
		config := fakeEngine(t)
		config.Command = command
		status := await(t, watch(t, config), func(s Status) bool { return !s.Starting })
		if !strings.Contains(status.Err.Error(), want) {
			t.Errorf("got %v, want %q", status.Err, want)
		}
	}
}

func TestAServerThatAlreadyAnswersIsNotStartedTwice(t *testing.T) {
	theirs := httptest.NewServer(http.NotFoundHandler())
	defer theirs.Close()
	started := t.TempDir() + "/started"
	b := watch(t, backend.Config{URL: theirs.URL, Command: []string{"touch", started}})
	await(t, b, isUp)
	b.Probe(t.Context())
	if _, err := os.Stat(started); err == nil {
		t.Error("the command was run")
	}
	theirs.Close()
	await(t, b, func(Status) bool { _, err := os.Stat(started); return err == nil })
}
