//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/cache"
	"rekindle/proxy/stats"
)

// engineTokens has llama.cpp itself render and tokenize a chat.
func engineTokens(t *testing.T, url string, messages transcript) (tokens []int32) {
	t.Helper()
	engine := backend.NewClient(url, "")
	defer engine.Close()
	post := func(path string, body fields, field string) gjson.Result {
		encoded, _ := json.Marshal(body)
		reply, err := engine.Post(t.Context(), path, encoded)
		must(t, err)
		return gjson.GetBytes(reply, field)
	}
	text := post("/apply-template", fields{"messages": messages}, "prompt").Str
	must(t, json.Unmarshal([]byte(post("/tokenize", fields{"content": text, "add_special": true}, "tokens").Raw), &tokens))
	return tokens
}

// An agent works with two models through three crashes. The truth is worked out from the engine's own tokens and counts.
func TestPrefilledTwiceAgreesWithTheEnginesTokens(t *testing.T) {
	for _, persist := range []bool{true, false} {
		t.Run(fmt.Sprint("persist=", persist), func(t *testing.T) {
			options := rig.Options{NoPersist: !persist}
			models := []string{"a", "b"}
			for _, name := range models {
				config := enginetest.LlamaCpp(t, "dense-"+name+".gguf")
				config.Models = map[string]string{name: name}
				options.Backends = append(options.Backends, config)
			}
			r := start(t, options)
			sent, truth := map[string][][]int32{}, 0
			ask := func(engine int, chat transcript) {
				model, tokens := models[engine], engineTokens(t, r.Backends[engine].URL, chat)
				got, shared := streamAs(t, r, "", model, chat), 0
				for _, earlier := range sent[model] {
					shared = max(shared, cache.SharedTokens(earlier, tokens))
				}
				sent[model] = append(sent[model], tokens)
				twice := max(0, min(shared, len(tokens)-1)-got.CachedTokens)
				truth += twice
				t.Logf("%s: %d tokens, %d cached, %d twice, and %d by the proxy", model, got.PromptTokens, got.CachedTokens, twice, got.PrefilledTwice)
			}
			system := transcript{}.with("system", tinyText(1, 900))
			chat := system.with("user", tinyText(2, 60))
			for round := range uint64(4) {
				if round > 0 {
					crash(t, r)
				}
				awaitEveryBackend(t, r)
				if round == 2 { // a new session, under the same instructions
					chat = system.with("user", tinyText(3, 200))
				}
				for turn := range uint64(2) {
					chat = chat.with("assistant", tinyText(10+2*round+turn, 20)).with("user", tinyText(30+2*round+turn, 90))
					ask(0, chat)
				}
				ask(1, userSays(tinyText(4, 300)))
			}

			reuse := allStats(t, r).Reuse
			t.Logf("%+v; the truth is %d", reuse, truth)
			if off := int(reuse.PrefilledTwice) - truth; 200*max(off, -off) > int(reuse.PromptTokens) {
				t.Errorf("%d tokens are said to be prefilled twice, but %d were", reuse.PrefilledTwice, truth)
			}
			if persist && 100*reuse.PrefilledTwice >= reuse.PromptTokens {
				t.Errorf("with the store, %+v", reuse)
			}
			if !persist && (4*reuse.PrefilledTwice < reuse.PromptTokens || reuse.ByReason[0].Cause != stats.Restarted) {
				t.Errorf("without the store, %+v", reuse)
			}
			t.Log(wantOutput(t, fmt.Sprintf("Prefilled twice: %d of %d", reuse.PrefilledTwice, reuse.PromptTokens), "stats", "--url", r.URL))
		})
	}
}

func TestADateThatLlamaCppsTemplatePrintsIsNotBlamedOnItsRestart(t *testing.T) {
	template := filepath.Join(t.TempDir(), "dated.jinja")
	must(t, os.WriteFile(template, []byte(`Today is {{ strftime_now('%d') }}.
{%- for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant`), 0o600))
	// These two zones never have the same date.
	r := start(t, rig.Options{
		Env: []string{"TZ=WEST+12"}, Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf", "--jinja", "--chat-template-file", template)},
	})
	streamAs(t, r, "", "m", underSystem(tinyText(1, 600)))
	crash(t, r, func() { r.Env = []string{"TZ=EAST-14"} })
	got := streamAs(t, r, "", "m", underSystem(tinyText(1, 600)))
	if got.Miss == nil || got.Miss.Summary != "diverged in the chat template" || got.PrefilledTwice != 0 {
		t.Errorf("got %+v with %+v", got, got.Miss)
	}
}
