package wire

import (
	"slices"
	"strings"
	"testing"
)

func wantDistinctHashes(t *testing.T, f *Format, bodies ...string) {
	t.Helper()
	seen := map[uint64]string{}
	for _, body := range bodies {
		cuts := cutsOf(t, f, body)
		last := cuts[len(cuts)-1].Key
		if other, ok := seen[last]; ok {
			t.Errorf("%.200s hashes like %.200s", body, other)
		}
		seen[last] = body
	}
}

func TestEveryTextThatAnEngineMightReadIsHashed(t *testing.T) {
	for _, message := range []string{
		`{"role":"user","type":"text","text":"hello","content":"TEXT"}`,
		`{"role":"TEXT","type":"input_text","text":"hello"}`,
		`{"type":"output_text","text":"hello","content":[{"type":"text","text":"TEXT"}]}`,
		`{"role":"assistant","tool_calls":[{"type":"text","function":{"arguments":"TEXT"}}]}`,
		`{"role":"assistant","tool_calls":[{"role":"user","id":"TEXT"}]}`,
		`{"role":"user","content":[{"type":"text","text":"hello","image_url":{"url":"TEXT"}}]}`,
		`{"role":"user","content":[{"type":"text","text":["TEXT"]}]}`,
		`{"role":["TEXT"],"content":"hello"}`,
		`{"role":"tool","status":"TEXT"}`,
		`{"role":"assistant","content":[{"type":"tool_use","input":{"cache_control":"TEXT"}}]}`,
		`{"role":"assistant","content":[{"type":"tool_use","input":{"cache_control":{"type":"string","description":"TEXT"}}}]}`,
	} {
		body := `{"messages":[` + message + `]}`
		wantDistinctHashes(t, Chat, strings.Replace(body, "TEXT", "a", 1), strings.Replace(body, "TEXT", "b", 1))
	}
	wantDistinctHashes(t, Chat, `{"messages":[{"content":"a"}]}`, `{"messages":[{"content":"a","content":null}]}`)
}

func TestWhatClientsSendBackOfAReplyLeavesTheHashAlone(t *testing.T) {
	want := cutsOf(t, Responses, `{"input":[{"role":"assistant","content":"a"}]}`)
	got := cutsOf(t, Responses, `{"input":[{"type":"message","id":"msg_1","status":"completed","role":"assistant","content":[
		{"type":"output_text","text":"a","annotations":[],"logprobs":[],"citations":null,"cache_control":{"type":"ephemeral","ttl":"1h"}}]}]}`)
	if !slices.Equal(got, want) {
		t.Error("it hashes differently")
	}
}
