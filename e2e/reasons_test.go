//go:build e2e && unix

package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/report"
	"rekindle/bench/rig"
)

func statsOf(t *testing.T, r *rig.Rig) gjson.Result {
	t.Helper()
	return gjson.ParseBytes(settledStats(t, r).Raw)
}

// wantMiss sends a chat, and checks its miss's summary and that /stats has advice for it.
func wantMiss(t *testing.T, r *rig.Rig, chat transcript, summary, advice string) {
	t.Helper()
	chatWith(t, r, chat)
	stats := statsOf(t, r)
	miss := stats.Get("recent.0.miss")
	advised := slices.ContainsFunc(stats.Get("misses").Array(), func(m gjson.Result) bool {
		return m.Get("cause").Str == miss.Get("cause").Str && m.Get("pattern").Str == miss.Get("pattern").Str && strings.Contains(m.Get("advice").Str, advice)
	})
	if miss.Get("summary").Str != summary || !advised {
		t.Errorf("got %s, want %q and advice with %q among %s", stats.Get("recent.0"), summary, advice, stats.Get("misses"))
	}
}

func restartCleanly(t *testing.T, r *rig.Rig) {
	t.Helper()
	r.Proxy().Stop(time.Minute)
	r.Kill()
	must(t, r.Launch(t.Context()))
}

func TestASecondQuestionOnADocumentFindsNoSnapshotAndTheThirdFindsOne(t *testing.T) {
	r, document := startLlamaCpp(t, "hybrid.gguf"), tinyText(1, 800)
	chatWith(t, r, userSays(document+tinyText(2, 30)))
	wantMiss(t, r, userSays(document+tinyText(3, 30)), "no snapshot stood there; one does now", "snapshot")
	if third := chatWith(t, r, userSays(document+tinyText(4, 30))); third.CachedTokens < 700 {
		t.Errorf("the third question reused %d tokens", third.CachedTokens)
	}
}

func TestChangesAndLimitsAreNamedWithWhatToDo(t *testing.T) {
	r := start(t, rig.Options{
		Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf")},
		Settings: map[string]any{"cache": map[string]any{"max_daily_writes": "1MiB"}},
	})
	a, b, c := tinyText(1, 200)+"\n", tinyText(2, 200)+"\n", tinyText(3, 200)+"\n"
	const known = "diverged at message 0: known text came after a change"
	wantMiss(t, r, userSays(a+b+c), "new prompt", "Nothing to fix")
	wantMiss(t, r, userSays(c+a+b), known, "Put the text that repeats first")
	wantMiss(t, r, userSays("It is 09:41.\n"+a+b+c), known, "a time or a question last")
	for i, times := range [][2]string{{"Nous sommes le jeudi 31 décembre 2026, 23h59.", "Nous sommes le vendredi 1er janvier 2027, 0h05."}, {"现在是下午3点05分。", "现在是上午9点41分。"}} {
		dated := func(time string) transcript {
			return transcript{}.with("system", time+"\n"+tinyText(uint64(10+i), 100)).with("user", tinyText(uint64(20+i), 5))
		}
		chatWith(t, r, dated(times[0]))
		wantMiss(t, r, dated(times[1]), "diverged in the system prompt: a date or counter", "Move it")
	}

	long, short := userSays(tinyText(30, 600)), userSays(tinyText(31, 100))
	chatWith(t, r, long)
	chatWith(t, r, short)
	restartCleanly(t, r)
	if warning := statsOf(t, r).Get("cache.limited").Str; !strings.Contains(warning, "cache.max_daily_writes") {
		t.Errorf("the warning is %q", warning)
	}
	wantOutput(t, "cache.max_daily_writes is stopping saves", "stats", "--url", r.URL)
	for _, chat := range []transcript{long, short} {
		wantMiss(t, r, chat, "not saved: max_daily_writes was reached", "Raise cache.max_daily_writes")
	}
}

func TestAnEngineWithAKeyThatTheBackendLacksAsksForIt(t *testing.T) {
	for _, kind := range []string{"auto", "llamacpp"} {
		engine := enginetest.LlamaCpp(t, "dense-a.gguf", "--api-key", "secret")
		engine.Kind = kind
		if why := statsOf(t, start(t, rig.Options{Backends: []backend.Config{engine}})).Get("backends.0.not_saving").Str; !strings.Contains(why, "set api_key") {
			t.Errorf("kind %s: %q", kind, why)
		}
	}
}

// resultsOf gives the text of each result of a reply to a list, streamed or not, by its index.
func resultsOf(t *testing.T, url, api string, body object) map[int64]string {
	t.Helper()
	client := backend.NewClient(url, "")
	defer client.Close()
	reply, err := client.Post(t.Context(), api, body)
	must(t, err)
	events, texts := []string{string(reply)}, map[int64]string{}
	if body["stream"] == true {
		events = strings.Split(string(reply), "data: ")
		if done := strings.Count(string(reply), "[DONE]"); api == "/v1/completions" && (done != 1 || !strings.HasSuffix(string(reply), "[DONE]\n\n")) {
			t.Errorf("the stream ends %d times: %s", done, reply)
		}
	}
	for _, event := range events {
		results := gjson.Parse(event)
		if results.Get("choices").Exists() {
			results = results.Get("choices")
		}
		for _, result := range results.Array() {
			if result.Get("index").Exists() {
				texts[result.Get("index").Int()] += result.Get("text").Str + result.Get("content").Str
			}
		}
	}
	return texts
}

func TestAListOfPromptsIsAnsweredAsOnTheBareEngineAndHitsAfterACleanStop(t *testing.T) {
	const prompts, tokens = 6, 150 // more than the engine has slots
	flags := append([]string{"--metrics", "-np", "4"}, exactSums...)
	r, bare := startLlamaCpp(t, "dense-a.gguf", flags...), startBare(t, enginetest.LlamaCpp(t, "dense-a.gguf", flags...))
	engine := backend.NewClient(r.Backends[0].URL, "")
	defer engine.Close()
	type list struct {
		api  string
		body object
		want map[int64]string
	}
	var lists []list
	for i, more := range []object{{}, {"stream": true}, {"n": 2}, {"n": 2, "stream": true}, {}, {"stream": true}} {
		l := list{api: map[bool]string{true: "/v1/completions", false: "/completion"}[i < 4], body: more}
		var texts []string
		for j := range prompts {
			texts = append(texts, tinyText(uint64(10*i+j), tokens))
		}
		more["prompt"], more["temperature"], more["max_tokens"], more["ignore_eos"] = texts, 0, 1, true
		l.want = resultsOf(t, bare.Base(), l.api, more)
		if got := resultsOf(t, r.URL, l.api, more); len(got) < prompts || fmt.Sprint(got) != fmt.Sprint(l.want) {
			t.Errorf("list %d: got %v, and the bare engine %v", i, got, l.want)
		}
		lists = append(lists, l)
	}
	restartCleanly(t, r)
	for i, l := range lists {
		before := computedBy(t, engine)
		got := resultsOf(t, r.URL, l.api, l.body)
		record, computed := statsOf(t, r).Get("recent.0"), computedBy(t, engine)-before
		if fmt.Sprint(got) != fmt.Sprint(l.want) || computed > 2*prompts || record.Get("miss").Exists() || record.Get("prefilled_twice").Int() != 0 ||
			record.Get("state").Str != "restart" || record.Get("restored_tokens").Int() < prompts*(tokens-2) {
			t.Errorf("list %d: the engine computed %d tokens, and gave %v for %v: %s", i, computed, got, l.want, record)
		}
	}

	// A prompt that the engine refuses fails the list, with the engine's own status.
	body, _ := json.Marshal(object{"prompt": []string{tinyText(1, 100), tinyText(2, 9000)}, "max_tokens": 1})
	if status := statusOf(http.DefaultClient, "POST", r.URL+"/v1/completions", "", string(body)); status != http.StatusBadRequest {
		t.Errorf("a list with an oversized prompt got %d", status)
	}
}

func TestReplayMeasuresARunningProxyAndLeavesItAsItWas(t *testing.T) {
	for _, name := range []string{"llama-server", "mlx-lm"} {
		t.Run(name, func(t *testing.T) {
			store := t.TempDir()
			s := typedEngines[name](t).run(t, store)
			first := s.ask(t, 1, 600, 8)
			until(t, func() bool { return s.stats(t).Get("cache.pending_saves").Int() == 0 })
			stored := func() string {
				return gjson.Get(wantOutput(t, "", "cache", "ls", "--cache-dir", store, "--json"), "@dig:tokens").Raw
			}
			before := stored()

			var r report.States
			benchJSON(t, &r, "replay", "--url", s.url, "--model", s.model, "--contexts", "512", "--trials", "2")
			if len(r.Rows) != 3 {
				t.Fatalf("%+v", r.Rows)
			}
			for i, source := range []string{"none", "memory", "disk"} {
				row := r.Rows[i]
				if row.Trials != 2 || row.Observed != bench.States[i] || row.TTFT.P50 <= 0 || i > 0 && (row.Source != source || row.CachedTokens < 380) {
					t.Errorf("%+v", row)
				}
			}
			if after := stored(); after != before || before == "[]" {
				t.Errorf("the store had %s tokens, and now has %s", before, after)
			}
			s.hits(t, 1, first)
			if source := s.stats(t).Get("recent.0.source").Str; name == "llama-server" && source != "memory" {
				t.Errorf("another user's conversation came from %s", source)
			}
			wantRefusal(t, "never restarted", "replay", "--url", s.url, "--states", "restart")
		})
	}
}

func TestAListOfPromptsHitsAfterACleanStopOnThePluginsThatTakeOne(t *testing.T) {
	for _, name := range []string{"vllm-mlx", "vllm"} {
		t.Run(name, func(t *testing.T) {
			command, store := typedEngines[name](t), t.TempDir()
			body := object{"model": command.model, "prompt": []string{tinyTokens(1, 400), tinyTokens(2, 400), tinyTokens(3, 400)}, "temperature": 0, "max_tokens": 2}
			s := command.run(t, store)
			want := resultsOf(t, s.url, "/v1/completions", body)
			s.Stop(time.Minute)
			s = command.run(t, store)
			got, record := resultsOf(t, s.url, "/v1/completions", body), s.stats(t).Get("recent.0")
			if len(got) != 3 || fmt.Sprint(got) != fmt.Sprint(want) || record.Get("restored_tokens").Int() < 3*256 || record.Get("miss").Exists() {
				t.Errorf("got %v for %v: %s", got, want, record)
			}

			var r report.States
			benchJSON(t, &r, "replay", "--url", s.url, "--model", s.model, "--contexts", "512", "--trials", "1", "--states", "warm")
			if row := r.Rows[0]; row.Source != "disk" || row.CachedTokens < 380 {
				t.Errorf("%+v", row)
			}
		})
	}
}

// With a cache for each slot, the engine leaves the copy between two choices' slots for its next batch.
func TestARestoreIsNotSpoiltByChoicesThatEndedAtTheirFirstToken(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", append([]string{"-np", "2"}, exactSums...)...)
	ask := func(url string, seed uint64, choices, tokens int) string {
		return resultsOf(t, url, "/v1/completions", object{"prompt": tinyText(seed, 300), "n": choices, "max_tokens": tokens, "temperature": 0, "ignore_eos": true})[0]
	}
	var want []string
	for seed := range uint64(4) {
		want = append(want, ask(r.URL, seed, 1, 6))
	}
	restartCleanly(t, r)
	for seed := range uint64(4) {
		ask([]string{r.URL, r.Backends[0].URL}[seed%2], 10+seed, 2, 1) // another client of the engine may ask for them too
		if got := ask(r.URL, seed, 1, 6); got != want[seed] || statsOf(t, r).Get("recent.0.cached_tokens").Int() < 290 {
			t.Errorf("prompt %d gave %q, and before the restart %q: %s", seed, got, want[seed], statsOf(t, r).Get("recent.0"))
		}
	}
}
