//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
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
	"rekindle/bench/rig"
)

// thinking has a template open each reply with a thought that the history does not repeat, as a thinking model's does.
var thinking = fields{"chat_template_kwargs": fields{"opens_thought": true}, "ignore_eos": true}

// teachThinking lets the template in a model's folder heed that option.
func teachThinking(t testing.TB, folder string) {
	const thought = "{% if add_generation_prompt and opens_thought %}Thought: none\n{% endif %}"
	path := filepath.Join(folder, "chat_template.jinja")
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		path = filepath.Join(folder, "tokenizer_config.json")
		text, err = os.ReadFile(path)
		must(t, err)
		text, err = sjson.SetBytes(text, "chat_template", gjson.GetBytes(text, "chat_template").Str+thought)
	} else {
		text = append(text, thought...)
	}
	must(t, err)
	must(t, os.WriteFile(path, text, 0o600))
}

func startThinkingLlamaCpp(t testing.TB, engine func(testing.TB, string, ...string) backend.Config, model string, flags ...string) pluginRig {
	flags = append(flags, "-fa", "off", "--skip-chat-parsing", "--chat-template-file", enginetest.Model(t, "thinking-template.jinja"))
	return pluginRig{start(t, rig.Options{Backends: []backend.Config{engine(t, model, flags...)}}), "tiny"}
}

func (p pluginRig) nextTurnFigure(t testing.TB, name string) int {
	return int(gjson.GetBytes(p.stats(t).Raw, "next_turn."+name).Int())
}

// roundsCoarsely reports whether the engine's reply depends on how a prompt was cut into batches, on the bare engine too.
func (p pluginRig) roundsCoarsely() bool { return slices.Contains(p.Backends[0].Command, "bfloat16") }

// withOdds returns the fields that a request needs for wantAlike.
func (p pluginRig) withOdds() fields {
	if p.roundsCoarsely() {
		return fields{"logprobs": true, "top_logprobs": 20}
	}
	return nil
}

// coarseRounding bounds what rounding to bfloat16 does to a logprob. On the tiny Qwen3.5 that is
// about 0.0004, and the KV of another answer moves one by 0.16.
const coarseRounding = 0.02

// oddsApart is the furthest that two replies' odds of a likely token are apart, up to where they choose another token.
func oddsApart(a, b pluginReply) float64 {
	if len(a.choices) == 0 || len(b.choices) == 0 {
		return math.Inf(1)
	}
	var furthest float64
	for i := range min(len(a.choices), len(b.choices)) {
		theirs := map[string]float64{}
		for _, token := range b.choices[i].Get("top_logprobs").Array() {
			theirs[token.Get("token").Str] = token.Get("logprob").Num
		}
		for _, token := range a.choices[i].Get("top_logprobs").Array()[:5] {
			odds, likely := theirs[token.Get("token").Str]
			if !likely {
				return math.Inf(1)
			}
			furthest = max(furthest, math.Abs(odds-token.Get("logprob").Num))
		}
		if a.choices[i].Get("token").Str != b.choices[i].Get("token").Str {
			break
		}
	}
	return furthest
}

// wantAlike wants the same reply. Where rounding can tip a near tie between two tokens, it wants the same odds.
func (p pluginRig) wantAlike(t *testing.T, got, want pluginReply) {
	t.Helper()
	if !p.roundsCoarsely() {
		got.sameAs(t, want)
	} else if apart := oddsApart(got, want); apart > coarseRounding {
		t.Errorf("the reply is %q, want %q; their logprobs are %.3f apart", got.text, want.text, apart)
	}
}

// hasNoColdReference reports whether this is LFM2 on vLLM's CPU build. There the bare engine's own memory hit
// is further from its cold reply than rounding explains: their logprobs are more than 2 apart.
func (p pluginRig) hasNoColdReference() bool {
	config, _ := os.ReadFile(filepath.Join(p.model, "config.json")) // a GGUF file has none
	return p.roundsCoarsely() && strings.Contains(string(config), `"lfm2"`)
}

// wantRightReply compares with a reply that is computed from nothing, or else with the one from the stored KV.
func (p pluginRig) wantRightReply(t *testing.T, got pluginReply, body fields) {
	t.Helper()
	if !p.hasNoColdReference() {
		p.wantAlike(t, got, p.unshared(t, body))
		return
	}
	must(t, p.Forget(t.Context()))
	p.wantFromDisk(t, survivor{body: with(body, unsaved), memory: got})
}

// newMessage is a question of 20 tokens, with all that the tiny models' templates put around it.
const newMessage = 20 + 48

// proveNextTurn takes the engine's block, in tokens. Its answers must be longer than that.
func proveNextTurn(t *testing.T, p pluginRig, block int, more ...fields) {
	opening := func(seed uint64) fields {
		return with(p.conversation(tinyTokens(seed, 300), "hi", thinking, fields{"max_tokens": 2*block + 72}), more...)
	}
	after := func(body fields, reply pluginReply) fields {
		return with(followUp(body, reply.text, tinyTokens(71, 20)), fields{"max_tokens": 8}, p.withOdds())
	}
	wantPrefilled := func(t *testing.T, got pluginReply) {
		t.Helper()
		if computed := got.prompt - got.cached; computed > newMessage+block {
			t.Errorf("%d of %d tokens were computed, want no more than the new message and a block", computed, got.prompt)
		}
	}
	t.Run("a next turn computes only its new message, from memory or disk", func(t *testing.T) {
		requests, used := len(p.stats(t).Recent), p.nextTurnFigure(t, "used_tokens")
		next := after(opening(70), p.chat(t, opening(70)))
		if now := len(p.stats(t).Recent); now > requests+1 {
			t.Errorf("%d requests were recorded for one", now-requests)
		}
		must(t, p.Forget(t.Context()))
		fromDisk := p.chat(t, next)
		wantPrefilled(t, fromDisk)
		p.wantRightReply(t, fromDisk, next)
		if p.roundsCoarsely() {
			otherAnswer := after(opening(70), pluginReply{text: tinyTokens(75, 2*block+72)})
			apart := oddsApart(fromDisk, p.unshared(t, otherAnswer))
			if apart <= coarseRounding {
				t.Errorf("the KV of another answer would pass for rounding: the logprobs are %.3f apart", apart)
			}
		}
		if used = p.nextTurnFigure(t, "used_tokens") - used; used < block {
			t.Errorf("/stats counts %d tokens as used", used)
		}
	})
	t.Run("a next turn that may not be stored is computed in memory", func(t *testing.T) {
		written, body := p.stats(t).Cache.BytesWritten, with(opening(72), unsaved)
		wantPrefilled(t, p.chat(t, after(body, p.chat(t, body))))
		if now := p.stats(t).Cache.BytesWritten; now != written {
			t.Errorf("%d bytes were written", now-written)
		}
	})
	t.Run("requests that interrupt it are answered, and it goes on after them", func(t *testing.T) {
		body, other := opening(73), p.conversation(tinyTokens(74, 100), "hi", p.withOdds())
		want := p.chat(t, other)
		first, err := postForReply(p.URL+"/v1/chat/completions", body, nil)
		must(t, err)
		for _, pause := range []int{105, 115, 130} { // the work begins after 100 ms without a request
			time.Sleep(time.Duration(pause) * time.Millisecond)
			got, err := postForReply(p.URL+"/v1/chat/completions", other, nil)
			must(t, err)
			p.wantAlike(t, got, want)
		}
		must(t, p.Settle(t.Context()))
		got := p.chat(t, after(body, first))
		wantPrefilled(t, got)
		p.wantRightReply(t, got, after(body, first))
	})
}

func TestLlamaCppComputesTheNextTurnWhileItIsIdle(t *testing.T) {
	for _, setup := range []string{"dense-a.gguf", "hybrid.gguf", "sliding.gguf -np 1", "older hybrid.gguf -np 1"} {
		t.Run(setup, func(t *testing.T) {
			engine, words := enginetest.LlamaCpp, strings.Fields(setup)
			if words[0] == "older" {
				engine, words = enginetest.OlderLlamaCpp, words[1:]
			}
			p := startThinkingLlamaCpp(t, engine, words[0], words[1:]...)
			proveNextTurn(t, p, 64)
			proveWarm(t, p, 64)
			wantNoCacheTrouble(t, p.Rig)
		})
	}
}

func TestTheNextTurnFollowsWhatEachClientDoesWithReasoning(t *testing.T) {
	// The grammar makes the tiny model think, and the engine takes the thought out of the answer.
	const grammar = `root ::= "<think>" word{60} "</think>" word{100}` + "\n" + `word ::= " " [a-z] [a-z]`
	template := filepath.Join(t.TempDir(), "template.jinja")
	must(t, os.WriteFile(template, []byte(`{% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}`+
		`{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>{{ '\n' }}{% endfor %}`+
		`{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}`), 0o600))
	r := startLlamaCpp(t, "dense-a.gguf", "--chat-template-file", template)
	for seed, returns := range []bool{false, true} {
		messages := []object{{"role": "user", "content": tinyText(uint64(seed), 200)}}
		for turn := range 3 {
			reply := post(t, r.URL, "/v1/chat/completions", object{"model": fmt.Sprint(returns), "messages": messages, "grammar": grammar, "max_tokens": 600})
			must(t, r.Settle(t.Context()))
			answer := object{"role": "assistant", "content": textOf(reply)}
			thought := reply.Get("choices.0.message.reasoning_content").Str
			if thought == "" {
				t.Fatalf("the reply has no reasoning: %s", reply.Raw)
			}
			if returns {
				answer["reasoning_content"] = thought
			}
			// A client that returns reasoning shows that with its second turn.
			if computed := int(reply.Get("usage.prompt_tokens").Int()) - cachedOf(reply); computed > newMessage && (turn == 2 || turn == 1 && !returns) {
				t.Errorf("returns reasoning: %v; turn %d computed %d tokens", returns, turn, computed)
			}
			messages = append(messages, answer, object{"role": "user", "content": tinyText(9, 20)})
		}
	}
}

func TestTheNextTurnIsComputedOnEveryAPI(t *testing.T) {
	p := startThinkingLlamaCpp(t, enginetest.LlamaCpp, "dense-a.gguf")
	proveNextTurnOnOtherAPIs(t, p)
}

func proveNextTurnOnOtherAPIs(t *testing.T, p pluginRig) {
	for seed, api := range []struct{ path, history, limit string }{{"/v1/messages", "messages", "max_tokens"}, {"/v1/responses", "input", "max_output_tokens"}} {
		history := []fields{{"role": "user", "content": tinyTokens(uint64(80+seed), 200)}}
		body := with(thinking, fields{"model": p.model, "temperature": 0, api.history: history, api.limit: 200})
		first := p.send(t, api.path, body)
		body[api.history] = append(history, fields{"type": "message", "role": "assistant", "content": first.text}, fields{"role": "user", "content": "more"})
		body[api.limit] = 8
		if got := p.send(t, api.path, body).record; got.PromptTokens-got.CachedTokens > newMessage {
			t.Errorf("%s: got %+v, want only the new message computed", api.path, got)
		}
	}
}

func TestNothingIsComputedAheadWhereTheHistoryMatchesOrItIsTurnedOff(t *testing.T) {
	off := rig.Options{
		Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf", "--skip-chat-parsing", "--chat-template-file", enginetest.Model(t, "thinking-template.jinja"))},
		Settings: map[string]any{"cache": map[string]any{"prefill_next_turn": false}},
	}
	matching := rig.Options{Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf")}}
	for name, options := range map[string]rig.Options{"off": off, "matching": matching} {
		t.Run(name, func(t *testing.T) {
			p := pluginRig{start(t, options), "tiny"}
			body := p.conversation(tinyTokens(1, 100), "hi", fields{"max_tokens": 200, "ignore_eos": true})
			got := p.chat(t, followUp(body, p.chat(t, body).text, "more"))
			if again := got.prompt-got.cached >= 200; again != (name == "off") || p.nextTurnFigure(t, "tokens") != 0 {
				t.Errorf("got %+v, and %d tokens computed ahead", got.record, p.nextTurnFigure(t, "tokens"))
			}
		})
	}
}

func TestANextTurnDoesNotDisplaceAConversationThatIsOnlyInMemory(t *testing.T) {
	p := startThinkingLlamaCpp(t, enginetest.LlamaCpp, "dense-a.gguf", "-np", "1", "--cache-ram", "0")
	private := p.conversation(tinyTokens(2, 300), "hi", unsaved)
	for _, body := range []fields{p.conversation(tinyTokens(1, 300), "hi", thinking, fields{"max_tokens": 200}), private} {
		_, err := postForReply(p.URL+"/v1/chat/completions", body, nil)
		must(t, err)
	}
	must(t, p.Settle(t.Context()))
	p.chat(t, private).expect(t, "prefix", "memory")
}
