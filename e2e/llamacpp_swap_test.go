//go:build e2e

package e2e

import (
	"context"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench/rig"
)

// swapper stands between the proxy and a real engine, and restarts that with another model just before a chosen slot call.
type swapper struct {
	t      *testing.T
	config backend.Config

	mu            sync.Mutex
	engine        *process.Process
	before, model string
}

func (s *swapper) run(model string) {
	if s.engine != nil {
		s.engine.Kill()
	}
	var err error
	if s.engine, err = process.Start(process.Spec{Command: slices.Concat(s.config.Command, []string{"-m", enginetest.Model(s.t, model)})}); err != nil {
		s.t.Error(err)
	}
	client := backend.NewClient(s.config.URL, "")
	defer client.Close()
	until(s.t, func() bool { _, err := client.Get(s.t.Context(), "/health"); return err == nil })
}

func (s *swapper) swapBefore(action, model string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.before, s.model = action, model
}

func (s *swapper) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	if s.before != "" && r.URL.Query().Get("action") == s.before {
		s.before = ""
		s.run(s.model)
	}
	s.mu.Unlock()
	forwardTo(s.config.URL).ServeHTTP(w, r)
}

func TestAModelSwappedBetweenLookupAndRestoreGetsNoKVOfTheOther(t *testing.T) {
	s := &swapper{t: t, config: enginetest.LlamaCpp(t, "dense-a.gguf", "-np", "1", "--cache-ram", "0")}
	s.run("dense-a.gguf")
	t.Cleanup(func() { s.engine.Kill() })
	front := httptest.NewServer(s)
	t.Cleanup(front.Close)
	r := start(t, rig.Options{Backends: []backend.Config{{URL: front.URL, SlotDir: s.config.SlotDir}}})

	prompt := userSays(tinyText(1, 300))
	first := chatWith(t, r, prompt)
	must(t, r.Forget(t.Context()))
	must(t, r.Settle(t.Context()))
	s.swapBefore("restore", "dense-b.gguf")
	got := chatWith(t, r, prompt).is(t, "cold", "none", 0)

	direct, err := backend.NewClient(s.config.URL, "").Post(t.Context(), "/v1/chat/completions",
		map[string]any{"messages": prompt, "max_tokens": 8, "temperature": 0, "cache_prompt": false})
	must(t, err)
	if got.says(t, answered{Text: gjson.GetBytes(direct, "choices.0.message.content").Str}); got.Text == first.Text {
		t.Error("the model was never swapped")
	}
}

func TestLlamaCppKeepsSaltsApartAndInMemoryPromptsOffTheDisk(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf")
	cached := func(prompt, fields string) int64 {
		t.Helper()
		body := `{"max_tokens":1,"prompt":"` + prompt + `",` + fields + `}`
		reply, err := backend.NewClient(r.URL, "").Post(t.Context(), "/v1/completions", []byte(body))
		must(t, err)
		return gjson.GetBytes(reply, "usage.prompt_tokens_details.cached_tokens").Int()
	}
	private, inMemory := tinyText(1, 200), `"prompt_cache_retention":"in_memory"`
	cached(private, inMemory)
	if hit, c := cached(private, inMemory), settledStats(t, r).Cache; hit != 199 || c.BytesWritten != 0 {
		t.Errorf("in_memory: %d tokens cached, and %d bytes written", hit, c.BytesWritten)
	}

	secret := tinyText(2, 200)
	cached(secret, `"cache_salt":"a"`)
	// A prompt that is too long takes a slot, and leaves what the slot held.
	tooLong := `{"cache_salt":"b","prompt":"` + secret + tinyText(3, 9000) + `"}`
	for range 4 {
		if _, err := backend.NewClient(r.URL, "").Post(t.Context(), "/v1/completions", []byte(tooLong)); err == nil {
			t.Fatal("the prompt was not too long")
		}
	}
	if got := cached(secret, `"cache_salt":"b","cache_prompt":true,"cache_prompt":true,"id_slot":-1,"id_slot":-1`); got != 0 {
		t.Errorf("another salt got %d cached tokens", got)
	}
	if got := cached(secret, `"cache_salt":"a"`); got != 199 {
		t.Errorf("the same salt got %d cached tokens", got)
	}
}

func TestAPromptThatTheEngineIsSlowToRefuseHoldsUpNoOtherRequest(t *testing.T) {
	for name, salt := range map[string]string{"one tenant": "", "two salts": "other"} {
		t.Run(name, func(t *testing.T) {
			config := enginetest.LlamaCpp(t, "dense-a.gguf")
			startBare(t, config)
			// The front keeps every long body from the engine, as if that took for ever to tokenize it.
			arrived, release := make(chan struct{}, 8), make(chan struct{})
			forward := forwardTo(config.URL)
			front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.ContentLength > 20000 {
					arrived <- struct{}{}
					<-release
				}
				forward.ServeHTTP(w, r)
			}))
			t.Cleanup(front.Close)
			r := start(t, rig.Options{Backends: []backend.Config{{URL: front.URL, SlotDir: config.SlotDir}}})
			chatWith(t, r, userSays(" hi"))

			var long sync.WaitGroup
			defer long.Wait()
			defer close(release)
			for _, tokens := range []int{9000, 200000} {
				long.Go(func() {
					_, err := backend.NewClient(r.URL, "").Post(context.Background(), chatAPI, object{"messages": userSays(tinyText(1, tokens)), "cache_salt": salt})
					if err == nil || !strings.Contains(backend.Unredacted(err), "exceeds the available context") {
						t.Errorf("%d tokens: got %v, want the engine's refusal", tokens, err)
					}
				})
				<-arrived
				chatWith(t, r, userSays(" hello"))
			}
		})
	}
}

// forwardTo stands in front of an engine that may restart.
func forwardTo(engine string) http.Handler {
	target, _ := url.Parse(engine)
	forward := httputil.NewSingleHostReverseProxy(target)
	forward.Transport = &http.Transport{DisableKeepAlives: true}
	return forward
}

func TestConcurrentTenantsOnMessagesComputeEachPromptOnce(t *testing.T) {
	const tenants, tokens = 4, 300
	r := startLlamaCpp(t, "dense-a.gguf", "--metrics")
	engine := backend.NewClient(r.Backends[0].URL, "")
	for _, salt := range []string{"a", "b"} {
		post(t, r.URL, messagesAPI, object{"messages": userSays(" hi"), "cache_salt": salt})
	}
	before := computedBy(t, engine)
	var all sync.WaitGroup
	for i := range uint64(tenants) {
		all.Go(func() {
			if _, err := backend.NewClient(r.URL, "").Post(t.Context(), messagesAPI, object{"messages": userSays(tinyText(i, tokens)), "max_tokens": 4, "cache_salt": i}); err != nil {
				t.Error(err)
			}
		})
	}
	all.Wait()
	if computed := computedBy(t, engine) - before; computed > tenants*(tokens+30) {
		t.Errorf("the engine computed %d tokens", computed)
	}
}
