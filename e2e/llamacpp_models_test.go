//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

type object = map[string]any

// post sends an unstreamed greedy request.
func post(t testing.TB, url, api string, body object) gjson.Result {
	t.Helper()
	client := backend.NewClient(url, "")
	defer client.Close()
	request := object{"model": "tiny", "temperature": 0, "max_tokens": 8}
	for name, value := range body {
		request[name] = value
	}
	reply, err := client.Post(t.Context(), api, request)
	must(t, err)
	return gjson.ParseBytes(reply)
}

func textOf(reply gjson.Result) string {
	return reply.Get("[choices.0.message.content,content.0.text,output.0.content.0.text].0").Str
}

func cachedOf(reply gjson.Result) int {
	return int(reply.Get("usage.[prompt_tokens_details.cached_tokens,input_tokens_details.cached_tokens,cache_read_input_tokens].0").Int())
}

// eachStatefulModel runs a test on each kind of model whose state cannot be cut back.
func eachStatefulModel(t *testing.T, test func(*testing.T, *rig.Rig)) {
	for _, setup := range []string{"hybrid.gguf", "qwen35.gguf -np 1", "recurrent.gguf", "sliding.gguf", "sliding.gguf --swa-full", "older hybrid.gguf -np 1", "older sliding.gguf"} {
		t.Run(setup, func(t *testing.T) {
			engine, words := enginetest.LlamaCpp, strings.Fields(setup)
			if words[0] == "older" {
				engine, words = enginetest.OlderLlamaCpp, words[1:]
			}
			r := start(t, rig.Options{Backends: []backend.Config{engine(t, words[0], append(words[1:], exactSums...)...)}})
			test(t, r)
			wantNoCacheTrouble(t, r)
		})
	}
}

func TestModelsWithStateResumeAfterKill9WhereLaterPromptsLeave(t *testing.T) {
	eachStatefulModel(t, func(t *testing.T, r *rig.Rig) {
		system, document := transcript{}.with("system", tinyText(1, 400)), tinyText(2, 1200)
		asking := func(seed uint64) transcript { return system.with("user", document+tinyText(seed, 20)) }
		chatWith(t, r, asking(3)).is(t, "cold", "none", 0)
		second := chatWith(t, r, asking(4))
		// As when a client strips reasoning: the next turn does not continue what the engine holds.
		next := asking(4).with("assistant", " ok").with("user", tinyText(5, 20))

		crash(t, r)
		for _, c := range []struct {
			chat   transcript
			cached int
		}{
			{next, second.PromptTokens * 97 / 100},
			{asking(6), 1600},
			{system.with("user", tinyText(7, 20)), 400},
			{asking(3), second.PromptTokens * 97 / 100},
		} {
			got := chatWith(t, r, c.chat)
			if got.Source != "disk" || got.CachedTokens < c.cached {
				t.Errorf("got %+v, want %d tokens from the disk", got, c.cached)
			}
			wantFreshReply(t, r.URL, call{chat: c.chat, maxTokens: 8}, got.Text, tie)
			crash(t, r)
		}
	})
}

func TestAWindowThatWasRestoredIsNotCutBackIntoItsMissingRows(t *testing.T) {
	r := startExactLlamaCpp(t, "sliding.gguf", "--swa-full", "-np", "1")
	for seed, proxyRestarts := range []bool{false, true} {
		text := tinyText(uint64(seed), 600)
		chatWith(t, r, userSays(text))
		crash(t, r)
		if got := chatWith(t, r, userSays(text)); got.Source != "disk" {
			t.Errorf("got %+v", got)
		}
		if proxyRestarts {
			must(t, r.Settle(t.Context()))
			r.KillProxy()
			must(t, r.Launch(t.Context()))
		}
		shorter := userSays(text[:3*500] + " zz")
		wantFreshReply(t, r.URL, call{chat: shorter, maxTokens: 8}, chatWith(t, r, shorter).Text, tie)
	}
}

func TestKVThatARequestHadShiftedIsNotGivenToOthers(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", "-np", "1")
	first, dropped, last := tinyText(1, 200), tinyText(2, 100), tinyText(3, 200)
	post(t, r.URL, "/v1/completions", object{"prompt": first + dropped + last, "n_cache_reuse": 64})
	if got := cachedOf(post(t, r.URL, "/v1/completions", object{"prompt": first + last, "n_cache_reuse": 64})); got < 390 {
		t.Errorf("the engine reused only %d tokens", got)
	}
	crash(t, r)
	if got := cachedOf(post(t, r.URL, "/v1/completions", object{"prompt": first + last})); got > 200 {
		t.Errorf("%d tokens were cached", got)
	}
}

func TestKVOfOneWindowIsNotRestoredUnderAnother(t *testing.T) {
	for name, c := range map[string]struct {
		engine func(testing.TB, string, ...string) backend.Config
		remote bool
	}{
		"by its flags":   {enginetest.OlderLlamaCpp, false},
		"by its measure": {enginetest.LlamaCpp, true},
	} {
		t.Run(name, func(t *testing.T) {
			config := c.engine(t, "sliding.gguf", "-np", "1")
			seen := backend.Config{URL: config.URL, SlotDir: config.SlotDir}
			if c.remote { // rekindle then finds this process at the address, and none of the engine's flags
				front := httptest.NewServer(forwardTo(config.URL))
				t.Cleanup(front.Close)
				seen.URL = front.URL
			}
			engine := startBare(t, config)
			r := start(t, rig.Options{Backends: []backend.Config{seen}})
			prompt := userSays(tinyText(1, 700))
			chatWith(t, r, prompt)
			for _, window := range []int{129, 129, 32} {
				before := config.Command[len(config.Command)-1]
				config.Command = append(config.Command[:slices.Index(config.Command, "-np")+2], "--override-kv", fmt.Sprint("gemma3.attention.sliding_window=int:", window))
				crash(t, r, engine.stop, func() { engine = startBare(t, config) })
				if got, same := chatWith(t, r, prompt), before == config.Command[len(config.Command)-1]; (got.CachedTokens > 0) != same {
					t.Errorf("with a window of %d after %q, %d tokens were cached", window, before, got.CachedTokens)
				}
			}
		})
	}
}

func TestKVOfAnAdaptersEarlierScaleIsNotStoredUnderItsNewOne(t *testing.T) {
	r := startExactLlamaCpp(t, "dense-a.gguf", "--lora", enginetest.Model(t, "dense-a-lora.gguf"), "-np", "1")
	setScale := func() {
		_, err := backend.NewClient(r.Backends[0].URL, "").Post(t.Context(), "/lora-adapters", []byte(`[{"id":0,"scale":0}]`))
		must(t, err)
	}
	chat := userSays(tinyText(1, 400))
	for turn := range uint64(3) {
		chat = chat.with("assistant", " ok").with("user", tinyText(2+turn, 40))
		chatWith(t, r, chat)
		must(t, r.Settle(t.Context()))
		setScale()
	}
	crash(t, r)
	setScale()
	got := chatWith(t, r, chat)
	if got.Source != "disk" {
		t.Errorf("got %+v", got)
	}
	wantFreshReply(t, r.URL, call{chat: chat, maxTokens: 8}, got.Text, tie)
}

func TestEachChoiceOfAdaptersHasItsOwnKV(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", "--lora", enginetest.Model(t, "dense-a-lora.gguf"))
	ask := func(scale float64) gjson.Result {
		body := object{"messages": userSays(tinyText(1, 400))}
		if scale != 1 {
			body["lora"] = []object{{"id": 0, "scale": scale}}
		}
		return post(t, r.URL, chatAPI, body)
	}
	scales, texts := []float64{0, 1, 2}, map[float64]string{}
	for _, scale := range scales {
		if got := ask(scale); cachedOf(got) != 0 {
			t.Errorf("scale %v got %d tokens of another", scale, cachedOf(got))
		}
		texts[scale] = textOf(ask(scale))
	}
	crash(t, r)
	for _, scale := range scales {
		if got := ask(scale); cachedOf(got) < 400 || textOf(got) != texts[scale] || scale != 1 && texts[scale] == texts[1] {
			t.Errorf("scale %v: got %q with %d tokens cached, and before %v", scale, textOf(got), cachedOf(got), texts)
		}
	}
	wantNoCacheTrouble(t, r)
}

func TestDraftsAreAcceptedOnARestoredPrompt(t *testing.T) {
	for _, model := range []string{"dense-a.gguf", "hybrid.gguf", "sliding.gguf"} {
		t.Run(model, func(t *testing.T) {
			// The draft is the model itself, so nearly all of its tokens are right if it has the prompt too.
			r := startLlamaCpp(t, model, "-md", enginetest.Model(t, model), "--spec-type", "draft-simple", "-td", "1", "--spec-draft-p-min", "0")
			chat := userSays(tinyText(1, 400))
			post(t, r.URL, chatAPI, object{"messages": chat, "max_tokens": 32})
			crash(t, r)
			got := post(t, r.URL, chatAPI, object{"messages": chat, "max_tokens": 32})
			if accepted := got.Get("timings.draft_n_accepted").Num; cachedOf(got) < 400 || accepted < 10 || accepted < 0.8*got.Get("timings.draft_n").Num {
				t.Errorf("after kill -9: %s", got.Get("timings"))
			}
			wantNoCacheTrouble(t, r)
		})
	}
}

func TestAReasoningEffortIsTokenizedAsTheEngineDoes(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", "--skip-chat-parsing", "--chat-template-file", enginetest.Model(t, "thinking-template.jinja"))
	asks := map[string]object{
		chatAPI:      {"reasoning_effort": "high", "messages": userSays(tinyText(1, 300))},
		responsesAPI: {"reasoning": object{"effort": "high"}, "input": tinyText(2, 300)},
		messagesAPI:  {"output_config": object{"effort": "high"}, "messages": userSays(tinyText(3, 300))},
	}
	for api, body := range asks {
		post(t, r.URL, api, body)
	}
	crash(t, r)
	for api, body := range asks {
		if got := cachedOf(post(t, r.URL, api, body)); got < 300 {
			t.Errorf("%s: %d tokens came back", api, got)
		}
	}
}

func TestAPrefillInStepsLooksLikeOneToTheClient(t *testing.T) {
	r := startLlamaCpp(t, "hybrid.gguf", "--metrics")
	engine := backend.NewClient(r.Backends[0].URL, "")
	chat := func(seed uint64) transcript {
		return transcript{}.with("system", tinyText(seed, 900)).with("user", " hi")
	}
	seconds := func() float64 { return rigtest.MetricOf(t, engine, "prompt_seconds_total") }

	before := seconds()
	got := post(t, r.URL, chatAPI, object{"messages": chat(1)})
	timings, spent := got.Get("timings"), 1000*(seconds()-before)
	if cachedOf(got) != 0 || timings.Get("prompt_n").Int() != got.Get("usage.prompt_tokens").Int() || timings.Get("prompt_ms").Num < spent/2 {
		t.Errorf("the engine spent %.0f ms on a cold prompt, and the client is told %s", spent, timings)
	}

	_, events := call{api: chatAPI, chat: chat(2), maxTokens: 1, fields: object{"return_progress": true}}.send(t, r.URL)
	first := slices.IndexFunc(events, func(e gjson.Result) bool { return e.Get("prompt_progress").Exists() })
	if first < 0 || events[first].Get("prompt_progress.processed").Int() > 32 {
		t.Errorf("the progress does not start at the beginning: %v", events)
	}

	crash(t, r)
	afresh := call{api: chatAPI, chat: chat(1), maxTokens: 1, fields: object{"cache_prompt": false}}
	if got := afresh.measure(t, r.URL, engine); got.computed != int(timings.Get("prompt_n").Int()) || settledStats(t, r).Recent[0].Restore != 0 {
		t.Errorf("with cache_prompt false, the engine computed %d tokens", got.computed)
	}
}

func TestALongPrefillInStepsHoldsUpNoOtherRequest(t *testing.T) {
	r := startLlamaCpp(t, "hybrid.gguf", "-b", "64", "-c", "32768")
	engine := backend.NewClient(r.Backends[0].URL, "")
	busy := func() bool {
		slots, _ := engine.Get(t.Context(), "/slots")
		return gjson.GetBytes(slots, "#(is_processing==true)#|#(n_prompt_tokens_processed>=500)").Exists()
	}
	ctx, cancel := context.WithCancel(t.Context())
	long := bench.Question("tiny", tinyText(1, 30000), 1)
	var asking sync.WaitGroup
	asking.Go(func() { _, _ = bench.NewClient(r.URL, "").Chat(ctx, long) })
	until(t, busy)
	post(t, r.URL, chatAPI, object{"messages": userSays(" hi"), "max_tokens": 1})
	if stats, err := r.Stats(t.Context()); err != nil || len(stats.Recent) != 1 {
		t.Error("a short request was answered only after the long one")
	}
	cancel()
	asking.Wait()
	until(t, func() bool { return len(settledStats(t, r).Recent) > 1 })

	computed := settledStats(t, r).Cache.BytesWritten / (tinyTokenBytes / 2) // half of this model's layers have rows
	crash(t, r)
	if got := chatWith(t, r, userSays(tinyText(1, int(computed)+100))); got.Source != "disk" || got.CachedTokens < 500 {
		t.Errorf("after the cancelled prefill: %+v", got)
	}
}

func TestAShortSharedPrefixIsReusedOnEveryAPI(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf")
	system := transcript{}.with("system", tinyText(1, 100))
	for i, api := range []string{chatAPI, chatAPI, responsesAPI, messagesAPI} {
		call{api: api, chat: system.with("user", tinyText(uint64(2+i), 1200)), maxTokens: 1}.send(t, r.URL)
		if got := settledStats(t, r).Recent[0]; i > 0 && (got.CachedTokens < 100 || got.CachedTokens > 130) {
			t.Errorf("%s: %+v", api, got)
		}
	}
}
