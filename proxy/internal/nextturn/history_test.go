package nextturn

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/proxy/wire"
)

func stream(events ...string) string {
	return "data: " + strings.Join(events, "\r\n\r\ndata: ") + "\n\n"
}

func delta(fields string) string { return `{"choices":[{"delta":{` + fields + `}}]}` }

func whole(message string) string { return `{"choices":[{"message":` + message + `}]}` }

const (
	user       = `{"role":"user","content":"Q"}`
	justA      = `{"role":"assistant","content":"A"}`
	aCall      = `"tool_calls":[{"type":"function","id":"c1","function":{"name":"f","arguments":"{\"x\":1}"}}]`
	thoughtOut = `{"role":"assistant","content":"A","reasoning_content":"R"}`
	outputA    = `{"type":"message","role":"assistant","content":[{"type":"output_text","text":"A"}]}`
	outputR    = `{"type":"reasoning","content":[{"type":"reasoning_text","text":"R"}]}`
)

var nextTurns = []struct {
	name           string
	format         *wire.Format
	history, reply string
	added          string // to the history; "" for no next turn
}{
	{"a chat client is taken to drop reasoning", wire.Chat, user, whole(thoughtOut), justA + "," + standInUser},
	{
		"a stream is put together", wire.Chat, user + "," + thoughtOut + "," + user,
		stream(delta(`"role":"assistant"`), delta(`"reasoning_content":"R"`), delta(`"content":"a\n"`), delta(`"content":"<b>"`), "[DONE]"),
		`{"role":"assistant","content":"a\n<b>","reasoning_content":"R"},` + standInUser,
	},
	{
		"reasoning goes back under the client's name for it", wire.Chat, user + `,{"role":"assistant","content":"A","reasoning":"R"},` + user, whole(thoughtOut),
		`{"role":"assistant","content":"A","reasoning":"R"},` + standInUser,
	},
	{
		"a thought within the text stays", wire.Chat, user, whole(`{"role":"assistant","content":"<think>R</think>\nA"}`),
		`{"role":"assistant","content":"<think>R</think>\nA"},` + standInUser,
	},
	{
		"unless the client has cut one out", wire.Chat, user + "," + justA + "," + user, whole(`{"role":"assistant","content":"<think>R</think>\nA"}`),
		justA + "," + standInUser,
	},
	{
		"a tool call keeps its reasoning, whatever plain replies did", wire.Chat, user + "," + justA + "," + user,
		stream(delta(`"reasoning":"R"`), delta(`"tool_calls":[{"index":0,"id":"c1","function":{"name":"f","arguments":"{\"x\""}}]`),
			delta(`"tool_calls":[{"index":0,"function":{"arguments":":1}"}}]`)),
		`{"role":"assistant","content":"","reasoning":"R",` + aCall + `},{"role":"tool","tool_call_id":"c1","content":"."}`,
	},
	{"a reply that continues the client's own text", wire.Chat, user + "," + justA, whole(justA), ""},
	{"a chat with an image", wire.Chat, `{"role":"user","content":[{"type": "image_url"}]}`, whole(justA), ""},
	{"a reply that is all reasoning", wire.Chat, user, whole(`{"role":"assistant","reasoning":"R"}`), ""},
	{
		"blocks are put together", wire.Messages, user,
		stream(`{"type":"content_block_start","index":0,"content_block":{"type":"thinking","thinking":""}}`,
			`{"type":"content_block_delta","index":0,"delta":{"thinking":"R"}}`,
			`{"type":"content_block_start","index":1,"content_block":{"type":"tool_use","id":"c1","name":"f","input":{}}}`,
			`{"type":"content_block_delta","index":1,"delta":{"partial_json":"{\"x\""}}`,
			`{"type":"content_block_delta","index":1,"delta":{"partial_json":":1}"}}`),
		`{"role":"assistant","content":[{"type":"thinking","thinking":"R"},{"type":"tool_use","id":"c1","name":"f","input":{"x":1}}]},` +
			`{"role":"user","content":[{"type":"tool_result","tool_use_id":"c1","content":"."}]}`,
	},
	{
		"thinking is left out for a client that does", wire.Messages, user + "," + justA + "," + user,
		`{"content":[{"type":"thinking","thinking":"R"},{"type":"text","text":"A"}]}`,
		`{"role":"assistant","content":[{"type":"text","text":"A"}]},` + standInUser,
	},
	{
		"items come from the last event", wire.Responses, user,
		stream(`{"type":"response.created","response":{"output":[]}}`, `{"type":"response.completed","response":{"output":[`+outputR+","+outputA+`]}}`),
		outputR + "," + outputA + "," + standInUser,
	},
	{"reasoning items are left out for a client that does", wire.Responses, user + "," + outputA + "," + user, `{"output":[` + outputR + "," + outputA + `]}`, outputA + "," + standInUser},
}

func predicted(format *wire.Format, body, reply string) []byte {
	c := readConversation(format, []byte(body), []byte(reply), strings.HasPrefix(reply, "data:"))
	if c == nil {
		return nil
	}
	habit := c.shownHabit()
	if !habit.known {
		habit = c.usualHabit()
	}
	return c.next(habit)
}

func sameJSON(a, b string) bool {
	var x, y any
	return json.Unmarshal([]byte(a), &x) == nil && json.Unmarshal([]byte(b), &y) == nil && reflect.DeepEqual(x, y)
}

func TestTheHistoryIsWrittenAsTheClientWillSendIt(t *testing.T) {
	for _, c := range nextTurns {
		with := func(entries string) string { return `{"model":"m","` + apis[c.format].history + `":[` + entries + `]}` }
		got := predicted(c.format, with(c.history), c.reply)
		if want := with(c.history + "," + c.added); (got == nil) != (c.added == "") || got != nil && !sameJSON(string(got), want) {
			t.Errorf("%s:\ngot  %s\nwant %s", c.name, got, want)
		}
	}
}

func TestAStandInIsAddedOnlyWhereNothingAwaitsAnAnswer(t *testing.T) {
	const system = `{"role":"system","content":"S"}`
	for _, c := range []struct {
		format     *wire.Format
		body, want string
	}{
		{wire.Chat, `{"messages":[` + system + `]}`, `{"messages":[` + system + "," + standInUser + `]}`},
		{wire.Chat, `{"messages":[` + user + "," + justA + `]}`, `{"messages":[` + user + "," + justA + "," + standInUser + `]}`},
		{wire.Chat, `{"messages":[` + user + `]}`, `{"messages":[` + user + `]}`},
		{wire.Messages, `{"system":"S"}`, `{"system":"S","messages":[` + standInUser + `]}`},
		{wire.Responses, `{"instructions":"S"}`, `{"instructions":"S","input":[` + standInUser + `]}`},
		{wire.Responses, `{"input":"Q"}`, `{"input":"Q"}`},
	} {
		if got := Answerable(c.format, []byte(c.body)); string(got) != c.want {
			t.Errorf("got %s, want %s", got, c.want)
		}
	}
}

func FuzzAnyReplyLeavesTheClientsHistoryAsItWas(f *testing.F) {
	for _, c := range nextTurns {
		f.Add(c.reply)
	}
	f.Fuzz(func(t *testing.T, reply string) {
		for format, api := range apis {
			next := predicted(format, `{"`+api.history+`":[`+user+`]}`, reply)
			if first := gjson.GetBytes(next, api.history+".0").Raw; next != nil && first != user {
				t.Errorf("the history begins with %s", first)
			}
		}
	})
}
