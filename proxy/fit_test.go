package proxy

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/openai"
)

// preferringChat makes the fake engine one of a kind that is translated for by choice.
func preferringChat(t backend.Translation) func(*Options) {
	return func(o *Options) {
		engine := openai.Engine
		engine.Translation = t
		o.Engines = []backend.Engine{engine}
	}
}

// refusing is a chat server that refuses as mlx-lm does, if why gives a reason. Its prompts have a token for each byte.
func refusing(why func(chat string) string) http.HandlerFunc {
	return chatOnly(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if reason := why(string(body)); reason != "" {
			answers(http.StatusNotFound, fmt.Sprintf(`{"error":%q}`, reason))(w, r)
			return
		}
		answers(http.StatusOK, strings.Replace(completion, "1000", fmt.Sprint(1000+len(body)), 1))(w, r)
	})
}

func refusingAny(mark, reason string) http.HandlerFunc {
	return refusing(func(chat string) string {
		if strings.Contains(chat, mark) {
			return reason
		}
		return ""
	})
}

func messagesOf(entries ...string) string {
	return `{"model":"m","max_tokens":9,"messages":[` + strings.Join(entries, ",") + `]}`
}

const (
	userAsks      = `{"role":"user","content":"q"}`
	modelAnswers  = `{"role":"assistant","content":"a"}`
	callAndResult = `{"role":"assistant","content":[{"type":"tool_use","id":"toolu_1","name":"f"}]},{"role":"user","content":[{"type":"tool_result","tool_use_id":"toolu_1"}]}`
)

func userShows(data string) string {
	return `{"role":"user","content":[{"type":"image","source":{"type":"base64","data":"` + data + `"}}]}`
}

func TestAStrictTemplatesFormIsLearnedOnce(t *testing.T) {
	b := newBench(t, refusing(func(chat string) string {
		for _, id := range gjson.Get(chat, "messages.#.tool_call_id").Array() {
			if len(id.Str) != 9 {
				return "no"
			}
		}
		if strings.Contains(gjson.Get(chat, "messages.#.role").Raw, `"tool","user"`) || strings.Contains(chat, "xhigh") {
			return "no"
		}
		return ""
	}))
	body := `{"output_config":{"effort":"xhigh"},` + messagesOf(userAsks, callAndResult, userAsks)[1:]
	if _, got := b.post(messagesPath+"/count_tokens", body); gjson.Get(got, "input_tokens").Int() < 1000 {
		t.Fatalf("the count gave %s", got)
	}
	b.post(messagesPath, messagesOf(userAsks))
	before := len(b.received)
	if resp, got := b.post(messagesPath, body); resp.StatusCode != http.StatusOK || len(b.received) != before+1 {
		t.Errorf("got %d %s after %q", resp.StatusCode, got, b.received[before:])
	}
}

func TestAnImageThatTheEngineCannotTakeIsRefusedWhenNewAndLeftOutAfterwards(t *testing.T) {
	dropsSilently := chatOnly(answers(http.StatusOK, completion))
	for name, c := range map[string]struct {
		engine   http.HandlerFunc
		kind     backend.Translation
		seesGood bool
	}{
		"no vision":     {engine: refusingAny("image_url", "Only 'text' content type is supported.")},
		"silently none": {engine: dropsSilently, kind: backend.Translation{ByDefault: true}},
		"a bad file":    {engine: refusingAny("BAD", "Failed to load"), seesGood: true},
	} {
		b := newBench(t, c.engine, preferringChat(c.kind))
		if resp, got := b.post(messagesPath, messagesOf(userShows("BAD"))); resp.StatusCode != http.StatusBadRequest || !strings.Contains(got, "messages[0].content[0].source") {
			t.Errorf("%s: a new image gave %d %s", name, resp.StatusCode, got)
		}
		resp, got := b.post(messagesPath, messagesOf(userShows("BAD"), modelAnswers, userShows("GOOD"), modelAnswers, userAsks))
		notes := strings.Count(b.lastReceived(), "Left out here")
		if resp.StatusCode != http.StatusOK || strings.Contains(b.lastReceived(), "GOOD") != c.seesGood || notes == 0 || b.latest().LeftOut != notes {
			t.Errorf("%s: got %d %s for %s, with %d counted", name, resp.StatusCode, got, b.lastReceived(), b.latest().LeftOut)
		}
	}
}

func TestAClientThatAddsItsNextWordsToARefusedMessageGoesOn(t *testing.T) {
	const file = `{"type":"document","source":{"type":"base64","data":"A"}}`
	says := func(words string) string { return fmt.Sprintf(`{"type":"text","text":%q}`, words) }
	b := newBench(t, chatOnly(answers(http.StatusOK, completion)))
	for i, c := range []struct {
		parts []string
		want  int
	}{
		{[]string{file, says("What is it?")}, 400},
		{[]string{says("<system-reminder>"), file, says("What is it?"), says("<system-reminder>")}, 400}, // its own retry
		{[]string{file, says("What is it?\n"), says("Never mind.")}, 200},
		{[]string{file, says("What is it?"), says("And this?"), file}, 400},
		{[]string{file, says("Another question"), says("in two parts.")}, 400},
	} {
		if resp, got := b.post(messagesPath, messagesOf(`{"role":"user","content":[`+strings.Join(c.parts, ",")+"]}")); resp.StatusCode != c.want {
			t.Errorf("step %d gave %d %s", i, resp.StatusCode, got)
		}
	}
}

func TestAnAttachmentBeforeTheLastMessageIsRefusedOnce(t *testing.T) {
	attaches := func(data string) string {
		return `{"role":"user","content":[{"type":"document","source":{"type":"base64","data":"` + data + `"}}]}`
	}
	b := newBench(t, chatOnly(answers(http.StatusOK, completion)))
	for i, c := range []struct {
		entries []string
		want    int
	}{
		{[]string{attaches("A"), attaches("B"), userAsks}, 400},
		{[]string{attaches("A"), attaches("B"), userAsks, userAsks}, 200},
		{[]string{attaches("C"), modelAnswers}, 400}, // the reply's start is given
		{[]string{attaches("D")}, 400},
		{[]string{attaches("D"), userAsks}, 200},
		{[]string{attaches("E"), modelAnswers, userAsks, userAsks}, 200},
	} {
		if resp, got := b.post(messagesPath, messagesOf(c.entries...)); resp.StatusCode != c.want {
			t.Errorf("step %d gave %d %s", i, resp.StatusCode, got)
		}
	}
}

func TestALimitOnTheReplyAboveTheEnginesOwnIsLeftOut(t *testing.T) {
	for _, refusal := range []string{
		`{"error":{"message":"max_tokens=32000 cannot be greater than max_model_len=24576. Please request fewer output tokens."}}`,
		`{"error":{"message":"'max_tokens' or 'max_completion_tokens' is too large: 32000. This model's maximum context length is 32768 tokens"}}`,
		`{"detail":"max_tokens exceeds server limit (16384)"}`,
	} {
		b := newBench(t, chatOnly(func(w http.ResponseWriter, r *http.Request) {
			if chat, _ := io.ReadAll(r.Body); gjson.GetBytes(chat, "max_tokens").Int() > 9 || strings.Contains(string(chat), "stubborn") {
				answers(http.StatusBadRequest, refusal)(w, r)
				return
			}
			answers(http.StatusOK, completion)(w, r)
		}), preferringChat(backend.Translation{Always: true}))
		for path, body := range map[string]string{messagesPath: `{"max_tokens":32000,"messages":[` + userAsks + `]}`, responsesPath: `{"max_output_tokens":32000,"input":"q"}`} {
			if resp, got := b.post(path, body); resp.StatusCode != http.StatusOK {
				t.Errorf("%s: got %s", path, got)
			}
		}
		if resp, got := b.post(responsesPath, `{"input":"stubborn"}`); resp.StatusCode != http.StatusBadRequest {
			t.Errorf("a refusal that stays gave %d %s", resp.StatusCode, got)
		}
		if b.post(messagesPath, messagesOf(userAsks)); gjson.Get(b.lastReceived(), "max_tokens").Int() != 9 {
			t.Errorf("the next request lost its limit: %s", b.lastReceived())
		}
	}
}

func TestAPromptThatIsTooLongSaysSoAfterAWaitToo(t *testing.T) {
	for _, refusal := range []string{
		`{"error":{"code":400,"message":"no room","type":"exceed_context_size_error"}}`,
		`{"error":{"code":400,"message":"The decoder prompt (length 9) is longer than the maximum model length of 8.","type":"BadRequestError"}}`,
	} {
		for path, want := range map[string]string{messagesPath: "prompt is too long", responsesPath: "context_length_exceeded"} {
			waited := make(chan struct{})
			b := newBench(t, func(w http.ResponseWriter, r *http.Request) {
				<-waited
				answers(http.StatusBadRequest, refusal)(w, r)
			}, func(o *Options) { o.Backends[0].Translate, o.KeepAlive = new(true), 10*time.Millisecond })
			resp := b.open(t.Context(), path, ask(path, `"stream":true,`)) // its headers come with the first keep-alive
			close(waited)
			if got, err := io.ReadAll(resp.Body); err != nil || !strings.Contains(lastEvent(string(got)).Raw, want) {
				t.Errorf("%s: got %s and %v", path, got, err)
			}
		}
	}
}

func TestTheOlderImagesGoIfTheyAreTooMany(t *testing.T) {
	b := newBench(t, refusing(func(chat string) string {
		if strings.Count(chat, "base64") > 1 {
			return "At most 1 image(s) may be provided in one prompt."
		}
		return ""
	}))
	resp, got := b.post(messagesPath, messagesOf(userShows("ONE"), modelAnswers, userShows("TWO"), modelAnswers, userShows("THREE")))
	if resp.StatusCode != http.StatusOK || !strings.Contains(b.lastReceived(), "THREE") || b.latest().LeftOut != 2 {
		t.Errorf("got %d %s for %s", resp.StatusCode, got, b.lastReceived())
	}
}

func TestAPromptThatIsTooLongIsNotTriedAgainAndSaysSoInTheAgentsTerms(t *testing.T) {
	const refusal = `{"error":{"code":400,"message":"no room","type":"exceed_context_size_error","n_ctx":8}}`
	b := newBench(t, answers(http.StatusBadRequest, refusal), func(o *Options) { o.Backends[0].Translate = new(true) })
	_, got := b.post(messagesPath, messagesOf(userAsks, callAndResult, userShows("A")))
	if gjson.Get(got, "error.[message,type,n_ctx]").Raw != `["prompt is too long: no room","exceed_context_size_error",8]` || len(b.received) != 1 {
		t.Errorf("got %s after %d requests", got, len(b.received))
	}
	if _, got := b.post(responsesPath, ask(responsesPath, "")); gjson.Get(got, "error.code").Str != "context_length_exceeded" {
		t.Errorf("got %s", got)
	}
}

func TestTheEnginesKindAndTheConfigChooseTheRoute(t *testing.T) {
	const hosted, unknown = `"tools":[{"type":"mcp"}],`, `"previous_response_id":"resp_1",`
	always, byDefault := backend.Translation{Always: true}, backend.Translation{ByDefault: true}
	for i, c := range []struct {
		kind       backend.Translation
		translate  *bool
		more, want string
	}{
		{backend.Translation{}, nil, "", "own"}, {backend.Translation{}, new(true), "", "chat"},
		{byDefault, nil, "", "chat"}, {byDefault, new(false), "", "own"}, {always, new(false), "", "chat"},
		{byDefault, nil, hosted, "own"}, {byDefault, nil, unknown, "own"}, {byDefault, nil, `"background":true,`, "own"},
		{byDefault, new(true), hosted, "refused"}, {always, nil, hosted, "chat"}, {always, nil, unknown, "refused"},
	} {
		b := newBench(t, answers(http.StatusOK, completion), preferringChat(c.kind), func(o *Options) { o.Backends[0].Translate = c.translate })
		b.post(responsesPath, ask(responsesPath, c.more))
		got := "refused"
		if sent := b.lastReceived(); sent == ask(responsesPath, c.more) {
			got = "own"
		} else if sent != "" {
			got = "chat"
		}
		if got != c.want {
			t.Errorf("case %d: %s, want %s", i, got, c.want)
		}
	}
}

func TestAnItemIsFoundByItsReferenceForItsOwnTenantOnly(t *testing.T) {
	for _, limit := range []int64{0, 1 << 20} {
		b := newBench(t, chatOnly(answers(http.StatusOK, completion)), func(o *Options) {
			o.KeepResponses, o.Keys = limit, []Key{{Tenant: "a", Token: "a"}, {Tenant: "b", Token: "b"}}
		})
		_, first := b.post(responsesPath, ask(responsesPath, ""), "X-Api-Key", "a")
		if gjson.Get(first, "store").Bool() != (limit > 0) {
			t.Errorf("with %d bytes to keep, the response is %s", limit, first)
		}
		finds := func(key string) bool {
			next := fmt.Sprintf(`{"input":[%s,{"type":"item_reference","id":%s},%[1]s]}`, userAsks, gjson.Get(first, "output.0.id").Raw)
			if resp, got := b.post(responsesPath, next, "X-Api-Key", key); resp.StatusCode != http.StatusOK {
				t.Fatalf("got %s", got)
			}
			return gjson.Get(b.lastReceived(), "messages.1.content").Str == "hi"
		}
		if !finds("a") || finds("b") {
			t.Errorf("with %d bytes to keep, the engine got %q", limit, b.received)
		}
		if limit > 0 {
			b.must(b.proxy.responses.Memory.Purge()) // as a restart would
			if !finds("a") {
				t.Error("an item on the disk was not found")
			}
		}
		if b.must(b.proxy.responses.Purge("a")); finds("a") {
			t.Error("an item outlived a purge")
		}
	}
}

func TestAResponseThatTheEngineWouldHaveKeptCanBeContinued(t *testing.T) {
	b := newBench(t, chatOnly(answers(http.StatusOK, completion)), preferringChat(backend.Translation{ByDefault: true, KeepsResponses: true}))
	previous := ""
	for turn := range 3 {
		_, got := b.post(responsesPath, ask(responsesPath, previous))
		if !gjson.Get(got, "store").Bool() || gjson.Get(b.lastReceived(), "messages.#").Int() != int64(2*turn+1) {
			t.Fatalf("turn %d gave %s for %s", turn, got, b.lastReceived())
		}
		previous = `"previous_response_id":` + gjson.Get(got, "id").Raw + ","
	}
}
