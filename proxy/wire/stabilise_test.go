package wire_test

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"rekindle/proxy/wire"
)

var allStabilisers = wire.Stabilisers{DropBillingHeader: true, DropLines: []string{"Current time:"}, SortTools: true}

// In these, BILL stands for the billing header, and a want of "" for no change.
var stabilised = []struct{ name, path, body, want string }{
	{
		"a block of its own goes whole", "/v1/messages",
		`{"system":[{"type":"text","text":"BILL"},{"type":"text","text":"Be \u0062rief.","cache_control":{"type":"ephemeral"}}], "x":1.0}`,
		`{"system":[{"type":"text","text":"Be \u0062rief.","cache_control":{"type":"ephemeral"}}], "x":1.0}`,
	},
	{"the only block", "/v1/messages", `{"system":[{"type":"text","text":"BILL"}]}`, `{"system":""}`},
	{"within a block", "/v1/messages", `{"system":[{"type":"text","text":"a"}, {"text":"BILL\nb","type":"text"}]}`, `{"system":[{"type":"text","text":"a"},{"text":"b","type":"text"}]}`},
	{"when counting", "/v1/messages/count_tokens", `{"system":"BILL\nb","tools":[{"name":"b"},{"name":"a"}]}`, `{"system":"b","tools":[{"name":"a"},{"name":"b"}]}`},
	{
		"system and developer messages only", "/v1/chat/completions",
		`{"messages":[{"role":"system","content":"a\r\n  CURRENT TIME: 1\r\nb"},{"role":"user","content":"Current time: 2"},{"content":"Current time: 3\u000ac","role":"developer"}]}`,
		`{"messages":[{"role":"system","content":"a\r\nb"},{"role":"user","content":"Current time: 2"},{"content":"c","role":"developer"}]}`,
	},
	{
		"chat tools", "/v1/chat/completions",
		`{"tools":[{"type":"function","function":{"name":"b","parameters":{"z":1,"a":2}}}, {"type":"function","function":{"name":"a"}}]}`,
		`{"tools":[{"type":"function","function":{"name":"a"}},{"type":"function","function":{"name":"b","parameters":{"z":1,"a":2}}}]}`,
	},
	{
		"responses", "/v1/responses",
		"\uFEFF " + `{"input":[{"role":"developer","content":[{"type":"input_text","text":"a\nCurrent time: 1"}]}],"instructions":"BILL\nb","tools":[{"type":"web_search"},{"name":"a"}]}`,
		`{"input":[{"role":"developer","content":[{"type":"input_text","text":"a\n"}]}],"instructions":"b","tools":[{"name":"a"},{"type":"web_search"}]}`,
	},
	{"a completion's leading lines only", "/v1/completions", `{"prompt":"Current time: 1\na\nCurrent time: 2"}`, `{"prompt":"a\nCurrent time: 2"}`},
	{"a mention is no line", "/v1/messages", `{"system":"See BILL, and C:\\nCurrent time: 1"}`, ""},
	{"the user's input", "/v1/responses", `{"input":"BILL"}`, ""},
	{"sorted already", "/v1/messages", `{"tools":[ {"name":"a"}, {"name":"b"} ]}`, ""},
	{"another route", "/v1/embeddings", `{"system":"BILL"}`, ""},
	{"broken JSON", "/v1/messages", `{"system":"BILL"`, ""},
	{"wrong types", "/v1/chat/completions", `{"tools":7,"messages":[1,null,{"role":"system"},{"role":"system","content":[2,{"text":3}]}]}`, ""},
}

func TestTextOnTheBillingHeadersOwnLineStays(t *testing.T) {
	got := wire.Stabilisers{DropBillingHeader: true}.Apply(wire.Messages.Path, []byte(withBill(`{"system":"BILLYou are \"it\".\nBe brief."}`)))
	if string(got) != `{"system":"You are \"it\".\nBe brief."}` {
		t.Errorf("got %s", got)
	}
}

var withBill = strings.NewReplacer("BILL", "x-anthropic-billing-header: cc_version=2.1.0.3c7; cch=1a2b3;").Replace

func TestStabilisersEditWhatTheyNameAndNothingElse(t *testing.T) {
	for _, c := range stabilised {
		body, want := withBill(c.body), c.want
		if want == "" {
			want = body
		}
		if got := string(allStabilisers.Apply(c.path, []byte(body))); got != want {
			t.Errorf("%s:\n got %s\nwant %s", c.name, got, want)
		}
		if got := string(wire.Stabilisers{}.Apply(c.path, []byte(body))); got != body {
			t.Errorf("%s: changed by default, to %s", c.name, got)
		}
	}
}

func TestEachStabiliserHasItsOwnSwitch(t *testing.T) {
	body := withBill(`{"system":"BILL\nCurrent time: 1\na","tools":[{"name":"b"},{"name":"a"}]}`)
	for want, s := range map[string]wire.Stabilisers{
		`{"system":"Current time: 1\na","tools":[{"name":"b"},{"name":"a"}]}`:       {DropBillingHeader: true},
		`{"system":"BILL\na","tools":[{"name":"b"},{"name":"a"}]}`:                  {DropLines: []string{"Current time:"}},
		`{"system":"BILL\nCurrent time: 1\na","tools":[{"name":"a"},{"name":"b"}]}`: {SortTools: true},
	} {
		if got := string(s.Apply("/v1/messages", []byte(body))); got != withBill(want) {
			t.Errorf("%+v gives %s", s, got)
		}
	}
}

func FuzzStabilisersKeepJSONValidAndSettleAtOnce(f *testing.F) {
	for _, c := range stabilised {
		f.Add(c.path, []byte(withBill(c.body)))
	}
	f.Fuzz(func(t *testing.T, path string, body []byte) {
		once := allStabilisers.Apply(path, body)
		if !bytes.Equal(once, body) && !json.Valid(once) || !bytes.Equal(allStabilisers.Apply(path, once), once) {
			t.Errorf("%s became %s", body, once)
		}
	})
}
