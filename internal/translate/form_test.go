package translate

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
	"pgregory.net/rapid"
)

func lacking(features ...Feature) Options {
	return Options{Lacks: func(f Feature) bool { return slices.Contains(features, f) }}
}

func said(role, words string) string { return fmt.Sprintf(`{"role":%q,"content":%q}`, role, words) }

func called(id string) string {
	return fmt.Sprintf(`{"type":"function_call","call_id":%q,"name":"f","arguments":"{}"}`, id)
}

func returned(id, words string) string {
	return fmt.Sprintf(`{"type":"function_call_output","call_id":%q,"output":%q}`, id, words)
}

func input(items ...string) []byte { return []byte(`{"input":[` + strings.Join(items, ",") + `]}`) }

// outline writes a chat as "user Go|assistant(a,b)|tool A".
func outline(chat []byte) string {
	var all []string
	for _, m := range gjson.GetBytes(chat, "messages").Array() {
		line := m.Get("role").Str
		if ids := m.Get("tool_calls.#.id"); ids.Exists() {
			line += strings.NewReplacer(`"`, "", "[", "(", "]", ")").Replace(ids.Raw)
		}
		all = append(all, strings.TrimSpace(line+" "+strings.ReplaceAll(m.Get("content").String(), "\n\n", "+")))
	}
	return strings.Join(all, "|")
}

func TestAConversationTakesTheFormThatTheServerNeeds(t *testing.T) {
	ask := said("user", "Go")
	for name, c := range map[string]struct {
		lacks       Feature
		items       []string
		plain, want string
	}{
		"a reminder":      {"", []string{ask, called("a"), returned("a", "A"), said("developer", "R")}, "user Go|assistant(a)|tool A+R", ""},
		"a tagged one":    {"", []string{ask, called("a"), returned("a", "A"), said("user", "<system-reminder>")}, "user Go|assistant(a)|tool A+<system-reminder>", ""},
		"a stray result":  {"", []string{ask, returned("a", "A")}, "user Go+" + strayResult + "+A", ""},
		"a call given up": {"", []string{ask, called("a"), ask}, "user Go|assistant(a)|tool " + missingResult + "|user Go", ""},
		"the user's words": {userAfterResult, []string{ask, called("a"), returned("a", "A"), said("user", "Stop"), said("developer", "R")},
			"user Go|assistant(a)|tool A|user Stop+R", "user Go|assistant(a)|tool A|assistant ...|user Stop+R"},
		"two calls": {parallelCalls, []string{ask, called("a"), called("b"), returned("b", "B"), returned("a", "A"), said("developer", "R")},
			"user Go|assistant(a,b)|tool A|tool B+R", "user Go|assistant(a)|tool A|assistant(b)|tool B+R"},
		"ids": {anyCallID, []string{ask, called("Abc456789"), called("a"), returned("Abc456789", "A"), returned("a", "B")},
			"user Go|assistant(Abc456789,a)|tool A|tool B", "user Go|assistant(Abc456789,ca978112c)|tool A|tool B"},
		"a greeting":      {assistantFirst, []string{said("assistant", "Hi"), ask}, "assistant Hi|user Go", "user ...|assistant Hi|user Go"},
		"no user":         {noUser, []string{said("system", "S")}, "system S", "system S|user ..."},
		"an empty reply":  {emptyAssistant, []string{ask, said("assistant", ""), ask}, "user Go|assistant|user Go", "user Go|assistant ...|user Go"},
		"a system prompt": {systemMessage, []string{said("system", "S"), ask}, "system S|user Go", "user S+Go"},
		"a system message in a loop": {systemInLoop, []string{`{"type":"additional_tools","tools":[{"type":"function","name":"f"}]}`, said("system", "S"), ask},
			"system S|user Go", "user S+Go"},
	} {
		plain, err := Responses(input(c.items...), Options{}, Stored{})
		must(t, err)
		if got := outline(plain.Body); got != c.plain || c.lacks != "" && !slices.Contains(plain.Uses, c.lacks) {
			t.Errorf("%s: got %q, which uses %q", name, got, plain.Uses)
		}
		if c.lacks == "" {
			continue
		}
		fitted, err := Responses(input(c.items...), lacking(c.lacks), Stored{})
		must(t, err)
		if got := outline(fitted.Body); got != c.want || slices.Contains(fitted.Uses, c.lacks) {
			t.Errorf("%s without %s: got %q, which uses %q", name, c.lacks, got, fitted.Uses)
		}
		if control, trial := plain.Probe(c.lacks); !json.Valid(control) || !json.Valid(trial) || string(control) == string(trial) {
			t.Errorf("%s: the probe is %s and %s", name, control, trial)
		}
	}
}

func TestTextJoinsTheReasoningWhereATemplateTakesOnlyOneBeforeACall(t *testing.T) {
	body := input(said("user", "Go"), `{"type":"reasoning","content":[{"text":"T"}]}`, said("assistant", "W"), called("a"), returned("a", "A"))
	chat, err := Responses(body, lacking(textAndThought), Stored{})
	must(t, err)
	sameJSON(t, gjson.GetBytes(chat.Body, "messages.1.[content,reasoning_content]").Raw, `["","T\n\nW"]`)
	if _, trial := chat.Probe(textAndThought); gjson.GetBytes(trial, "messages.1.[content,reasoning_content]").Raw != `["Hello.","Hm."]` {
		t.Errorf("the probe is %s", trial)
	}
}

func TestAnInterruptionBesideAResultStaysTheUsers(t *testing.T) {
	chat, err := messagesToChat([]byte(`{"messages":[{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"f"}]},{"role":"user","content":[
		{"type":"tool_result","tool_use_id":"a","content":"A"},{"type":"text","text":"[Request interrupted by user]"},{"type":"text","text":"Stop"}]}]}`), Options{})
	must(t, err)
	if got := outline(chat); got != "assistant(a)|tool A|user [Request interrupted by user]+Stop" {
		t.Errorf("got %q", got)
	}
}

func TestAReminderIsKnownHoweverItsClientWritesIt(t *testing.T) {
	for _, reminder := range []string{`<system-reminder>R`, `\u003csystem-reminder\u003eR`, `\n<system-reminder>` + strings.Repeat(`\u00e9\"`, 99)} {
		chat, err := responsesToChat(input(said("user", "Go"), called("a"), returned("a", "A"), `{"role":"user","content":"`+reminder+`"}`), Options{})
		must(t, err)
		if got := outline(chat); !strings.HasPrefix(got, "user Go|assistant(a)|tool A+") {
			t.Errorf("got %q", got)
		}
	}
}

func TestAHostedSearchForToolsInTheHistoryLeavesItsTools(t *testing.T) {
	chat, err := Responses(input(said("user", "Go"), `{"type":"tool_search_call","execution":"server","call_id":null,"arguments":{}}`,
		`{"type":"tool_search_output","execution":"server","call_id":null,"tools":[{"type":"function","name":"f"},{"type":"mcp"}]}`,
		called("a"), returned("a", "A")), Options{}, Stored{})
	must(t, err)
	if got := gjson.GetBytes(chat.Body, "[tools.#.function.name,messages.#.role]").Raw; got != `[["f"],["user","assistant","tool"]]` || chat.LeftOut != 2 {
		t.Errorf("%d left out of %s", chat.LeftOut, chat.Body)
	}
}

func TestAnotherAgentsMessageIsGivenAsTheUsers(t *testing.T) {
	chat, err := responsesToChat(input(`{"type":"agent_message","author":"/root","recipient":"/root/a","content":[{"type":"input_text","text":"Task:"},
		{"type":"encrypted_content","encrypted_content":"Read"},{"type":"encrypted_content","encrypted_content":"gAAAAABx"}]}`), Options{})
	must(t, err)
	if got := outline(chat); !strings.HasPrefix(got, "user Task:+Read+[Left out") {
		t.Errorf("got %q", got)
	}
}

func TestAnyConversationMeetsTheStrictestRulesAndLosesNoText(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var items, words []string
		for i := range rapid.IntRange(1, 12).Draw(t, "items") {
			word, id := fmt.Sprintf("<%d>", i), rapid.SampledFrom([]string{"a", "b", "c"}).Draw(t, "id")
			item := rapid.SampledFrom([]string{
				said("user", word), said("developer", word), said("assistant", word), said("assistant", ""), called(id), called(id), returned(id, word), returned(id, word),
			}).Draw(t, "item")
			if items = append(items, item); strings.Contains(item, word) {
				words = append(words, word)
			}
		}
		chat, err := responsesToChat(input(append(items, said("user", "End"))...), Options{Lacks: func(Feature) bool { return true }})
		if err != nil {
			t.Fatal(err)
		}
		usersTurn, owed := true, 0
		for i, m := range gjson.GetBytes(chat, "messages").Array() {
			role, calls := m.Get("role").Str, m.Get("tool_calls").Array()
			ok := owed == 0
			switch {
			case role == "system":
				ok = i == 0
			case role == "tool":
				ok, owed = i > 0 && len(m.Get("tool_call_id").Str) == 9, 0
			case len(calls) > 0:
				ok, owed = ok && !usersTurn && len(calls) == 1 && len(calls[0].Get("id").Str) == 9, 1
			default:
				ok, usersTurn = ok && usersTurn == (role == "user") && m.Get("content").Str != "", !usersTurn
			}
			if !ok {
				t.Fatalf("message %d breaks a rule: %s", i, outline(chat))
			}
		}
		if lost := slices.IndexFunc(words, func(word string) bool { return !strings.Contains(string(chat), word) }); lost >= 0 {
			t.Fatalf("%s is not in %s", words[lost], outline(chat))
		}
	})
}

func TestWhatTheModelCannotBeGivenIsRefusedWhenNewAndANoteAfterwards(t *testing.T) {
	const later = `,{"role":"assistant","content":"A"},{"role":"user","content":"U"}`
	inUser := func(part string) string { return `{"role":"user","content":[` + part + `]}` }
	for _, c := range []struct{ api, entry, field, note string }{
		{"messages", inUser(`{"type":"document","title":"a.pdf","source":{"type":"base64"}}`), "messages[0].content[0].source", `the file "a.pdf"`},
		{"messages", inUser(`{"type":"image","source":{"type":"url","url":"u"}}`), "messages[0].content[0].source", "an image"},
		{"messages", inUser(`{"type":"image","source":{"type":"file"}}`), "messages[0].content[0].source", "an uploaded image"},
		{"messages", inUser(`{"type":"tool_result","tool_use_id":"a","content":[{"type":"document","source":{}}]}`), "", "a file"},
		{"messages", `{"role":"assistant","content":[{"type":"web_search_tool_result"}]}`, "messages[0].content[0].type", "web_search_tool_result"},
		{"responses", inUser(`{"type":"input_file","filename":"a.pdf"}`), "input[0].content[0].type", `the file "a.pdf"`},
		{"responses", `{"type":"function_call_output","call_id":"a","output":[{"type":"input_image","image_url":"u"}]}`, "", "an image"},
		{"responses", `{"type":"web_search_call"}`, "input[0].type", "web_search_call"},
		{"responses", `{"type":"compaction","encrypted_content":"x"}`, "", "summary"},
		{"responses", `{"type":"item_reference","id":"msg_1"}`, "input[0].id", "no longer kept"},
	} {
		translate := func(entries string) (*Chat, error) {
			if c.api == "messages" {
				return Messages([]byte(`{"messages":[`+entries+"]}"), lacking(images))
			}
			return Responses(input(entries), lacking(images), Stored{})
		}
		_, err := translate(c.entry)
		if refusal, ok := errors.AsType[*FieldError](err); ok != (c.field != "") || ok && refusal.Field != c.field {
			t.Errorf("%s as the newest: got %v, want a refusal of %q", c.entry, err, c.field)
		}
		chat, err := translate(c.entry + later)
		must(t, err)
		if chat.LeftOut != 1 || !strings.Contains(outline(chat.Body), c.note) {
			t.Errorf("%s in the history: %d left out of %s", c.entry, chat.LeftOut, outline(chat.Body))
		}
	}
}

func FuzzResolve(f *testing.F) {
	f.Add([]byte(` {"input":[{"type":"item_reference","id":"msg_rkA_0"},{"id":"msg_rkA_0"},{"id":"msg_rkB_0"}]}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		resolved, _ := Resolve(body, 1<<20, func(string) []byte { return []byte(`{"output":[{"id":"msg_rkA_0","role":"assistant"}]}`) })
		if resolved != nil && (!json.Valid(resolved) || !strings.Contains(string(resolved), `"role":"assistant"`)) {
			t.Fatalf("got %s", resolved)
		}
	})
}

// A probe holds the client's names for its model and its effort, and its images.
func FuzzProbes(f *testing.F) {
	f.Add(sample(f, "messages"))
	f.Add(sample(f, "responses"))
	f.Fuzz(func(t *testing.T, body []byte) {
		messages, _ := Messages(body, extended) // what is refused has no probes
		responses, _ := Responses(body, extended, Stored{})
		for _, chat := range []*Chat{messages, responses} {
			if chat == nil {
				continue
			}
			for _, feature := range chat.Uses {
				if control, trial := chat.Probe(feature); !json.Valid(control) || !json.Valid(trial) {
					t.Fatalf("the probe for %q is %s and %s", feature, control, trial)
				}
			}
		}
	})
}
