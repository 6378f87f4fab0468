//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"
	"sync"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
)

// A prefill pauses for snapshots in four ways: in a batch and alone, on each engine.
func TestModelsThatCannotBeTrimmedResumeWhereLaterPromptsLeave(t *testing.T) {
	for _, c := range []struct {
		name   string
		engine func(testing.TB, string, string, ...string) backend.Config
		model  string
		flags  []string
		more   fields
	}{
		{"mlx-lm in a batch", enginetest.MLX, "hybrid", nil, nil},
		{"mlx-lm alone", enginetest.MLX, "sliding", nil, fields{"seed": 1}},
		{"vllm-mlx in a batch", enginetest.VLLMMLX, "sliding", []string{batching}, nil},
		{"vllm-mlx alone", enginetest.VLLMMLX, "hybrid", nil, nil},
		{"vllm-mlx on the text of a multimodal model", enginetest.VLLMMLX, "multimodal", nil, nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			p := startPlugin(t, c.engine, c.model, c.flags...)
			proveSnapshots(t, p, c.more)
			if c.model == "hybrid" || c.more != nil {
				proveNextTurn(t, p, 64, c.more)
				proveWarm(t, p, 64)
			}
		})
	}
}

func proveSnapshots(t *testing.T, p pluginRig, more fields) {
	const document, system = 1200, 400
	question := func(seed uint64) fields {
		body := p.conversation("", "", more)
		body["messages"] = []fields{{"role": "user", "content": tinyTokens(1, document) + tinyTokens(seed, 100)}}
		return body
	}
	agent := func(task uint64) fields { return p.conversation(tinyTokens(2, system), tinyTokens(task, 80), more) }
	toolTurn := withTurns(agent(20), fields{"role": "assistant", "content": "ls"}, fields{"role": "tool", "content": tinyTokens(3, 100)})
	reuses := func(what string, body fields, source string, least int) pluginReply {
		t.Helper()
		got := p.chat(t, body)
		if got.cached < least || got.record.Source != source {
			t.Errorf("%s: got %+v, want at least %d tokens from %s", what, got.record, least, source)
		}
		return got
	}

	p.chat(t, question(10)).expect(t, "cold", "none")
	reuses("a second question", question(11), "disk", document+100-512)
	first := p.chat(t, toolTurn).expect(t, "cold", "none")
	reuses("a repeat", toolTurn, "memory", first.prompt-1).sameAs(t, first)

	must(t, p.Restart(t.Context()))
	reuses("a third question", question(12), "disk", document).sameAs(t, p.unshared(t, question(12)))
	reuses("another task", agent(21), "disk", system).sameAs(t, p.unshared(t, agent(21)))
	reuses("the same turn", toolTurn, "disk", first.prompt-1).sameAs(t, first)
	must(t, p.Forget(t.Context()))
	next := withTurns(toolTurn, fields{"role": "assistant", "content": first.text}, fields{"role": "user", "content": "more"})
	reuses("the next turn", next, "disk", first.prompt-1).sameAs(t, p.unshared(t, next))

	// Prompts of different lengths, restored and not, share the steps of a batch.
	must(t, p.Forget(t.Context()))
	bodies := []fields{agent(22), p.conversation(tinyTokens(4, 90), tinyTokens(5, 70), more), p.conversation(tinyTokens(6, 200), tinyTokens(7, 90), more)}
	replies := make([]pluginReply, len(bodies))
	var running sync.WaitGroup
	for i, body := range bodies {
		running.Go(func() {
			var err error
			if replies[i], err = postForReply(p.URL+"/v1/chat/completions", body, nil); err != nil {
				t.Error(err)
			}
		})
	}
	running.Wait()
	must(t, p.Forget(t.Context()))
	for i, body := range bodies {
		want := p.unshared(t, body)
		replies[i].sameAs(t, want)
		reuses("a prompt that was computed beside others", body, "disk", want.prompt-1).sameAs(t, want)
	}
	wantNoCacheTrouble(t, p.Rig)
}

func TestVLLMMLXResumesACancelledPrefill(t *testing.T) {
	p := startPlugin(t, enginetest.VLLMMLX, "hybrid", batching, "--chunked-prefill-tokens", "64")
	engine := backend.NewClient(p.Backends[0].URL, "")
	// It ends only when it is cancelled, and the engine has at least 30 steps of prefill in which that can happen.
	body := p.conversation("", tinyTokens(1, 2500), fields{"stream": true, "max_tokens": 30000})
	text, err := json.Marshal(body)
	must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, p.URL+"/v1/chat/completions", bytes.NewReader(text))
	must(t, err)
	req.Header.Set("Content-Type", "application/json")
	resp, err := http.DefaultClient.Do(req)
	must(t, err)
	defer resp.Body.Close()
	const steps = 8
	until(t, func() bool {
		status, _ := engine.Get(ctx, "/v1/status") // a failure shows as no step
		return gjson.GetBytes(status, "steps_executed").Int() > steps
	})
	cancel()
	until(t, func() bool { return p.stats(t).Cache.BytesWritten > 0 })
	must(t, p.Settle(t.Context()))
	must(t, p.Forget(t.Context()))

	body["stream"], body["max_tokens"] = false, 8
	got := p.chat(t, body)
	if got.sameAs(t, p.unshared(t, body)); got.cached < (steps-1)*64 || got.record.Source != "disk" {
		t.Errorf("the retry got %+v", got.record)
	}
}
