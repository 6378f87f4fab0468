//go:build e2e

package translate

import (
	"bytes"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
)

// tellingTemplate raises an error that spells out what it was given, if the request asks for that.
const tellingTemplate = `{%- set given = {"tools": tools | default([]), "effort": reasoning_effort | default(""), "messages": messages} | tojson -%}
{%- if mood is defined %}{{ raise_exception("GIVEN" + mood + given) }}{% endif -%}
{%- for t in tools | default([]) %}{{ t.function.name }}{% endfor -%}
{%- for m in messages %}{{ m.role }}{{ m.content }}{{ m.reasoning_content | default("") }}{{ m.tool_call_id | default("") }}
{%- for c in m.tool_calls | default([]) %}{{ c.id }}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}{% endfor -%}`

func TestOneGenerationGivesTheTemplateWhatLlamaCppsOwnConversionDoes(t *testing.T) {
	t.Run("current", func(t *testing.T) { matchGeneration(t, enginetest.LlamaCpp) })
	t.Run("older", func(t *testing.T) { matchGeneration(t, enginetest.OlderLlamaCpp) })
}

func matchGeneration(t *testing.T, build func(testing.TB, string, ...string) backend.Config) {
	template := filepath.Join(t.TempDir(), "telling.jinja")
	must(t, os.WriteFile(template, []byte(tellingTemplate), 0o600))
	config := build(t, "dense-a.gguf", "--jinja", "--chat-template-file", template)
	engine, err := process.Start(process.Spec{Command: config.Command})
	must(t, err)
	defer engine.Kill()
	post := func(path string, body []byte) string {
		for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
			resp, err := http.Post(config.URL+path, "application/json", bytes.NewReader(body))
			if err != nil {
				continue
			}
			reply, _ := io.ReadAll(resp.Body)
			resp.Body.Close()
			if resp.StatusCode != http.StatusServiceUnavailable {
				message := gjson.GetBytes(reply, "error.message").Str
				return message[max(strings.LastIndex(message, "GIVEN"), 0):]
			}
		}
		t.Fatal("the engine did not start")
		return ""
	}

	// A text-only model refuses an image, so the refusal shows whether one was kept.
	withImage, err := sjson.SetRawBytes(sample(t, "messages"), "messages.3.content.1.content.-1",
		[]byte(`{"type":"image","source":{"type":"base64","media_type":"image/png","data":"AAAA"}}`))
	must(t, err)
	matching := slices.Clone(LlamaCppGenerations)
	for _, c := range []struct {
		path   string
		body   []byte
		toChat func([]byte, Options) ([]byte, error)
		shows  string
	}{
		{"/v1/messages", sample(t, "messages"), MessagesToChat, "cch=fffff"},
		{"/v1/responses", sample(t, "responses"), ResponsesToChat, "No such file."},
		{"/v1/messages", withImage, MessagesToChat, ""},
	} {
		want := post(c.path, c.body)
		if want == "" || !strings.Contains(want, c.shows) {
			t.Fatalf("%s did not tell what its template was given: %s", c.path, want)
		}
		matching = slices.DeleteFunc(matching, func(o Options) bool {
			chat, err := c.toChat(c.body, o)
			must(t, err)
			got := post("/v1/chat/completions", chat)
			if got != want {
				t.Logf("%s with %+v:\n got %s\nwant %s", c.path, o, got, want)
			}
			return got != want
		})
	}
	if t.Logf("matching: %+v", matching); len(matching) == 0 {
		t.Error("no generation matches this build")
	}
}
