package wire

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"rekindle/cache"
)

func cutsOf(t *testing.T, f *Format, body string) []cache.PrefixHash {
	t.Helper()
	r, err := f.Parse([]byte(body), "")
	if err != nil {
		t.Fatalf("%s: %v", body, err)
	}
	return r.Hashes
}

const plainChat = `{"model":"m","messages":[{"role":"user","content":"é a"}]}`

func TestSpellingAndSamplingLeaveTheHashAlone(t *testing.T) {
	want := cutsOf(t, Chat, plainChat)
	for _, body := range []string{
		`{ "messages" : [ {"content":"\u00e9\u0020a", "role":"user", "name":null} ], "model":"m" }`,
		`{"model":"m","temperature":0.7,"stream":true,"prompt_cache_key":"k","tools":[],"messages":[{"role":"user","content":"é a"}]}`,
		`{"model":"m","messages":[{"role":"user","content":[{"type":"text","text":"é a","cache_control":{"type":"ephemeral"}}]}]}`,
	} {
		if got := cutsOf(t, Chat, body); !slices.Equal(got, want) {
			t.Errorf("%s hashes differently", body)
		}
	}
}

func TestWhatShapesThePromptChangesTheHash(t *testing.T) {
	image := func(pixel string) string {
		return `{"model":"m","messages":[{"role":"user","content":[{"type":"image_url","image_url":{"url":"data:` + strings.Repeat("A", 5000) + pixel + `"}}]}]}`
	}
	wantDistinctHashes(t, Chat,
		plainChat,
		strings.Replace(plainChat, `"m"`, `"n"`, 1),
		strings.Replace(plainChat, "user", "system", 1),
		`{"cache_salt":"s",`+plainChat[1:],
		`{"chat_template_kwargs":{"enable_thinking":false},`+plainChat[1:],
		`{"tools":[{"a":1,"b":2}],`+plainChat[1:],
		`{"tools":[{"b":2,"a":1}],`+plainChat[1:],
		`{"model":"m","messages":[{"role":"user","content":"é"},{"role":"user","content":" a"}]}`,
		image("B"), image("C"),
	)
	if r, _ := Chat.Parse([]byte(plainChat), "tenant"); r.Hashes[0] == cutsOf(t, Chat, plainChat)[0] {
		t.Error("a tenant shares a cut with others")
	}
}

func TestEveryAPICutsAtEachKiBAndKeepsTheCutsBeforeAnEdit(t *testing.T) {
	long := strings.Repeat("x", 2500)
	for f, shape := range map[*Format]string{
		Chat:        `{"messages":[{"role":"system","content":"TEXT"},{"role":"user","content":"q"}]}`,
		Completions: `{"prompt":"TEXT"}`,
		Completion:  `{"prompt":"TEXT"}`,
		Infill:      `{"input_prefix":"TEXT"}`,
		Responses:   `{"instructions":"TEXT","input":"q"}`,
		Messages:    `{"system":[{"type":"text","text":"TEXT"}],"messages":[{"role":"user","content":"q"}]}`,
	} {
		a, b := cutsOf(t, f, strings.Replace(shape, "TEXT", long+"a", 1)), cutsOf(t, f, strings.Replace(shape, "TEXT", long+"b", 1))
		if shared := cache.PrefixBytes(a[:cache.SharedHashes(a, b)]); shared != 2048 || cache.PrefixBytes(a) < 2501 {
			t.Errorf("%s: %d of %d bytes shared, want 2048", f.Path, shared, cache.PrefixBytes(a))
		}
	}
}

func TestARequestCanAskToStayOffTheDisk(t *testing.T) {
	for retention, want := range map[string]bool{"in_memory": true, "in-memory": true, "24h": false} {
		if r, _ := Chat.Parse([]byte(`{"prompt_cache_retention":"`+retention+`"}`), ""); r.NoStore != want {
			t.Errorf("%s: NoStore is %v", retention, r.NoStore)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(plainChat)
	f.Add(`{"prompt":[[1],{"multimodal_data":["a"]}],"input_extra":[{"text":"a"}],"n":2,"response_fields":["stop"]}`)
	f.Add(`{"stream":true,"stream_options":{"a":1},"prompt":[1,2],"input":"x","system":[{"type":"text"}],"tools":[{}]} `)
	f.Fuzz(func(t *testing.T, body string) {
		for _, format := range Formats {
			r, err := format.Parse([]byte(body), "")
			if err != nil {
				if json.Valid([]byte(body)) && gjson.Parse(body).IsObject() && len(body) < MaxDepth {
					t.Fatalf("a JSON object was refused: %v", err)
				}
				continue
			}
			if !slices.IsSortedFunc(r.Hashes, func(a, b cache.PrefixHash) int { return a.Bytes - b.Bytes }) {
				t.Fatalf("the cuts go backwards: %v", r.Hashes)
			}
			if json.Valid(r.Body) && !json.Valid(r.AskCounts(r.Body)) {
				t.Fatalf("asking for counts broke the body: %s", r.AskCounts(r.Body))
			}
			if r.LacksUsage() && json.Valid(r.Body) && !json.Valid(r.AskUsage(r.Body)) {
				t.Fatalf("asking for usage broke the body: %s", r.AskUsage(r.Body))
			}
		}
	})
}

func FuzzHashFollowsTheTextAndNotItsSpelling(f *testing.F) {
	f.Add("é <a>\n", "é <b>\n")
	f.Add(strings.Repeat("x", 1024), strings.Repeat("x", 1025))
	f.Fuzz(func(t *testing.T, text, other string) {
		if !utf8.ValidString(text) || !utf8.ValidString(other) {
			return
		}
		chat := func(quoted []byte) []cache.PrefixHash {
			return cutsOf(t, Chat, `{"messages":[{"role":"user","content":`+string(quoted)+`}]}`)
		}
		quoted, _ := json.Marshal(text)
		otherQuoted, _ := json.Marshal(other)
		escaped := []byte{'"'}
		for _, unit := range utf16.Encode([]rune(text)) {
			escaped = fmt.Appendf(escaped, `\u%04X`, unit)
		}
		cuts, otherCuts := chat(quoted), chat(otherQuoted)
		if !slices.Equal(cuts, chat(append(escaped, '"'))) || cache.PrefixBytes(cuts) != len(text) {
			t.Fatal("the cuts depend on the escapes")
		}
		if same := cuts[len(cuts)-1].Key == otherCuts[len(otherCuts)-1].Key; same != (text == other) {
			t.Fatalf("the last cuts are equal: %v", same)
		}
	})
}
