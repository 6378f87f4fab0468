package wire_test

import (
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/proxy/wire"
)

func TestProjectTextMovesToTheFirstUserMessage(t *testing.T) {
	const (
		memory = `# Memory\n\nYou have a persistent file-based memory at /p.\n\n## How\nWrite \"it\".`
		roots  = `The writable roots are /tmp, /p.`
		env    = `Here is some useful information about the environment you are running in:\n<env>\n/p\n</env>\n# Rules\nTabs.`
	)
	reminder := func(kind, text string) string {
		return `{"type":"` + kind + `","text":"<system-reminder>\n` + text + `\n</system-reminder>\n"}`
	}
	for _, c := range []struct{ name, path, body, want string }{
		{
			"Claude Code", "/v1/messages",
			`{"messages":[{"role":"user","content":[{"type":"text","text":"hi"}]},{"role":"user","content":"b"}],"system":[{"type":"text","text":"a\n` + memory + `\n\n# Next\nb","x":1.0}]}`,
			`{"messages":[{"role":"user","content":[` + reminder("text", memory) + `,{"type":"text","text":"hi"}]},{"role":"user","content":"b"}],"system":[{"type":"text","text":"a\n\n# Next\nb","x":1.0}]}`,
		},
		{
			"Codex, whose later messages stay", "/v1/responses",
			`{"input":[{"role":"developer","content":[{"text":"a\n ` + roots + `\nb"}]},{"role":"user","content":"hi"},{"role":"developer","content":"a\n ` + roots + `\nb"}]}`,
			`{"input":[{"role":"developer","content":[{"text":"a\nb"}]},{"role":"user","content":[` + reminder("input_text", roots) + `,{"type":"input_text","text":"hi"}]},{"role":"developer","content":"a\n ` + roots + `\nb"}]}`,
		},
		{
			"opencode, when counting", "/v1/messages/count_tokens",
			`{"system":"a\n` + env + `","messages":[{"role":"user","content":"hi"}]}`,
			`{"system":"a\n","messages":[{"role":"user","content":[` + reminder("text", env) + `,{"type":"text","text":"hi"}]}]}`,
		},
		{"nothing to move", "/v1/messages", `{"system":"a","messages":[{"role":"user","content":"a\n` + env + `"}]}`, ""},
		{"no message", "/v1/messages", `{"system":"a\n` + env + `","messages":[]}`, ""},
		{"the assistant begins", "/v1/messages", `{"system":"a\n` + env + `","messages":[{"role":"assistant","content":"b"}]}`, ""},
		{"no content", "/v1/messages", `{"system":"a\n` + env + `","messages":[{"role":"user"},7]}`, ""},
		{"input as a string", "/v1/responses", `{"instructions":"a\n` + env + `","input":"hi"}`, ""},
		{"another API", "/v1/chat/completions", `{"messages":[{"role":"system","content":"a\n` + env + `"},{"role":"user","content":"hi"}]}`, ""},
		{"broken JSON", "/v1/messages", `{"system":"a\n` + env, ""},
	} {
		if c.want == "" {
			c.want = c.body
		}
		moved := wire.MoveProjectText(c.path, []byte(c.body))
		if got := strings.NewReplacer(`\u003c`, "<", `\u003e`, ">").Replace(string(moved)); got != c.want || gjson.Valid(c.body) != gjson.Valid(got) {
			t.Errorf("%s:\n got %s\nwant %s", c.name, got, c.want)
		}
		if again := wire.MoveProjectText(c.path, moved); string(again) != string(moved) {
			t.Errorf("%s: a second time gave %s", c.name, again)
		}
	}
}
