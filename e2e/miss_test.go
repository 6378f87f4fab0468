//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/proxy"
	"rekindle/proxy/stats"
)

// agentBody is a streamed request with two tools, a system prompt and a question, all drawn from seed.
func agentBody(path string, seed uint64, firstLine string, swapTools bool) map[string]any {
	type object = map[string]any
	var tools []object
	for i := range uint64(2) {
		tool := object{"name": fmt.Sprint("tool", seed, i), "description": bench.Text(seed+i, 10)}
		schema := object{"type": "object", "properties": object{}}
		switch path {
		case "/v1/messages":
			tool["input_schema"] = schema
		case "/v1/responses":
			tool["parameters"], tool["type"] = schema, "function"
		default:
			tool["parameters"] = schema
			tool = object{"type": "function", "function": tool}
		}
		tools = append(tools, tool)
	}
	if swapTools {
		slices.Reverse(tools)
	}
	system, question := firstLine+bench.Text(seed+2, 100), object{"role": "user", "content": bench.Text(seed+3, 7)}
	body := object{"model": "m", "stream": true, "tools": tools, "max_tokens": 2, "temperature": 0, "ignore_eos": true}
	switch path {
	case "/v1/messages":
		body["system"], body["messages"] = system, []object{question}
	case "/v1/responses":
		body["instructions"], body["input"], body["max_output_tokens"] = system, []object{question}, 2
	default:
		body["messages"] = []object{{"role": "system", "content": system}, question}
	}
	return body
}

func TestLlamaCppsMissesAreExplainedAndTheNamedStabiliserEndsThem(t *testing.T) {
	template := []string{"--jinja", "--chat-template-file", enginetest.Model(t, "tools-template.jinja")}
	r := start(t, rig.Options{Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf", template...)}})
	api := backend.NewClient(r.URL, "")
	defer api.Close()
	post := func(path string, body map[string]any) []byte {
		t.Helper()
		encoded, _ := json.Marshal(body)
		reply, err := api.Post(t.Context(), path, encoded)
		must(t, err)
		must(t, r.Settle(t.Context()))
		return reply
	}
	expect := func(want, path string, body map[string]any) stats.Request {
		t.Helper()
		post(path, body)
		raw, err := r.Stats(t.Context())
		must(t, err)
		var all proxy.Stats
		must(t, json.Unmarshal(raw.Raw, &all))
		got, summary := all.Recent[0], "hit"
		computed := got.PromptTokens - got.CachedTokens
		if m := got.Miss; m != nil {
			lost := computed
			if m.Cause == stats.Diverged { // what this prompt adds to the one before was never there to lose
				lost = min(all.Recent[1].PromptTokens, got.PromptTokens) - got.CachedTokens
			}
			if summary = m.Summary; m.Tokens != lost || m.Millis <= 0 || m.Millis > got.TTFT {
				t.Errorf("%s: the cost is %+v, of %+v", path, m, got)
			}
		} else if 10*computed > got.PromptTokens {
			summary = "unexplained"
		}
		if summary != want {
			t.Errorf("%s: %q, want %q: %+v", path, summary, want, got)
		}
		return got
	}
	paths := []string{"/v1/chat/completions", "/v1/responses", "/v1/messages"}
	const billing = "x-anthropic-billing-header: cc_version=2.1.0.%03x; cc_entrypoint=cli;\n"

	for i, path := range paths {
		expect("new prompt", path, agentBody(path, uint64(10*i), "Time: 09:41\n", false))
	}
	must(t, r.Restart(t.Context()))
	for i, path := range paths {
		seed := uint64(10 * i)
		expect("hit", path, agentBody(path, seed, "Time: 09:41\n", false))
		expect("diverged in the system prompt: a date or counter", path, agentBody(path, seed, "Time: 10:02\n", false))
		expect("diverged in the tools: reordered", path, agentBody(path, seed, "Time: 10:02\n", true))
		expect("hit", path, agentBody(path, seed, fmt.Sprintf(billing, 1)+"Time: 10:02\n", true))
	}
	if log := r.Log(); !strings.Contains(log, `why="diverged in the tools: reordered" stabiliser=sort_tools`) {
		t.Error("the log does not name the stabiliser")
	}

	r.Settings = map[string]any{"stabilise": map[string]any{"drop_lines": []string{"Time:"}, "sort_tools": true}}
	must(t, r.Restart(t.Context()))
	for i, path := range paths {
		seed := uint64(100 + 10*i)
		expect("new prompt", path, agentBody(path, seed, fmt.Sprintf(billing, 1)+"Time: 09:41\n", false))
		changed := agentBody(path, seed, fmt.Sprintf(billing, 2)+"Time: 10:02\n", true)
		if got := expect("hit", path, changed); path == "/v1/messages" {
			delete(changed, "stream")
			if counted := gjson.GetBytes(post(path+"/count_tokens", changed), "input_tokens").Int(); int(counted) != got.PromptTokens {
				t.Errorf("count_tokens says %d, but the prompt had %d", counted, got.PromptTokens)
			}
		}
	}

	r.NoPersist = true
	must(t, r.Restart(t.Context()))
	expect("new prompt", paths[0], agentBody(paths[0], 200, "", false))
	must(t, r.Restart(t.Context()))
	expect("lost in a restart", paths[0], agentBody(paths[0], 200, "", false))
	must(t, r.Forget(t.Context()))
	expect("evicted", paths[0], agentBody(paths[0], 200, "", false))
	command := r.Backends[0].Command
	command[slices.Index(command, "-m")+1] = enginetest.Model(t, "dense-b.gguf")
	must(t, r.Restart(t.Context()))
	expect("model changed: other weights", paths[0], agentBody(paths[0], 200, "", false))
}
