package proxy

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
)

func keepsResponses(o *Options) { o.KeepResponses = 1 << 20 }

func twoTenants(o *Options) { o.Keys = []Key{{Tenant: "a", Token: "a"}, {Tenant: "b", Token: "b"}} }

// call sends a request with a key, which a proxy that has none ignores.
func (b *bench) call(key, method, path, body string) (int, string) {
	b.Helper()
	req, err := http.NewRequestWithContext(b.Context(), method, b.url+path, strings.NewReader(body))
	b.must(err)
	req.Header.Set("Authorization", "Bearer "+key)
	resp, err := b.client.Do(req)
	b.must(err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	b.must(err)
	return resp.StatusCode, string(text)
}

// respond makes a response as tenant a, and returns it.
func (b *bench) respond(more string) gjson.Result {
	b.Helper()
	status, got := b.call("a", http.MethodPost, responsesPath, ask(responsesPath, more))
	if status != http.StatusOK {
		b.Fatalf("got %d %s", status, got)
	}
	if strings.Contains(more, `"stream"`) {
		return lastEvent(got).Get("response")
	}
	return gjson.Parse(got)
}

func after(response gjson.Result) string {
	return `"previous_response_id":` + response.Get("id").Raw + ","
}

func pathOf(response gjson.Result) string { return responsesPath + "/" + response.Get("id").Str }

// wantUnknown checks that no route finds a response, and that each names the key.
func (b *bench) wantUnknown(key string, response gjson.Result) {
	b.Helper()
	for _, c := range []struct {
		method, path, body string
		status             int
	}{
		{http.MethodPost, responsesPath, ask(responsesPath, after(response)), 400},
		{http.MethodGet, pathOf(response), "", 404}, {http.MethodDelete, pathOf(response), "", 404}, {http.MethodPost, pathOf(response) + "/cancel", "", 404},
	} {
		if status, got := b.call(key, c.method, c.path, c.body); status != c.status || !strings.Contains(gjson.Get(got, "error.message").Str, "keep_responses") {
			b.Errorf("%s %s: got %d %s", c.method, c.path, status, got)
		}
	}
}

func (b *bench) responseFiles() []string {
	files, _ := filepath.Glob(b.proxy.store.Dir() + "/responses/*/*")
	return files
}

func chatEngine(w http.ResponseWriter, r *http.Request) {
	if body, _ := io.ReadAll(r.Body); gjson.GetBytes(body, "stream").Bool() {
		chatOnly(streams(wholeStream))(w, r)
	} else {
		chatOnly(answers(http.StatusOK, completion))(w, r)
	}
}

// responder is an engine that has Responses. Like vLLM, it may keep them, and it cannot delete one.
type responder struct {
	*httptest.Server
	mu       sync.Mutex
	keeps    bool
	kept     map[string]string
	received []string
}

func newResponder(t *testing.T, name string, keeps bool) *responder {
	e := &responder{keeps: keeps, kept: map[string]string{}}
	routes := http.NewServeMux()
	routes.HandleFunc("GET /v1/models", answers(http.StatusOK, `{"data":[{"id":"m"}]}`))
	find := func(w http.ResponseWriter, id string) (response string, found bool) {
		if response, found = e.kept[id]; !found {
			answers(http.StatusNotFound, `{"error":{"message":"Response with id '`+id+`' not found."}}`)(w, nil)
		}
		return response, found
	}
	for pattern, status := range map[string]string{"GET /v1/responses/{id}": "completed", "POST /v1/responses/{id}/cancel": "cancelled"} {
		routes.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			if response, found := find(w, r.PathValue("id")); found {
				answers(http.StatusOK, strings.Replace(response, "completed", status, 1))(w, r)
			}
		})
	}
	routes.HandleFunc("POST /v1/responses", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		e.received = append(e.received, string(body))
		if previous := gjson.GetBytes(body, "previous_response_id").Str; previous != "" {
			if _, found := find(w, previous); !found {
				return
			}
		}
		id := fmt.Sprint("resp_", name, len(e.received))
		response := `{"id":"` + id + `","status":"completed","output":[{"type":"message","role":"assistant","content":"hi"}]}`
		if e.keeps {
			e.kept[id] = response
		}
		if gjson.GetBytes(body, "background").Bool() {
			emit(w, `data: {"type":"response.created","response":{"id":"`+id+`","status":"queued","background":true}}`+"\n\n")
		} else {
			answers(http.StatusOK, response)(w, r)
		}
	})
	e.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		e.mu.Lock()
		defer e.mu.Unlock()
		routes.ServeHTTP(w, r)
	}))
	t.Cleanup(e.Close)
	return e
}

func (e *responder) last() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.received[len(e.received)-1]
}

func before(t *testing.T, engines []*responder, edits ...func(*Options)) *bench {
	b := newBench(t, nil, append(edits, func(o *Options) {
		o.Backends = nil
		for _, e := range engines {
			o.Backends = append(o.Backends, backend.Config{URL: e.URL})
		}
	})...)
	b.proxy.pool.Probe(t.Context(), time.Minute)
	return b
}

func TestUnaskedRekindleKeepsNothingAndNamesTheKey(t *testing.T) {
	for _, b := range []*bench{newBench(t, chatEngine), before(t, []*responder{newResponder(t, "x", false)})} {
		b.wantUnknown("a", b.respond(""))
		if files := b.responseFiles(); len(files) > 0 {
			t.Errorf("it wrote %v", files)
		}
	}
}

func TestAKeptResponseCarriesItsConversationToAChatEngine(t *testing.T) {
	b := newBench(t, chatEngine, keepsResponses, twoTenants)
	first := b.respond(`"instructions":"not carried on",`)
	second := b.respond(after(first) + `"stream":true,`)
	if status, got := b.call("a", http.MethodDelete, pathOf(first), ""); status != http.StatusOK || !gjson.Get(got, "deleted").Bool() {
		t.Errorf("DELETE gave %d %s", status, got)
	}
	b.wantUnknown("a", first)
	b.wantUnknown("b", second)

	third := b.respond(after(second) + `"instructions":"S","store":false,`)
	if got := gjson.Get(b.lastReceived(), "messages.#.content").Raw; got != `["S","q","hi","q","hi","q"]` || third.Get("previous_response_id").Str != second.Get("id").Str {
		t.Errorf("the engine got %s, and the client %s", got, third)
	}
	b.wantUnknown("a", third)
	b.wantUnknown("a", b.respond(`"prompt_cache_retention":"in_memory",`))

	if _, got := b.call("a", http.MethodGet, pathOf(second), ""); got != second.Raw || !second.Get("store").Bool() {
		t.Errorf("GET gave %s, want %s", got, second)
	}
	if status, got := b.call("a", http.MethodPost, pathOf(second)+"/cancel", ""); status != http.StatusBadRequest {
		t.Errorf("cancel gave %d %s", status, got)
	}
	if b.call("a", http.MethodPost, responsesPath+"/input_tokens", ask(responsesPath, after(second))); gjson.Get(b.lastReceived(), "messages.#").Int() != 5 {
		t.Errorf("what was counted is %s", b.lastReceived())
	}
	if status, got := b.call("b", http.MethodPost, responsesPath+"/input_tokens", ask(responsesPath, after(second))); !strings.Contains(got, "previous_response_not_found") {
		t.Errorf("another tenant's count got %d %s", status, got)
	}
	_, err := b.proxy.admin.Purge(t.Context(), map[string][]string{"tenant": {"a"}})
	b.must(err)
	b.wantUnknown("a", second)
}

func TestAnEngineThatHasResponsesButKeepsNoneGetsTheWholeConversation(t *testing.T) {
	e := newResponder(t, "x", false)
	b := before(t, []*responder{e}, keepsResponses)
	first := b.respond("")
	b.respond(after(first))
	if got := e.last(); gjson.Get(got, "input.#.content").Raw != `["q","hi","q"]` || strings.Contains(got, "previous_response_id") {
		t.Errorf("the engine got %s", got)
	}
	for _, method := range []string{http.MethodGet, http.MethodDelete} {
		if status, got := b.call("a", method, pathOf(first), ""); status != http.StatusOK || gjson.Get(got, "id").Str != first.Get("id").Str {
			t.Errorf("%s gave %d %s", method, status, got)
		}
	}
	b.wantUnknown("a", first)
}

func TestAResponseThatAnEngineKeepsLeadsBackToThatEngineForItsTenantOnly(t *testing.T) {
	for _, keep := range []func(*Options){func(*Options) {}, keepsResponses} {
		engines := map[byte]*responder{'x': newResponder(t, "x", true), 'y': newResponder(t, "y", true)}
		b := before(t, []*responder{engines['x'], engines['y']}, keep, twoTenants)
		for i := range 8 {
			first := b.respond(fmt.Sprintf(`"instructions":"%d",`, i))
			owner := first.Get("id").Str[len("resp_")]
			if next := b.respond(after(first)); next.Get("id").Str[len("resp_")] != owner || !strings.HasPrefix(engines[owner].last(), strings.TrimSuffix(ask(responsesPath, after(first)), "}")) {
				t.Errorf("%s was followed by %s, for %s", first, next, engines[owner].last())
			}
			if _, got := b.call("a", http.MethodGet, pathOf(first), ""); got != first.Raw {
				t.Errorf("GET gave %s", got)
			}
			b.wantUnknown("b", first)
		}
		running := b.respond(`"stream":true,"background":true,`)
		if _, got := b.call("a", http.MethodPost, pathOf(running)+"/cancel", ""); gjson.Get(got, "status").Str != "cancelled" {
			t.Errorf("cancel gave %s", got)
		}
		if status, got := b.call("a", http.MethodDelete, pathOf(running), ""); status != http.StatusMethodNotAllowed {
			t.Errorf("the engine still has the response, but DELETE gave %d %s", status, got)
		}
	}
}

func TestKeptTextOutlivesTheEngineThatHadTheResponse(t *testing.T) {
	gone, other := newResponder(t, "x", true), newResponder(t, "y", true)
	b := before(t, []*responder{gone}, keepsResponses)
	second := b.respond(after(b.respond("")))
	b.proxy.Reload([]backend.Config{{URL: other.URL}}, nil)
	if b.respond(after(second)); gjson.Get(other.last(), "input.#").Int() != 5 {
		t.Errorf("the other engine got %s", other.last())
	}
}

func TestOldResponsesGoWithNoRequestToPromptIt(t *testing.T) {
	b := newBench(t, chatEngine, keepsResponses, func(o *Options) { o.ResponsesMaxAge = time.Millisecond })
	response := b.respond("")
	for deadline := time.Now().Add(time.Minute); len(b.responseFiles()) > 0 && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
	if b.wantUnknown("a", response); !response.Get("store").Bool() {
		t.Errorf("it was never kept: %s", response)
	}
}

func TestAResponsesIDCannotLeadToAnotherRouteAndConfiguredRoutesStay(t *testing.T) {
	b := newBench(t, answers(http.StatusOK, "{}"), func(o *Options) { o.Routes = []string{"/v1/responses/*"} })
	for path, want := range map[string]int{"/%2e%2e/cancel": 404, "/..%2f..%2fadmin/cancel": 404, "/compact": 200, "/resp_1/more": 200} {
		if status, got := b.call("", http.MethodPost, responsesPath+path, "{}"); status != want {
			t.Errorf("%s gave %d %s", path, status, got)
		}
	}
}
