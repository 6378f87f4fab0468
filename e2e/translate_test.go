//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
)

// scriptedReply is a chat completion as a series of deltas. With no finish reason, it breaks off.
type scriptedReply struct {
	finish string
	deltas []fields
}

func callDelta(index int, name, arguments string) fields {
	call := fields{"index": index, "function": fields{"name": name, "arguments": arguments}}
	if name != "" {
		call["id"], call["type"] = fmt.Sprint("call_", index), "function"
	}
	return fields{"tool_calls": []fields{call}}
}

func (s scriptedReply) stream(w http.ResponseWriter, usage string) {
	w.Header().Set("Content-Type", "text/event-stream")
	for _, delta := range s.deltas {
		text, _ := json.Marshal(delta)
		fmt.Fprintf(w, "data: {\"choices\":[{\"index\":0,\"delta\":%s}]}\n\n", text)
	}
	if s.finish != "" {
		fmt.Fprintf(w, "data: {\"choices\":[{\"index\":0,\"delta\":{},\"finish_reason\":%q}]}\n\ndata: {\"choices\":[],\"usage\":%s}\n\ndata: [DONE]\n\n", s.finish, usage)
	}
}

func (s scriptedReply) whole(w http.ResponseWriter, usage string) {
	message, calls := fields{}, []fields{}
	for _, delta := range s.deltas {
		for key, value := range delta {
			piece, isCall := value.([]fields)
			switch {
			case !isCall:
				soFar, _ := message[key].(string)
				message[key] = soFar + value.(string)
			case piece[0]["id"] != nil:
				function := piece[0]["function"].(fields)
				calls = append(calls, callDelta(len(calls), function["name"].(string), function["arguments"].(string))["tool_calls"].([]fields)...)
			default:
				function := calls[piece[0]["index"].(int)]["function"].(fields)
				function["arguments"] = function["arguments"].(string) + piece[0]["function"].(fields)["arguments"].(string)
			}
		}
	}
	message["tool_calls"] = calls
	_ = json.NewEncoder(w).Encode(fields{"choices": []fields{{"message": message, "finish_reason": s.finish}}, "usage": json.RawMessage(usage)})
}

func TestTheOfficialSDKsParseEveryKindOfTranslatedReply(t *testing.T) {
	scripts := map[string]scriptedReply{
		"text":      {"stop", []fields{{"role": "assistant"}, {"content": "Hello"}, {"content": " there."}}},
		"nothing":   {"stop", nil},
		"reasoning": {"stop", []fields{{"reasoning": "H"}, {"reasoning": "m."}, {"content": "Yes."}}},
		"calls": {"tool_calls", []fields{
			{"content": "Looking."}, callDelta(0, "read", ""), callDelta(0, "", `{"path":"é`), callDelta(0, "", `.txt"}`), callDelta(1, "list", `{"depth":2}`)}},
		"interleaved": {"tool_calls", []fields{
			callDelta(0, "read", `{"path"`), callDelta(1, "list", `{"dep`), callDelta(0, "", `:"é.txt"}`), callDelta(1, "", `th":2}`)}},
		"invalid": {"tool_calls", []fields{callDelta(0, "read", "{'path': ")}},
		"custom":  {"tool_calls", []fields{callDelta(0, "patch", `{"input":"a\`), callDelta(0, "", `nb"}`)}},
		"length":  {"length", []fields{{"content": "And so"}}},
		"cut":     {"", []fields{{"content": "And so"}}},
	}
	routes := http.NewServeMux()
	routes.HandleFunc("POST /v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		const usage = `{"prompt_tokens":100,"completion_tokens":7,"prompt_tokens_details":{"cached_tokens":90}}`
		body, _ := io.ReadAll(r.Body)
		if script := scripts[gjson.GetBytes(body, "messages|@reverse|0.content").Str]; gjson.GetBytes(body, "stream").Bool() {
			script.stream(w, usage)
		} else {
			script.whole(w, usage)
		}
	})
	engine := httptest.NewServer(routes)
	defer engine.Close()
	r := start(t, rig.Options{Backends: []backend.Config{{URL: engine.URL, Kind: "openai"}}, Settings: fields{"keep_responses": "1MiB"}})
	if out, err := exec.Command(enginetest.Python(t), "testdata/translated_client.py", r.URL).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

func postJSON(t *testing.T, url string, body fields) gjson.Result {
	t.Helper()
	client := backend.NewClient(url, "")
	defer client.Close()
	reply, err := client.Post(t.Context(), "", body)
	must(t, err)
	return gjson.ParseBytes(reply)
}

func TestMessagesAndResponsesOnMLXAreTheChatThatTheyStandFor(t *testing.T) {
	p, system := startPlugin(t, enginetest.MLX, "dense-a"), tinyTokens(1, 600)
	requests := map[string]fields{
		"/v1/messages":  {"model": p.model, "max_tokens": 8, "temperature": 0, "system": system, "messages": []fields{{"role": "user", "content": "hi"}}},
		"/v1/responses": {"model": p.model, "max_output_tokens": 8, "temperature": 0, "instructions": system, "input": "hi"},
	}
	want := p.chat(t, p.conversation(system, "hi"))
	for path, count := range map[string]string{"/v1/messages": "/count_tokens", "/v1/responses": "/input_tokens"} {
		must(t, p.Restart(t.Context()))
		got := p.send(t, path, requests[path])
		if rec := got.record; got.text != want.text || rec.PromptTokens != want.prompt || rec.Source != "disk" || rec.CachedTokens < want.prompt*95/100 {
			t.Errorf("%s gave %q, recorded as %+v; chat gave %q for %d tokens", path, got.text, rec, want.text, want.prompt)
		}
		if counted := postJSON(t, p.URL+path+count, requests[path]); int(counted.Get("input_tokens").Int()) != want.prompt {
			t.Errorf("%s gave %s, want %d", count, counted, want.prompt)
		}
	}
	proveNextTurnOnOtherAPIs(t, p)
}

func TestAPreviousResponseAndItsKVSurviveKill9OnLlamaCpp(t *testing.T) {
	config := enginetest.LlamaCpp(t, "dense-a.gguf")
	r := start(t, rig.Options{Backends: []backend.Config{config}, Settings: fields{"keep_responses": "1MiB"}})
	respond := func(input any, previous string) gjson.Result {
		body := fields{"model": "tiny", "max_output_tokens": 8, "temperature": 0, "input": input}
		if previous != "" {
			body["previous_response_id"] = previous
		}
		return postJSON(t, r.URL+"/v1/responses", body)
	}
	question := tinyText(1, 1000)
	first := respond(question, "")
	crash(t, r)
	got := respond("and then?", first.Get("id").Str)
	want := respond([]any{fields{"role": "user", "content": question}, first.Get("output.0").Value(), fields{"role": "user", "content": "and then?"}}, "")
	const same = "[usage.input_tokens,output.0.content.0.text]"
	if got.Get(same).Raw != want.Get(same).Raw || got.Get("usage.input_tokens_details.cached_tokens").Int() < 950 {
		t.Errorf("got %s, want %s with the question cached", got, want)
	}
}
