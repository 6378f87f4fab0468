package translate

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
	"pgregory.net/rapid"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func sample(t testing.TB, name string) []byte {
	t.Helper()
	body, err := os.ReadFile("testdata/" + name + ".json")
	must(t, err)
	return body
}

func messagesToChat(body []byte, o Options) ([]byte, error) {
	return bodyOf(Messages(body, o))
}

func responsesToChat(body []byte, o Options) ([]byte, error) {
	return bodyOf(Responses(body, o, Stored{}))
}

func bodyOf(chat *Chat, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return chat.Body, nil
}

var extended = Options{Extensions: true, ThinkingBudget: "budget", NoNamedTool: true}

var toChatOf = map[string]func([]byte, Options) ([]byte, error){"messages": messagesToChat, "responses": responsesToChat}

// sameJSON ignores white space, but not the order of keys.
func sameJSON(t *testing.T, got, want string) {
	t.Helper()
	var a, b bytes.Buffer
	if json.Compact(&a, []byte(got)) != nil || json.Compact(&b, []byte(want)) != nil || a.String() != b.String() {
		t.Errorf("\n got %s\nwant %s", got, b.String())
	}
}

func TestMessagesBecomeAChatThatAnyTemplateTakes(t *testing.T) {
	chat, err := messagesToChat(sample(t, "messages"), Options{})
	must(t, err)
	sameJSON(t, string(chat), `{
		"reasoning_effort":"low","model":"m","temperature":0,"chat_template_kwargs":{"enable_thinking":true,"mood":"calm"},
		"max_tokens":1,"stop":["END"],"tool_choice":"auto","parallel_tool_calls":false,
		"tools":[
			{"type":"function","function":{"name":"read","description":"Reads a file.","parameters":{"type":"object","properties":{"path":{"type":"string"},"at":{"type":"number"}}}}},
			{"type":"function","function":{"name":"list","description":"","parameters":{"type":"object"}}}],
		"messages":[
			{"role":"system","content":"Be brief.\n\nUse <tools> & such."},
			{"role":"user","content":"First.\n\nSecond.\n\nIt is Monday."},
			{"role":"assistant","content":"Looking.","reasoning_content":"Two calls.","tool_calls":[
				{"id":"a","type":"function","function":{"name":"read","arguments":"{\"path\":\"café/\\\"x\\\"\\n\",\"at\":1.50,\"small\":1e-7,\"n\":[1e2,-3]}"}},
				{"id":"b","type":"function","function":{"name":"list","arguments":"{}"}}]},
			{"role":"tool","tool_call_id":"a","content":"Error:\n\nNo such file."},
			{"role":"tool","tool_call_id":"b","content":"x\n\nThe tool list is now available.\n\ny\n\nGo on."},
			{"role":"assistant","content":"","tool_calls":[{"id":"c","type":"function","function":{"name":"list","arguments":"{}"}}]},
			{"role":"tool","tool_call_id":"c","content":""},
			{"role":"assistant","content":"Done."},
			{"role":"user","content":"Thanks."}]}`)
}

func TestResponsesBecomeAChatThatAnyTemplateTakes(t *testing.T) {
	chat, err := responsesToChat(sample(t, "responses"), Options{})
	must(t, err)
	sameJSON(t, string(chat), `{
		"model":"m","temperature":0,"chat_template_kwargs":{"mood":"calm"},"max_tokens":1,"reasoning_effort":"low",
		"parallel_tool_calls":true,"tool_choice":"auto",
		"tools":[
			{"type":"function","function":{"name":"read","description":"Reads a file.","parameters":{"type":"object","properties":{"path":{"type":"string"},"at":{"type":"number"}}}}},
			{"type":"function","function":{"name":"goals__get","description":"","parameters":{"type":"object","properties":{}}}},
			{"type":"function","function":{"name":"patch","description":"Edits.\n\nThe input must follow this lark grammar:\nstart: /.+/","parameters":`+customParameters+`}}],
		"messages":[
			{"role":"system","content":"Be brief.\n\nUse <tools>.\n\nAnd care."},
			{"role":"user","content":"First.\n\nSecond."},
			{"role":"assistant","content":"Looking.","reasoning_content":"Two calls.","tool_calls":[
				{"id":"a","type":"function","function":{"name":"read","arguments":"{\"path\": \"x\", \"at\": 1.50}"}},
				{"id":"b","type":"function","function":{"name":"goals__get","arguments":"{}"}}]},
			{"role":"tool","tool_call_id":"a","content":"No such file."},
			{"role":"tool","tool_call_id":"b","content":"x\n\ny\n\nIt is Monday."},
			{"role":"assistant","content":"","tool_calls":[{"id":"c","type":"function","function":{"name":"read","arguments":"{}"}}]},
			{"role":"tool","tool_call_id":"c","content":""}]}`)
}

func TestEachFeatureOfARequestReachesChat(t *testing.T) {
	const (
		image      = `{"type":"image","source":{"type":"base64","media_type":"image/png","data":"AAAA"}}`
		chatImage  = `{"type":"image_url","image_url":{"url":"data:image/png;base64,AAAA"}}`
		twoResults = `{"messages":[{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"f"},{"type":"tool_use","id":"b","name":"f"}]},
			{"role":"user","content":[{"type":"tool_result","tool_use_id":"a","content":[` + image + `]},
			{"type":"tool_result","tool_use_id":"b","content":[{"type":"tool_reference","tool_name":"f"}]}]}],
			"tools":[{"name":"f","defer_loading":true}],"output_config":{"effort":"low"},"extra_params":{"seed":7,"tools":[]}}`
	)
	for _, c := range []struct {
		api        string
		options    Options
		body       string
		path, want string
	}{
		{"messages", Options{}, twoResults, "messages.#.content", `["","","The tool f is now available.",[` + chatImage + `]]`},
		{"messages", Options{Counted: true}, twoResults, "messages.#.content", `["",[` + chatImage + `],"The tool f is now available."]`},
		{"messages", Options{}, `{"messages":[],"thinking":{"type":"adaptive"}}`, "chat_template_kwargs", `{"enable_thinking":true}`},
		{"messages", Options{}, `{"messages":[{"role":"user","content":"\ud83d\ude00 \ud83d \ude00 \\ud83d \ud83d"}]}`, "messages.0.content", `"\ud83d\ude00 \ufffd \ufffd \\ud83d \ufffd"`},
		{"responses", Options{SkipHostedTools: true}, `{"input":"x","tools":[{"type":"file_search"},{"type":"function","name":"f"}]}`, "tools.#.function.name", `["f"]`},
		{"messages", Options{}, `{"messages":[],"tools":[{"name":"f"}],"tool_choice":{"type":"tool","name":"f"}}`, "tool_choice", `{"type":"function","function":{"name":"f"}}`},
		{"messages", extended, `{"messages":[],"tools":[{"name":"f"}],"tool_choice":{"type":"tool","name":"f"}}`, "tool_choice", `"required"`},
		{"messages", extended, `{"messages":[],"thinking":{"type":"enabled","budget_tokens":9},"metadata":{},"dry_base":2}`, "[budget,metadata,dry_base]", `[9,2]`},
		{"responses", extended, `{"input":"x","store":false,"grammar":"g","seed":1,"extra_params":{"seed":7,"tools":[],"model":"m"}}`, "[store,grammar,seed,tools,model]", `["g",7]`},
		{"responses", Options{}, `{"input":"x","grammar":"g"}`, "[grammar]", `[]`},
		{"messages", Options{}, `{"messages":[],"tools":[{"name":"f"}],"tool_choice":{"type":"any"}}`, "tool_choice", `"required"`},
		{"messages", Options{}, `{"messages":[],"tools":[],"tool_choice":{"type":"auto"}}`, "@this", `{"messages":[]}`},
		{"messages", Options{}, `{"messages":[],"thinking":{"type":"disabled"},"cache_salt":"s"}`, "[chat_template_kwargs,cache_salt]", `[{"enable_thinking":false},"s"]`},
		{"messages", Options{}, `{"messages":[],"output_config":{"format":{"type":"json_schema","schema":{"type":"object"}}}}`, "response_format.json_schema.schema", `{"type":"object"}`},
		{"messages", Options{}, `{"messages":[{"role":"assistant","content":"It is"}]}`, "[continue_final_message,add_generation_prompt]", `[true,false]`},
		{"messages", Options{}, `{"messages":[{"role":"user","content":[{"type":"document","title":"T","source":{"type":"text","data":"D"}}]}]}`, "messages.0.content", `"T\n\nD"`},
		{"messages", Options{}, `{"messages":[{"role":"system","content":[{"type":"tool_addition","tool":{"type":"tool_definition","definition":{"name":"f"}}}]}]}`, "tools.0.function.name", `"f"`},
		{"messages", Options{}, `{"messages":[{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"f","input":"{bad"}]}]}`, "messages.0.tool_calls.0.function.arguments", `"{\"invalid_json\":\"{bad\"}"`},
		{"responses", Options{}, `{"input":[{"type":"function_call","call_id":"a","name":"f","arguments":"{bad"}]}`, "messages.0.tool_calls.0.function.arguments", `"{\"invalid_json\":\"{bad\"}"`},
		{"responses", Options{}, `{"input":[{"type":"custom_tool_call","call_id":"a","name":"f","input":"x\ny"}]}`, "messages.0.tool_calls.0.function.arguments", `"{\"input\":\"x\\ny\"}"`},
		{"responses", Options{}, `{"input":[{"role":"user","content":[{"type":"input_image","image_url":"data:image/png;base64,AAAA"}]}]}`, "messages.0.content", `[` + chatImage + `]`},
		{"responses", Options{}, `{"input":[{"type":"reasoning","summary":[{"text":"S"}],"encrypted_content":"x"}]}`, "messages.0.reasoning_content", `"S"`},
		{"responses", Options{}, `{"input":"x","text":{"format":{"type":"json_schema","name":"n","schema":{}}}}`, "response_format", `{"type":"json_schema","json_schema":{"name":"n","schema":{}}}`},
		{"responses", Options{}, `{"input":"x","tools":[{"type":"web_search"}],"tool_choice":"auto","parallel_tool_calls":true,"instructions":null}`, "@this", `{"messages":[{"role":"user","content":"x"}]}`},
	} {
		chat, err := toChatOf[c.api]([]byte(c.body), c.options)
		must(t, err)
		sameJSON(t, gjson.GetBytes(chat, c.path).Raw, c.want)
	}
}

// Strict servers refuse a conversation in which anything does, and so every later turn of it.
func TestNothingComesBetweenCallsAndTheirResults(t *testing.T) {
	chat, err := responsesToChat([]byte(`{"input":[{"role":"user","content":"Go."},
		{"type":"function_call","call_id":"a","name":"f","arguments":"{}"},{"type":"function_call","call_id":"b","name":"f","arguments":"{}"},
		{"role":"developer","content":"Approved."},{"type":"function_call_output","call_id":"a","output":"A"},
		{"role":"user","content":"Hurry."},{"type":"function_call_output","call_id":"b","output":"B"}]}`), Options{})
	must(t, err)
	sameJSON(t, gjson.GetBytes(chat, "messages.#.[role,content]").Raw,
		`[["user","Go."],["assistant",""],["tool","A"],["tool","B\n\nApproved."],["user","Hurry."]]`)
}

func TestWhatChatCannotExpressIsRefusedByName(t *testing.T) {
	for _, c := range []struct{ api, body, field string }{
		{"messages", `{}`, "messages"},
		{"messages", `{"messages":"hi"}`, "messages"},
		{"messages", `{"messages":[{"role":"user","content":"x"},7]}`, "messages[1].role"},
		{"messages", `{"messages":[{"role":"user"}]}`, "messages[0].content"},
		{"messages", `{"messages":[{"role":"user","content":[{"type":"text","text":"x"},{"type":"hologram"}]}]}`, "messages[0].content[1].type"},
		{"messages", `{"messages":[{"role":"user","content":[{"type":"text","text":1}]}]}`, "messages[0].content[0].text"},
		{"messages", `{"messages":[{"role":"user","content":[{"type":"document","source":{"type":"base64"}}]},{"role":"system","content":"R"}]}`, "messages[0].content[0].source"},
		{"messages", `{"messages":[],"tools":[{"name":"f"},{"type":"web_search_20250305","name":"web_search"}]}`, "tools[1].type"},
		{"messages", `{"messages":[],"mcp_servers":[{}]}`, "mcp_servers"},
		{"messages", `{"messages":[],"tool_choice":"auto"}`, "tool_choice.type"},
		{"responses", `{}`, "input"},
		{"responses", `{"input":[{"type":"computer_call"}]}`, "input[0].type"},
		{"responses", `{"input":[{"role":"user","content":[{"type":"input_file"}]}]}`, "input[0].content[0].type"},
		{"responses", `{"input":[{"role":"user","content":[{"type":"input_image","file_id":"f"}]}]}`, "input[0].content[0].image_url"},
		{"responses", `{"input":"x","tools":[{"type":"file_search"}]}`, "tools[0].type"},
		{"responses", `{"input":"x","tools":[{"type":"web_search"}],"tool_choice":{"type":"web_search"}}`, "tool_choice"},
		{"responses", `{"input":"x","conversation":"c"}`, "conversation"},
	} {
		_, err := toChatOf[c.api]([]byte(c.body), Options{})
		if refusal, ok := errors.AsType[*FieldError](err); !ok || refusal.Field != c.field {
			t.Errorf("%s: got %v, want a refusal of %s", c.body, err, c.field)
		}
	}
}

func init() { _ = flag.Set("rapid.seed", "1") } // the command line can still choose another

func TestTheChatOfOneTurnBeginsThatOfTheNext(t *testing.T) {
	type turns struct{ frame, replies, asks string }
	for api, choices := range map[string]turns{
		"messages": {`{"metadata":{"turn":%d},"system":[{"type":"text","text":"S"}],"messages":[%s]}`,
			`{"role":"assistant","content":"A"}
			{"role":"assistant","content":[{"type":"thinking","thinking":"T"},{"type":"tool_use","id":"a","name":"f","input":{"b":1,"a":2}}]}`,
			`{"role":"user","content":"U"}
			{"role":"system","content":[{"type":"text","text":"R"}]}
			{"role":"user","content":[{"type":"tool_result","tool_use_id":"a","content":[{"type":"image","source":{"type":"url","url":"u"}}]},{"type":"text","text":"U"}]}`},
		"responses": {`{"client_metadata":{"turn":%d},"instructions":"S","input":[%s]}`,
			`{"role":"assistant","content":"A"}
			{"type":"reasoning","content":[{"text":"T"}]}
			{"type":"function_call","call_id":"a","name":"f","arguments":"{"}`,
			`{"role":"user","content":"U"}
			{"role":"developer","content":"R"}
			{"type":"function_call_output","call_id":"a","output":[{"type":"input_image","image_url":"u"}]}`},
	} {
		some := func(lines string) *rapid.Generator[[]string] {
			return rapid.SliceOfN(rapid.SampledFrom(strings.Split(lines, "\n")), 1, 3)
		}
		rapid.Check(t, func(t *rapid.T) {
			var history []string
			o := rapid.SampledFrom([]Options{{}, {Counted: true}, lacking(parallelCalls, anyCallID, userAfterResult, assistantFirst, emptyAssistant, images)}).Draw(t, "options")
			before, calls := "", 0
			for turn := range 4 {
				history = append(history, some(choices.asks).Draw(t, "asks")...)
				if calls > 1 { // the others are given up only when the user goes on
					history = append(history, `{"role":"user","content":"U"}`)
				}
				chat, err := toChatOf[api](fmt.Appendf(nil, choices.frame, turn, strings.Join(history, ",")), o)
				if err != nil || !strings.HasPrefix(string(chat), before) {
					t.Fatalf("%v:\n%s\ndoes not begin\n%s", err, before, chat)
				}
				before = strings.TrimSuffix(string(chat), "]}") + ","
				replies := some(choices.replies).Draw(t, "replies")
				history, calls = append(history, replies...), strings.Count(strings.Join(replies, ""), `"name":"f"`)
			}
		})
	}
}

func FuzzRequests(f *testing.F) {
	f.Add(sample(f, "messages"))
	f.Add(sample(f, "responses"))
	f.Fuzz(func(t *testing.T, body []byte) {
		for api, toChat := range toChatOf {
			for _, o := range []Options{{}, extended, {Lacks: func(Feature) bool { return true }}} {
				if chat, err := toChat(body, o); err == nil && !json.Valid(chat) {
					t.Fatalf("%s with %+v gave %s", api, o, chat)
				}
			}
		}
	})
}
