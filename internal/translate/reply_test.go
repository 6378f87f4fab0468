package translate

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/tidwall/gjson"
	"pgregory.net/rapid"
)

func replyTo(t rapid.TB, api string) *Reply {
	var chat *Chat
	var err error
	if api == "messages" {
		chat, err = Messages([]byte(`{"model":"m","messages":[],"stop_sequences":["END"]}`), Options{})
	} else {
		chat, err = Responses([]byte(`{"model":"m","input":"x","tools":[
			{"type":"namespace","name":"goals","tools":[{"type":"function","name":"get"}]},
			{"type":"custom","name":"patch"},{"type":"tool_search","execution":"client"}]}`), Options{}, Stored{})
	}
	if err != nil {
		t.Fatal(err)
	}
	return chat.Reply
}

func deltaLine(delta string) string { return `data: {"choices":[{"delta":` + delta + `}]}` + "\n\n" }

func callLine(index int, id, name, arguments string) string {
	return deltaLine(fmt.Sprintf(`{"tool_calls":[{"index":%d,"id":%q,"function":{"name":%q,"arguments":%s}}]}`, index, id, name, quote(arguments)))
}

func finishLines(reason string) string {
	return `data: {"choices":[{"delta":{},"finish_reason":"` + reason + `"}]}` + "\n\n" + `data: {"choices":[],"usage":` + chatUsage + "}\n\ndata: [DONE]\n\n"
}

const chatUsage = `{"prompt_tokens":100,"completion_tokens":7,"prompt_tokens_details":{"cached_tokens":90}}`

// parseEvents also checks that each is well formed.
func parseEvents(t rapid.TB, stream string) (events []gjson.Result) {
	for event := range strings.SplitSeq(stream, "\n\n") {
		if event == "" || event == ": keep-alive" {
			continue
		}
		name, data, _ := strings.Cut(strings.TrimPrefix(event, "event: "), "\ndata: ")
		if !json.Valid([]byte(data)) || !utf8.ValidString(data) || strings.ContainsAny(data, "\r\n") || gjson.Get(data, "type").Str != name {
			t.Fatalf("a malformed event: %q", event)
		}
		events = append(events, gjson.Parse(data))
	}
	return events
}

// heard is a stream as a client puts it together.
type heard struct {
	blocks []string // "kind name: content"
	last   gjson.Result
	events []gjson.Result
}

// listen translates a stream, and checks that it keeps to its API's order of events.
func listen(t rapid.TB, api, stream string, broken bool) (h heard) {
	reply := replyTo(t, api)
	h.events = parseEvents(t, string(reply.Lines([]byte(stream))))
	h.events = append(h.events, parseEvents(t, string(reply.End(broken)))...)
	open := map[int64]bool{}
	for i, e := range h.events {
		kind, index := e.Get("type").Str, e.Get("index").Int()+e.Get("output_index").Int()
		if isFirst := kind == "message_start" || kind == "response.created"; isFirst != (i == 0) || api == "responses" && e.Get("sequence_number").Int() != int64(i) {
			t.Fatalf("event %d is %s", i, e)
		}
		switch block := gjson.Parse(e.Get("content_block").Raw + e.Get("item").Raw); {
		case kind == "content_block_start", kind == "response.output_item.added":
			if int(index) != len(h.blocks) {
				t.Fatalf("%s comes after %d blocks", e, len(h.blocks))
			}
			open[index], h.blocks = true, append(h.blocks, strings.TrimSpace(block.Get("type").Str+" "+block.Get("name").Str)+": ")
		case kind == "content_block_delta":
			h.blocks[index] += e.Get("delta.text").Str + e.Get("delta.thinking").Str + e.Get("delta.partial_json").Str
		case strings.HasSuffix(kind, ".delta"):
			h.blocks[index] += e.Get("delta").Str
		case kind == "content_block_stop", kind == "response.output_item.done":
			if !open[index] {
				t.Fatalf("%s closes nothing", e)
			}
			delete(open, index)
		}
		isLast := slices.Contains([]string{"message_stop", "response.completed", "response.incomplete", "response.failed"}, kind) || api == "messages" && kind == "error"
		if h.last = e; isLast != (i == len(h.events)-1) {
			t.Fatalf("event %d of %d is %s", i, len(h.events), e)
		}
	}
	if len(h.events) == 0 || len(open) > 0 && !reply.Failed() {
		t.Fatalf("%d events left %d blocks open", len(h.events), len(open))
	}
	return h
}

func (h heard) types() (types string) {
	for _, e := range h.events {
		types += " " + strings.TrimPrefix(e.Get("type").Str, "response.")
	}
	return types[1:]
}

var richStream = deltaLine(`{"role":"assistant","content":""}`) + deltaLine(`{"reasoning":"Hm."}`) + deltaLine(`{"content":"Lo"}`) + deltaLine(`{"content":"ok."}`) +
	callLine(0, "a", "read", "") + callLine(0, "", "", `{"p":`) + callLine(0, "", "", `1}`) + callLine(1, "b", "goals__get", "") + finishLines("tool_calls")

const richWhole = `{"choices":[{"finish_reason":"tool_calls","message":{"reasoning_content":"Hm.","content":"Look.","tool_calls":[
	{"id":"a","function":{"name":"read","arguments":"{\"p\":1}"}},{"id":"b","function":{"name":"goals__get","arguments":""}}]}}],"usage":` + chatUsage + "}"

var madeUp = regexp.MustCompile(`[A-Z2-7]{26}|\b\d{10}\b`)

func wholeReply(t *testing.T, api, completion string) string {
	t.Helper()
	whole, err := replyTo(t, api).Whole([]byte(completion), false)
	must(t, err)
	return madeUp.ReplaceAllString(string(whole), "0")
}

func TestAReplyBecomesAMessage(t *testing.T) {
	const ending = `"stop_reason":"tool_use","stop_sequence":null`
	const usage = `{"input_tokens":10,"cache_creation_input_tokens":0,"cache_read_input_tokens":90,"output_tokens":7}`
	sameJSON(t, wholeReply(t, "messages", richWhole), `{"id":"msg_0","type":"message","role":"assistant","model":"m","content":[
		{"type":"thinking","thinking":"Hm.","signature":"cmVraW5kbGU="},{"type":"text","text":"Look."},
		{"type":"tool_use","id":"a","name":"read","input":{"p":1}},{"type":"tool_use","id":"b","name":"goals__get","input":{}}],`+ending+`,"usage":`+usage+`}`)

	h := listen(t, "messages", richStream, false)
	const one, two = " content_block_start content_block_delta content_block_stop", " content_block_start content_block_delta content_block_delta content_block_stop"
	if !slices.Equal(h.blocks, []string{"thinking: Hm.", "text: Look.", `tool_use read: {"p":1}`, "tool_use goals__get: {}"}) ||
		h.types() != "message_start"+two+two+two+one+" message_delta message_stop" {
		t.Errorf("got %q from %s", h.blocks, h.types())
	}
	sameJSON(t, h.events[3].Get("delta").Raw, `{"type":"signature_delta","signature":"cmVraW5kbGU="}`)
	sameJSON(t, h.events[len(h.events)-2].Raw, `{"type":"message_delta","delta":{`+ending+`},"usage":`+usage+`}`)
}

func TestAReplyBecomesAResponse(t *testing.T) {
	whole := wholeReply(t, "responses", richWhole)
	sameJSON(t, gjson.Get(whole, "[id,status,model,store,output,usage]").Raw, `["resp_rk0","completed","m",false,[
		{"id":"rs_rk0_0","status":"completed","type":"reasoning","summary":[],"content":[{"type":"reasoning_text","text":"Hm."}]},
		{"id":"msg_rk0_1","status":"completed","type":"message","role":"assistant","content":[{"type":"output_text","text":"Look.","annotations":[],"logprobs":[]}]},
		{"id":"fc_rk0_2","status":"completed","type":"function_call","name":"read","arguments":"{\"p\":1}","call_id":"a"},
		{"id":"fc_rk0_3","status":"completed","type":"function_call","name":"get","arguments":"{}","namespace":"goals","call_id":"b"}],
		{"input_tokens":100,"input_tokens_details":{"cached_tokens":90,"cache_write_tokens":0},"output_tokens":7,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":107}]`)

	h := listen(t, "responses", richStream, false)
	if !slices.Equal(h.blocks, []string{"reasoning: Hm.", "message: Look.", `function_call read: {"p":1}`, "function_call get: {}"}) {
		t.Errorf("got %q", h.blocks)
	}
	sameJSON(t, madeUp.ReplaceAllString(h.last.Get("response").Raw, "0"), whole)
}

func TestAResponseKeepsTheEnginesTimings(t *testing.T) {
	const timings = `"timings":{"cache_n":3}`
	whole := wholeReply(t, "responses", `{"choices":[{"message":{"content":"x"}}],`+timings+"}")
	last := listen(t, "responses", deltaLine(`{"content":"x"}`)+"data: {"+timings+"}\n\n"+finishLines("stop"), false).last
	if gjson.Get(whole, "timings.cache_n").Int() != 3 || last.Get("timings.cache_n").Int() != 3 {
		t.Errorf("got %s and %s", whole, last)
	}
}

func TestNoEventIsHeldBack(t *testing.T) {
	for api := range toChatOf {
		reply := replyTo(t, api)
		for _, step := range [][2]string{
			{": keepalive 1/9\n", ": keep-alive"}, {deltaLine(`{"reasoning_content":"R"}`), `"R"`}, {deltaLine(`{"content":"T"}`), `"T"`},
			{callLine(0, "a", "f", ""), `"f"`}, {callLine(1, "b", "g", `{"B`), `B"`}, {callLine(0, "", "", `{"A`), `A"`},
			{callLine(2, "c", "patch", `{"input":"C`), `C"`},
		} {
			if got := string(reply.Lines([]byte(step[0]))); !strings.Contains(got, step[1]) {
				t.Errorf("%s: %q gave %q", api, step[0], got)
			}
		}
	}
}

func TestCallsAreToldApartHoweverTheServerSendsThem(t *testing.T) {
	unindexed := func(id, name, arguments string) string {
		return strings.Replace(callLine(0, id, name, arguments), `"index":0,`, "", 1)
	}
	for name, stream := range map[string]string{
		"interleaved":      callLine(0, "a", "f", `{"x"`) + callLine(1, "b", "g", `{"y"`) + callLine(0, "", "", ":1}") + callLine(1, "", "", ":2}"),
		"one index":        callLine(0, "a", "f", `{"x":1}`) + callLine(0, "b", "g", `{"y":2}`),
		"id repeated":      callLine(0, "a", "f", `{"x"`) + callLine(0, "a", "f", `:1}`) + callLine(1, "b", "g", `{"y":2}`) + callLine(0, "", "", " "),
		"one index, no id": callLine(0, "", "f", `{"x":`) + callLine(0, "", "f", `1}`) + callLine(0, "", "g", `{"y":2}`),
		"no index or id":   unindexed("", "f", `{"x"`) + unindexed("", "", `:1}`) + unindexed("", "g", `{"y":2}`),
		"name comes late": callLine(0, "a", "", `{"x"`) + callLine(0, "", "f", `:1}`) +
			deltaLine(`{"tool_calls":[{"index":1,"function":{"name":"g","arguments":{"y":2}}}]}`),
	} {
		h := listen(t, "messages", stream+finishLines("stop"), false)
		if !slices.Equal(h.blocks, []string{`tool_use f: {"x":1}`, `tool_use g: {"y":2}`}) || h.events[len(h.events)-2].Get("delta.stop_reason").Str != "tool_use" {
			t.Errorf("%s: got %q, and %s", name, h.blocks, h.events[len(h.events)-2])
		}
	}
}

func TestTwoCallsOfOneToolWithOneIndexAndNoIDStayTwo(t *testing.T) {
	h := listen(t, "messages", callLine(0, "", "f", `{"x":`)+callLine(0, "", "f", `{}}`)+callLine(0, "", "f", `{"x":2}`)+finishLines("tool_calls"), false)
	if !slices.Equal(h.blocks, []string{`tool_use f: {"x":{}}`, `tool_use f: {"x":2}`}) {
		t.Errorf("got %q", h.blocks)
	}
}

func TestContentThatComesInPartsIsNotLost(t *testing.T) {
	const words = `{"content":[{"type":"thinking","thinking":[{"type":"text","text":"Hm."}]},{"type":"text","text":"Ye"},{"type":"text","text":"s."}]}`
	if h := listen(t, "messages", deltaLine(words)+finishLines("stop"), false); !slices.Equal(h.blocks, []string{"thinking: Hm.", "text: Yes."}) {
		t.Errorf("got %q", h.blocks)
	}
	sameJSON(t, gjson.Get(wholeReply(t, "responses", `{"choices":[{"message":`+words+`}]}`), "output.#.content.0.text").Raw, `["Hm.","Yes."]`)
}

func TestArgumentsThatAreNoJSONReachTheClientAsTheModelWroteThem(t *testing.T) {
	const written = "{'path': \"a\nb"
	completion := `{"choices":[{"message":{"tool_calls":[{"id":"a","function":{"name":"f","arguments":` + quote(written) + `}}]}}]}`
	for api, path := range map[string]string{"messages": "content.0.input", "responses": "output.0.arguments"} {
		streamed := listen(t, api, callLine(0, "a", "f", written)+finishLines("tool_calls"), false).blocks[0]
		if whole := gjson.Get(wholeReply(t, api, completion), path).Str; whole != written || !strings.HasSuffix(streamed, "f: "+written) {
			t.Errorf("%s: got %q and %q", api, whole, streamed)
		}
	}
}

func TestACustomToolsTextIsDecodedWhereverItsArgumentsAreCut(t *testing.T) {
	const arguments, want = `{ "input": "a\n\"b\" \\ \u00e9\ud83d\ude00 z"}`, "a\n\"b\" \\ é😀 z"
	rapid.Check(t, func(t *rapid.T) {
		stream := callLine(0, "a", "patch", "")
		for rest := arguments; rest != ""; {
			n := rapid.IntRange(1, len(rest)).Draw(t, "n")
			stream, rest = stream+callLine(0, "", "", rest[:n]), rest[n:]
		}
		h := listen(t, "responses", stream+finishLines("tool_calls"), false)
		if h.blocks[0] != "custom_tool_call patch: "+want || h.last.Get("response.output.0.input").Str != want {
			t.Fatalf("got %q and %s", h.blocks, h.last.Get("response.output"))
		}
	})
}

func TestACharacterThatIsCutBetweenEventsArrivesWhole(t *testing.T) {
	for _, c := range []struct{ first, second, want string }{
		{`a\ud83d`, `\ude00b`, "a😀b"}, {"a\xf0\x9f", "\x98\x80b", "a😀b"}, {`a\\ud83d`, `b`, `a\ud83db`}, {`a`, `\uD83D`, "a\uFFFD"},
	} {
		for api := range toChatOf {
			for _, delta := range []string{`{"content":"%s"}`, `{"reasoning":"%s"}`, `{"tool_calls":[{"index":0,"id":"a","function":{"name":"f","arguments":"%s"}}]}`} {
				h := listen(t, api, deltaLine(fmt.Sprintf(delta, c.first))+deltaLine(fmt.Sprintf(delta, c.second))+finishLines("stop"), false)
				if len(h.blocks) != 1 || !strings.HasSuffix(h.blocks[0], ": "+c.want) {
					t.Errorf("%s, %s: %q and %q gave %q", api, delta, c.first, c.second, h.blocks)
				}
			}
		}
	}
}

func TestAToolSearchGoesToTheClientAndItsToolsComeBack(t *testing.T) {
	item := listen(t, "responses", callLine(0, "a", "tool_search", `{"query":"goals"}`)+finishLines("tool_calls"), false).last.Get("response.output.0")
	sameJSON(t, item.Get("[type,execution,arguments]").Raw, `["tool_search_call","client",{"query":"goals"}]`)
	const found = `{"type":"tool_search_output","call_id":"a","tools":[{"type":"namespace","name":"goals","tools":[{"type":"function","name":"get"}]}]}`
	chat, err := responsesToChat([]byte(`{"input":[`+item.Raw+","+found+","+found+"]}"), Options{})
	must(t, err)
	sameJSON(t, gjson.GetBytes(chat, "[tools.#.function.name,messages.0.tool_calls.0.function.name,messages.1.content]").Raw,
		`[["goals__get"],"tool_search","The tool goals__get is now available."]`)
}

func TestStopReasons(t *testing.T) {
	for choice, want := range map[string]string{
		`"finish_reason":"stop"`:                     `["end_turn",null] ["completed",null,"completed"]`,
		`"finish_reason":"stop","stop_reason":"END"`: `["stop_sequence","END"] ["completed",null,"completed"]`,
		`"finish_reason":"length"`:                   `["max_tokens",null] ["incomplete",{"reason":"max_output_tokens"},"incomplete"]`,
		`"finish_reason":"content_filter"`:           `["refusal",null] ["incomplete",{"reason":"content_filter"},"incomplete"]`,
	} {
		completion := `{"choices":[{"message":{"content":"x"},` + choice + "}]}"
		got := gjson.Get(wholeReply(t, "messages", completion), "[stop_reason,stop_sequence]").Raw + " " +
			gjson.Get(wholeReply(t, "responses", completion), "[status,incomplete_details,output.0.status]").Raw
		if got != want {
			t.Errorf("%s gave %s, want %s", choice, got, want)
		}
	}
}

func TestAStreamThatIsCutAnywhereEndsInAnError(t *testing.T) {
	finished := strings.Index(richStream, `"tool_calls"}]}`) + len(`"tool_calls"}]}`)
	for api := range toChatOf {
		for cut := range len(richStream) - len("]\n\n") {
			for _, broken := range []bool{true, false} {
				if h := listen(t, api, richStream[:cut], broken); !strings.Contains(h.types(), "error") && (broken || cut < finished) {
					t.Fatalf("%s, cut at %d: %s", api, cut, h.types())
				}
			}
		}
	}
}

func TestAnEnginesErrorWithinAStreamKeepsItsWords(t *testing.T) {
	for _, failure := range []string{
		`data: {"error":{"message":"no room"}}`, `data: {"error":"no room"}`, `error: {"code":500,"message":"no room"}`, `data: {"object":"error","message":"no room"}`,
	} {
		for api, path := range map[string]string{"messages": "error.message", "responses": "response.error.message"} {
			if h := listen(t, api, deltaLine(`{"content":"x"}`)+failure+"\n\ndata: [DONE]\n\n", false); h.last.Get(path).Str != "no room" {
				t.Errorf("%s: %s ended in %s", api, failure, h.last)
			}
		}
	}
}

func FuzzReplies(f *testing.F) {
	f.Add(richStream)
	f.Add(richWhole)
	f.Add(callLine(0, "a", "patch", `{"input":"\ud83d\ude00"}`) + callLine(1, "b", "tool_search", "{\n}") + finishLines("length"))
	f.Fuzz(func(t *testing.T, from string) {
		for api := range toChatOf {
			listen(t, api, from, false)
			if whole, err := replyTo(t, api).Whole([]byte(from), false); err == nil && !json.Valid(whole) {
				t.Fatalf("%s gave %s", api, whole)
			}
		}
	})
}
