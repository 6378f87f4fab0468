package playback

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tidwall/gjson"
	"go.uber.org/goleak"

	"rekindle/bench/trace"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// server stands in for an engine whose tokens are words, and which caches every prompt.
type server struct {
	noUsage, strict bool
	hold            func(body string) // is called with each request in flight

	mu           sync.Mutex
	bodies       []string
	prompts      [][]string
	flying, peak int
}

func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	raw, _ := io.ReadAll(r.Body)
	body := string(raw)
	switch {
	case r.URL.Path == "/v1/models":
		fmt.Fprint(w, `{"data":[{"id":"listed"}]}`)
		return
	case r.Method != http.MethodPost:
		http.NotFound(w, r)
		return
	case strings.Contains(body, "refuse me"), s.strict && strings.Contains(body, "ignore_eos"):
		http.Error(w, `{"error":{"message":"no"}}`, http.StatusBadRequest)
		return
	}
	words, cached := strings.Fields(gjson.Get(body, "messages.0.content").Str), 0
	s.mu.Lock()
	for _, earlier := range s.prompts {
		n := 0
		for n < min(len(words), len(earlier)) && words[n] == earlier[n] {
			n++
		}
		cached = max(cached, n)
	}
	s.bodies, s.prompts = append(s.bodies, body), append(s.prompts, words)
	s.flying++
	s.peak = max(s.peak, s.flying)
	s.mu.Unlock()
	if s.hold != nil {
		s.hold(body)
	}
	s.mu.Lock()
	s.flying--
	s.mu.Unlock()
	fmt.Fprint(w, "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\ndata: {\"choices\":[{\"delta\":{\"content\":\"b\"},\"finish_reason\":\"length\"}]}\n\n")
	if !s.noUsage {
		fmt.Fprintf(w, `data: {"usage":{"prompt_tokens":%d,"completion_tokens":2,"prompt_tokens_details":{"cached_tokens":%d}}}`+"\n\n", len(words), cached)
	}
	fmt.Fprint(w, "data: [DONE]\n\n")
}

func play(t *testing.T, s *server, o Options, lines ...string) (Result, error) {
	t.Helper()
	listener := httptest.NewServer(s)
	defer listener.Close()
	path := filepath.Join(t.TempDir(), "trace.jsonl")
	if err := os.WriteFile(path, []byte(strings.Join(lines, "\n")), 0o600); err != nil {
		t.Fatal(err)
	}
	if o.URL, o.Timeout = listener.URL, time.Minute; o.Scale == 0 {
		o.Scale = 1
	}
	return Run(t.Context(), trace.File{Path: path}.Requests(), o)
}

func mooncake(millis, tokens int, ids string) string {
	return fmt.Sprintf(`{"timestamp":%d,"input_length":%d,"output_length":100,"hash_ids":[%s]}`, millis, tokens, ids)
}

func chat(messages ...string) string {
	return `{"model":"m","messages":[{"role":"user","content":"` + strings.Join(messages, `"},{"role":"user","content":"`) + `"}]}`
}

func near(got, want int64) bool { return max(got-want, want-got) <= 8 }

func TestPromptsHaveTheTracesLengthsAndSharingAtAnyScale(t *testing.T) {
	for _, scale := range []float64{1, 0.1} {
		s := &server{}
		r, err := play(t, s, Options{Scale: scale}, mooncake(0, 1300, "1,2,3"), mooncake(1, 2000, "1,2,4,5"), mooncake(2, 700, "6,7"))
		if err != nil {
			t.Fatal(err)
		}
		if !near(r.PromptTokens, int64(4000*scale)) || !near(r.CachedTokens, int64(1024*scale)) || r.States["cold"].Count != 2 || r.States["prefix"].Count != 1 {
			t.Errorf("scale %v: %+v", scale, r)
		}
		if last := s.bodies[len(s.bodies)-1]; gjson.Get(last, "max_tokens").Num != 100*scale || gjson.Get(last, "model").Str != "listed" {
			t.Errorf("scale %v: sent %.80s", scale, last)
		}
	}
}

func TestRecordedBodiesGoAsTheyAreAndInOrder(t *testing.T) {
	s := &server{}
	const body = `{"top_k":3,"model":"m","messages":[{"role":"user","content":"x"}]`
	if _, err := play(t, s, Options{}, body+"}", `{"url":"/v1/completions","body":{"model":"m","prompt":"y"}}`); err != nil {
		t.Fatal(err)
	}
	const added = `,"stream":true,"stream_options":{"include_usage":true}}`
	if want := []string{body + added, `{"model":"m","prompt":"y"` + added}; !slices.Equal(s.bodies, want) {
		t.Errorf("sent %q", s.bodies)
	}
}

func TestATurnWaitsForTheOneBeforeItWhileOthersPass(t *testing.T) {
	var bothArrived sync.WaitGroup
	bothArrived.Add(2)
	s := &server{hold: func(body string) {
		if !strings.Contains(body, "two") {
			bothArrived.Done()
			bothArrived.Wait()
		}
	}}
	if _, err := play(t, s, Options{Concurrency: 2}, chat("one"), chat("one", "two"), chat("one", "two", "three"), chat("other")); err != nil {
		t.Fatal(err)
	}
	if !strings.Contains(s.bodies[2], "two") || strings.Contains(s.bodies[2], "three") || s.peak != 2 {
		t.Errorf("peak %d, order %q", s.peak, s.bodies)
	}
}

func TestConcurrencyIsReachedAndNotExceeded(t *testing.T) {
	var lines []string
	for i := range 12 {
		lines = append(lines, chat(fmt.Sprint(i)))
	}
	s := &server{hold: func(string) { time.Sleep(50 * time.Millisecond) }}
	if r, err := play(t, s, Options{Concurrency: 3}, lines...); err != nil || s.peak != 3 || r.Requests != 12 {
		t.Errorf("peak %d, %d requests, %v", s.peak, r.Requests, err)
	}
}

func TestRecordedTimesAreKeptAndABacklogCountsInTTFT(t *testing.T) {
	timed := func(millis int) string {
		return fmt.Sprintf(`{"timestamp":%d,"body":%s}`, millis, chat(fmt.Sprint(millis)))
	}
	r, err := play(t, &server{}, Options{Speed: 100}, timed(0), timed(20_000))
	if err != nil || r.Seconds < 0.2 || r.Seconds > 10 {
		t.Errorf("20 s at speed 100 took %v s: %v", r.Seconds, err)
	}
	slow := &server{hold: func(string) { time.Sleep(50 * time.Millisecond) }}
	r, err = play(t, slow, Options{Speed: 1, Concurrency: 1}, timed(0), timed(1), timed(2), timed(3))
	if err != nil || r.TTFT.P99 < 190 || r.Delay.P99 < 140 {
		t.Errorf("the last of four 50 ms requests: TTFT %v, delay %v, %v", r.TTFT, r.Delay, err)
	}
}

func TestTheRestartComesBetweenRequests(t *testing.T) {
	s := &server{}
	var seen []int
	restart := func(context.Context) error {
		s.mu.Lock()
		defer s.mu.Unlock()
		seen = append(seen, len(s.bodies), s.flying)
		return nil
	}
	r, err := play(t, s, Options{Concurrency: 4, RestartAfter: 2, restartWith: restart}, chat("a"), chat("b"), chat("c"))
	if err != nil || r.Requests != 3 || !slices.Equal(seen, []int{2, 0}) {
		t.Errorf("sent and in flight at restarts: %v; %d requests, %v", seen, r.Requests, err)
	}
}

func TestFailuresAreCountedByCauseAndAllFailingIsAnError(t *testing.T) {
	r, err := play(t, &server{}, Options{}, chat("a"), chat("refuse me"), chat("refuse me too"))
	if err != nil || r.Errors != 2 || len(r.Failures) != 1 || r.Failures[0].Line != 2 || r.States["cold"].Count != 1 {
		t.Errorf("%+v, %v", r, err)
	}
	if _, err := play(t, &server{}, Options{}, chat("refuse me")); err == nil || !strings.Contains(err.Error(), "every request failed") {
		t.Error(err)
	}
}

func TestAStrictServerWithoutUsageIsPlayedWithUnknownStates(t *testing.T) {
	r, err := play(t, &server{noUsage: true, strict: true}, Options{}, mooncake(0, 600, "1,2"))
	if err != nil || r.States[Unknown].Count != 1 || r.HitRate != nil || r.TTFT.P50 == 0 {
		t.Errorf("%+v, %v", r, err)
	}
}

func TestQuantilesAreNearestRanks(t *testing.T) {
	var few timings
	for _, took := range []time.Duration{30 * time.Millisecond, 10 * time.Millisecond, time.Second} {
		few.add(took)
	}
	if q := few.quantiles(); !near(int64(q.P50), 30) || !near(int64(q.P95), 1000) {
		t.Errorf("%+v", q)
	}
}
