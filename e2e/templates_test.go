//go:build e2e

package e2e

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"rekindle/backend/enginetest"
)

var templateFolder = flag.String("templates", "testdata/templates", "the `folder` of chat templates, *.jinja, that tool loops and coding agents run under")

func eachTemplate(t *testing.T, run func(t *testing.T, file string)) {
	files, _ := filepath.Glob(filepath.Join(*templateFolder, "*.jinja")) // the pattern is valid
	if len(files) == 0 {
		t.Fatalf("%s holds no *.jinja; give -templates a folder's absolute path", *templateFolder)
	}
	for _, file := range files {
		file, err := filepath.Abs(file)
		must(t, err)
		t.Run(strings.TrimSuffix(filepath.Base(file), ".jinja"), func(t *testing.T) { run(t, file) })
	}
}

// toolLoop is a conversation in the shape that Claude Code or Codex sends.
type toolLoop struct {
	path, countPath string
	body            fields
	history         string
	seed            uint64
	texts           []string // that the model must be given
}

const loopTokens = 60 // of each text

func (l *toolLoop) words() string {
	l.seed++
	l.texts = append(l.texts, strings.TrimSpace(tinyTokens(l.seed, loopTokens)))
	return l.texts[len(l.texts)-1]
}

func (l *toolLoop) add(entries ...fields) {
	l.body[l.history] = append(l.body[l.history].([]fields), entries...)
}

func newToolLoops(model string, seed uint64) []*toolLoop {
	schema := fields{"type": "object", "properties": fields{"path": fields{"type": "string", "description": "Where"}}, "required": []string{"path"}}
	m := &toolLoop{path: "/v1/messages", countPath: "/count_tokens", history: "messages", seed: seed + 100}
	m.body = fields{
		"model": model, "max_tokens": 1, "temperature": 0, "thinking": fields{"type": "adaptive"}, "output_config": fields{"effort": "high"},
		"system": m.words(), "tools": []fields{{"name": "read", "description": m.words(), "input_schema": schema}},
		"messages": []fields{{"role": "user", "content": m.words()}, {"role": "system", "content": m.words()}},
	}
	r := &toolLoop{path: "/v1/responses", countPath: "/input_tokens", history: "input", seed: seed + 200}
	tool := fields{"type": "function", "name": "read", "description": r.words(), "parameters": schema}
	r.body = fields{
		"model": model, "max_output_tokens": 1, "temperature": 0, "store": false, "reasoning": fields{"effort": "medium"},
		"instructions": r.words(), "tools": []fields{{"type": "namespace", "name": "mcp__docs", "tools": []fields{tool}}},
		"input": []fields{{"role": "developer", "content": r.words()}, {"role": "user", "content": r.words()}},
	}
	return []*toolLoop{m, r}
}

// step adds a reply with reasoning and calls, their results, and a reminder. Not every template shows reasoning.
func (l *toolLoop) step(calls int) {
	thought := tinyTokens(1000+l.seed, loopTokens)
	var called, results []fields
	for range calls {
		id := fmt.Sprint("call_AbCdEfGhIjKl", l.seed)
		if l.history == "messages" {
			called = append(called, fields{"type": "tool_use", "id": id, "name": "read", "input": fields{"path": l.words()}})
			results = append(results, fields{"type": "tool_result", "tool_use_id": id, "content": l.words()})
		} else {
			called = append(called, fields{"type": "function_call", "call_id": id, "namespace": "mcp__docs", "name": "read", "arguments": `{"path":"` + l.words() + `"}`})
			results = append(results, fields{"type": "function_call_output", "call_id": id, "output": l.words()})
		}
	}
	if l.history == "messages" {
		l.add(fields{"role": "assistant", "content": append([]fields{{"type": "thinking", "thinking": thought}, {"type": "text", "text": "Looking."}}, called...)},
			fields{"role": "user", "content": append(results, fields{"type": "text", "text": l.words()})}, fields{"role": "system", "content": l.words()})
		return
	}
	l.add(fields{"type": "reasoning", "content": []fields{{"type": "reasoning_text", "text": thought}}})
	l.add(slices.Concat(called, results, []fields{{"role": "developer", "content": l.words()}})...)
}

// ask returns the engine's counts.
func (l *toolLoop) ask(t *testing.T, p pluginRig) (prompt, cached int) {
	t.Helper()
	postJSON(t, p.URL+l.path, l.body)
	latest := settledStats(t, p.Rig).Recent[0]
	return latest.PromptTokens, latest.CachedTokens
}

// wantAllTextGiven shortens each text in turn, which the engine's count must show.
func (l *toolLoop) wantAllTextGiven(t *testing.T, p pluginRig) {
	t.Helper()
	whole, err := json.Marshal(l.body)
	must(t, err)
	count := func(body string) int64 {
		var parsed fields
		must(t, json.Unmarshal([]byte(body), &parsed))
		return postJSON(t, p.URL+l.path+l.countPath, parsed).Get("input_tokens").Int()
	}
	all, lost := count(string(whole)), []int{}
	for i, text := range l.texts {
		if all-count(strings.Replace(string(whole), text, text[:2], 1)) < loopTokens-1 {
			lost = append(lost, i)
		}
	}
	if len(lost) > 0 {
		t.Errorf("%s: of %d texts, the model is not given %v", l.path, len(l.texts), lost)
	}
}

func proveToolLoops(t *testing.T, p pluginRig) {
	loops, before := newToolLoops(p.model, 0), map[*toolLoop]int{}
	for _, l := range loops {
		for calls := range 3 {
			if calls > 0 {
				l.step(calls)
			}
			before[l], _ = l.ask(t, p)
		}
	}
	crash(t, p.Rig)
	for _, l := range loops {
		l.step(1)
		_, cached := l.ask(t, p)
		if t.Logf("%s: after kill -9, %d of the last turn's %d tokens were reused", l.path, cached, before[l]); cached*100 < before[l]*95 {
			t.Errorf("%s: that is less than 95%%", l.path)
		}
		l.wantAllTextGiven(t, p)
		// The user breaks in, gets a reply with nothing in it, and asks again.
		for _, role := range []string{"user", "assistant", "user"} {
			l.add(fields{"role": role, "content": map[string]string{"user": "Go on."}[role]})
		}
		l.ask(t, p)
	}
}

// endToken ends a reply at once. Whatever else the tiny model says, some template's parser in llama.cpp refuses it.
const endToken = "4"

func templateFlag(t *testing.T, file string) []string {
	template, err := os.ReadFile(file)
	must(t, err)
	return []string{"--chat-template", string(template)}
}

func TestToolLoopsGetThroughAndHitUnderEachTemplate(t *testing.T) {
	t.Run("llamacpp", func(t *testing.T) {
		eachTemplate(t, func(t *testing.T, file string) {
			proveToolLoops(t, pluginRig{startLlamaCpp(t, "dense-a.gguf", "--chat-template-file", file, "-c", "16384", "--logit-bias", endToken+"+100"), "tiny"})
		})
	})
	t.Run("mlx", func(t *testing.T) {
		eachTemplate(t, func(t *testing.T, file string) {
			proveToolLoops(t, startPlugin(t, enginetest.MLX, "dense-a", templateFlag(t, file)...))
		})
	})
}
