package proxy

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/proxy/internal/pool"
	"rekindle/proxy/stats"
)

const (
	messagesPath  = "/v1/messages"
	responsesPath = "/v1/responses"
	completion    = `{"choices":[{"message":{"content":"hi"},"finish_reason":"stop"}],"usage":{"prompt_tokens":1000,"completion_tokens":2,"prompt_tokens_details":{"cached_tokens":900}}}`
)

// askedIn has the same question in each API, with a place for more fields.
var askedIn = map[string]string{
	messagesPath:  `{%s"model":"m","max_tokens":9,"messages":[{"role":"user","content":"q"}]}`,
	responsesPath: `{%s"model":"m","max_output_tokens":9,"input":"q"}`,
}

func ask(path, more string) string { return fmt.Sprintf(askedIn[path], more) }

// chatOnly matches the whole target, as mlx-lm does.
func chatOnly(reply http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.RequestURI != chatPath {
			http.NotFound(w, r)
			return
		}
		reply(w, r)
	}
}

func lastEvent(stream string) gjson.Result {
	return gjson.Parse(stream[strings.LastIndex(stream, "data: ")+len("data: "):])
}

func TestAnEngineThatLacksAnAPIGetsChatAndIsAskedOnlyOnce(t *testing.T) {
	for name, missing := range map[string]http.HandlerFunc{
		"text": http.NotFound, "FastAPI": answers(http.StatusNotFound, `{"detail":"Not Found"}`), "405": answers(http.StatusMethodNotAllowed, ""),
		"LM Studio": answers(http.StatusOK, `{"error":"Unexpected endpoint or method."}`),
	} {
		for path, text := range map[string]string{messagesPath: "content.0.text", responsesPath: "output.0.content.0.text"} {
			b := newBench(t, func(w http.ResponseWriter, r *http.Request) {
				switch {
				case r.RequestURI != chatPath:
					missing(w, r)
				case r.Header.Get("Authorization") == "Bearer k":
					answers(http.StatusOK, completion)(w, r)
				}
			}, func(o *Options) { o.Backends[0].Models = map[string]string{"m": "engine's"} })
			for range 2 {
				if resp, got := b.post(path+"?beta=true", ask(path, ""), "X-Api-Key", "k"); resp.StatusCode != http.StatusOK || gjson.Get(got, text).Str != "hi" || gjson.Get(got, "model").Str != "m" {
					t.Fatalf("%s, %s: got %d %s", name, path, resp.StatusCode, got)
				}
			}
			const want = `{"model":"engine's","max_tokens":9,"messages":[{"role":"user","content":"q"}]}`
			if got := b.lastReceived(); got != want || len(b.received) != 3 {
				t.Errorf("%s, %s: the last of %d requests was %s", name, path, len(b.received), got)
			}
			if rec := b.latest(); rec.API != path || rec.Outcome != stats.OK || rec.CachedTokens != 900 || len(b.stats().Recent) != 2 {
				t.Errorf("%s, %s: recorded as %+v", name, path, rec)
			}
		}
	}
}

func TestAMissingModelIsNotAMissingRoute(t *testing.T) {
	const refusal = `{"error":{"message":"The model m does not exist."}}`
	b := newBench(t, answers(http.StatusNotFound, refusal))
	if _, got := b.post(messagesPath, ask(messagesPath, "")); got != refusal || len(b.received) != 1 || b.lastReceived() != ask(messagesPath, "") {
		t.Errorf("got %s after %q", got, b.received)
	}
}

func TestAnEngineThatResetsTheConnectionOfAnUnknownRouteGetsChatToo(t *testing.T) {
	b := newBench(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == chatPath || r.ContentLength == 0 {
			chatOnly(answers(http.StatusOK, completion))(w, r)
			return
		}
		conn, _, _ := http.NewResponseController(w).Hijack()
		_ = conn.(*net.TCPConn).SetLinger(0)
		conn.Close()
	})
	if resp, got := b.post(messagesPath, ask(messagesPath, "")); resp.StatusCode != http.StatusOK {
		t.Errorf("got %d %s", resp.StatusCode, got)
	}
}

func TestAnEngineThatGainsAnAPIInARestartGetsTheBytesUntouched(t *testing.T) {
	run, reply := "1", chatOnly(answers(http.StatusOK, completion))
	b := newBench(t, nil)
	engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		b.mu.Lock()
		defer b.mu.Unlock()
		if r.Method == http.MethodGet {
			fmt.Fprintln(w, "process_start_time_seconds", run)
			return
		}
		reply(w, r)
	}))
	defer engine.Close()
	b.proxy.Reload(configsOf(0, &member{Server: engine}), nil)
	b.post(messagesPath, ask(messagesPath, ""))
	b.mu.Lock()
	run, reply = "2", func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }
	b.mu.Unlock()
	b.proxy.pool.Probe(t.Context(), pool.ProbePatience)
	b.proxy.pool.Probe(t.Context(), pool.ProbePatience) // the first may have joined one that was under way
	if _, got := b.post(messagesPath, ask(messagesPath, "")); got != ask(messagesPath, "") {
		t.Errorf("the engine got %s", got)
	}
}

func TestATranslatedTokenArrivesBeforeTheEngineSendsTheNext(t *testing.T) {
	for path, cached := range map[string]string{messagesPath: `"cache_read_input_tokens":900`, responsesPath: `"cached_tokens":900`} {
		heard := make(chan struct{})
		b := newBench(t, chatOnly(func(w http.ResponseWriter, r *http.Request) {
			emit(w, tokenEvent)
			select {
			case <-heard:
				emit(w, finishEvent+usageEvent+doneEvent)
			case <-r.Context().Done():
			}
		}))
		stream := bufio.NewReader(b.open(t.Context(), path, ask(path, `"stream":true,`)).Body)
		for line := ""; !strings.Contains(line, `"hi"`); {
			var err error
			line, err = stream.ReadString('\n')
			b.must(err)
		}
		close(heard)
		rest, err := io.ReadAll(stream)
		if rec := b.latest(); err != nil || !strings.Contains(string(rest), cached) || rec.Outcome != stats.OK || rec.TTFT == 0 || rec.CachedTokens != 900 {
			t.Errorf("%s: got %s and %v, recorded as %+v", path, rest, err, rec)
		}
		if !gjson.Get(b.lastReceived(), "stream_options.include_usage").Bool() {
			t.Errorf("%s: the engine got %s", path, b.lastReceived())
		}
	}
}

func TestATranslatedStreamThatIsCutEndsInAnErrorEvent(t *testing.T) {
	for name, reply := range map[string]http.HandlerFunc{
		"ended early": streams(tokenEvent),
		"broken": func(w http.ResponseWriter, _ *http.Request) {
			emit(w, tokenEvent+`data: {"choi`)
			panic(http.ErrAbortHandler)
		},
	} {
		for path, want := range map[string]string{messagesPath: "error", responsesPath: "response.failed"} {
			b := newBench(t, chatOnly(reply))
			if _, got := b.post(path, ask(path, `"stream":true,`)); lastEvent(got).Get("type").Str != want || b.latest().Outcome != stats.Failed {
				t.Errorf("%s, %s: got %s, recorded as %s", name, path, got, b.latest().Outcome)
			}
		}
	}
}

func TestAnEngineThatIgnoresStreamStillGivesOne(t *testing.T) {
	b := newBench(t, chatOnly(answers(http.StatusOK, completion)))
	resp, got := b.post(messagesPath, ask(messagesPath, `"stream":true,`))
	if resp.Header.Get("Content-Type") != "text/event-stream" || !strings.Contains(got, `"hi"`) || lastEvent(got).Get("type").Str != "message_stop" {
		t.Errorf("got %s", got)
	}
}

func TestErrorsOfATranslatedRequestHaveTheCallersShape(t *testing.T) {
	for _, c := range []struct {
		reply        http.HandlerFunc
		more         string
		status       int
		words, param string
	}{
		{answers(http.StatusBadRequest, `{"error":"too warm"}`), "", 400, "too warm", ""},
		{answers(http.StatusNotFound, `{"error":"no such template"}`), "", 400, "no such template", ""},
		{answers(http.StatusNotFound, `{"error":"This model takes one call at a time."}`), "", 400, "one call", ""},
		{answers(http.StatusNotFound, `{"error":"The model m does not exist."}`), "", 404, "does not exist", ""},
		{answers(http.StatusInternalServerError, `oops`), `"stream":true,`, 500, "oops", ""},
		{answers(http.StatusOK, `{"choices":[]}`), "", 502, "no chat completion", ""},
		{nil, `"tools":[{"type":"code_interpreter"}],`, 400, "tools[0].type", "tools[0].type"},
	} {
		for path := range askedIn {
			b := newBench(t, chatOnly(c.reply))
			resp, got := b.post(path, ask(path, c.more))
			anthropic := gjson.Get(got, "type").Str == "error"
			if resp.StatusCode != c.status || !strings.Contains(gjson.Get(got, "error.message").Str, c.words) || anthropic != (path == messagesPath) ||
				!anthropic && gjson.Get(got, "error.param").Str != c.param || b.latest().Outcome != stats.Failed || !b.proxy.pool.All()[0].Status().Up {
				t.Errorf("%s: got %d %s, want %d %s", path, resp.StatusCode, got, c.status, c.words)
			}
		}
	}
}

func TestTokensAreCountedByTheEngineInWhateverWayItHas(t *testing.T) {
	for route, want := range map[string]int64{"its own": 1, chatPath + "/input_tokens": 2, chatPath: 1000} {
		for path, api := range countedAPIs {
			b := newBench(t, func(w http.ResponseWriter, r *http.Request) {
				switch {
				case r.URL.Path == chatPath && route == chatPath:
					answers(http.StatusOK, completion)(w, r)
				case r.URL.Path == route, r.URL.Path == path && route == "its own":
					answers(http.StatusOK, fmt.Sprintf(`{"input_tokens":%d}`, want))(w, r)
				default:
					http.NotFound(w, r)
				}
			}, func(o *Options) { o.Keys = []Key{{Tenant: "a", Token: "k"}} })
			if _, got := b.post(path, ask(api.Path, ""), "X-Api-Key", "k"); gjson.Get(got, "input_tokens").Int() != want {
				t.Errorf("%s by %s: got %s", path, route, got)
			}
			if sent := gjson.Parse(b.lastReceived()); route == chatPath && (sent.Get("max_tokens").Int() != 1 || sent.Get("cache_salt").Str == "") {
				t.Errorf("%s: the engine got %s", path, sent)
			}
		}
	}
}
