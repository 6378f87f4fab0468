//go:build e2e

package e2e

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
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
			proveRecomputeFromTokens(t, p, 64, c.more)
		})
	}
}

// question is a chat of one message: a document, and 100 tokens of its own.
func (p pluginRig) question(document string, seed uint64, more fields) fields {
	body := p.conversation("", "", more)
	body["messages"] = []fields{{"role": "user", "content": document + tinyTokens(seed, 100)}}
	return body
}

func proveSnapshots(t *testing.T, p pluginRig, more fields) {
	const document, system = 1200, 400
	question := func(seed uint64) fields { return p.question(tinyTokens(1, document), seed, more) }
	hasty := func(seed uint64) fields { return p.question(tinyTokens(8, document/2), seed, more) }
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
	reuses("a second question", question(11), "disk", document+100-512).sameAs(t, p.unshared(t, question(11)))
	for seed := range uint64(2) { // the second does not wait for the first one's save
		_, err := postForReply(p.URL+"/v1/chat/completions", hasty(13+seed), nil)
		must(t, err)
	}
	first := p.chat(t, toolTurn).expect(t, "cold", "none")
	reuses("a repeat", toolTurn, "memory", first.prompt-1).sameAs(t, first)

	must(t, p.Restart(t.Context()))
	reuses("a third question", question(12), "disk", document).sameAs(t, p.unshared(t, question(12)))
	reuses("a third question after two hasty ones", hasty(15), "disk", document/2)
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

func TestTheRowsInACacheListAreStoredOnceAndShared(t *testing.T) {
	for _, c := range []struct {
		name       string
		engine     func(testing.TB, string, string, ...string) backend.Config
		model      string
		flags      []string
		tokenBytes int64
	}{
		{"DeepSeek V3.2 on mlx-lm", enginetest.MLX, "two-tables", nil, 2 * (128 + 64 + 128 + 128) * 4},
		{"DeepSeek V3.2 on vllm-mlx", enginetest.VLLMMLX, "two-tables", nil, 2 * (128 + 64 + 128) * 4},
		{"Falcon H1 on mlx-lm", enginetest.MLX, "hybrid-list", nil, 2 * 2 * 2 * 64 * 4},
		{"Falcon H1 on vllm-mlx in a batch", enginetest.VLLMMLX, "hybrid-list", []string{batching}, 2 * 2 * 2 * 64 * 4},
	} {
		t.Run(c.name, func(t *testing.T) {
			const document = 700
			p := startPlugin(t, c.engine, c.model, c.flags...)
			question := func(seed uint64) fields { return p.question(tinyTokens(1, document), seed, nil) }
			first := p.chat(t, question(10)).expect(t, "cold", "none")
			p.chat(t, question(11))
			// A quarter more allows for the block in which they part, and for Falcon's recurrent state.
			rows := int64(first.prompt+150) * c.tokenBytes
			if written := p.stats(t).Cache.BytesWritten; written < rows*9/10 || written > rows*5/4 {
				t.Errorf("two questions on one document took %d bytes, and their rows are %d", written, rows)
			}

			must(t, p.Restart(t.Context()))
			third := p.chat(t, question(12))
			if third.sameAs(t, p.unshared(t, question(12))); third.cached < document || third.record.Source != "disk" {
				t.Errorf("a third question got %+v", third.record)
			}
			must(t, p.Forget(t.Context()))
			p.chat(t, question(10)).expect(t, "warm", "disk").sameAs(t, first)
			if other := p.chat(t, p.question(tinyTokens(2, document), 10, nil)); other.text == first.text {
				t.Errorf("the reply, %q, does not depend on the document, so it cannot show wrong KV", first.text)
			}
			wantNoCacheTrouble(t, p.Rig)
		})
	}
}

const cancelStep, stepsBeforeCancel = 64, 8

func TestMLXResumesACancelledPrefill(t *testing.T) {
	p := startPlugin(t, enginetest.MLX, "hybrid", "--prefill-step-size", fmt.Sprint(cancelStep))
	proveCancelledPrefill(t, p, func(stream io.Reader) {
		lines := bufio.NewScanner(stream)
		for steps := 0; steps < stepsBeforeCancel && lines.Scan(); {
			if strings.HasPrefix(lines.Text(), ": keepalive") { // the server sends one after each step
				steps++
			}
		}
	})
}

func TestVLLMMLXResumesACancelledPrefill(t *testing.T) {
	p := startPlugin(t, enginetest.VLLMMLX, "hybrid", batching, "--chunked-prefill-tokens", fmt.Sprint(cancelStep))
	engine := backend.NewClient(p.Backends[0].URL, "")
	proveCancelledPrefill(t, p, func(io.Reader) {
		until(t, func() bool {
			status, _ := engine.Get(t.Context(), "/v1/status") // a failure shows as no step
			return gjson.GetBytes(status, "steps_executed").Int() > stepsBeforeCancel
		})
	})
}

func proveCancelledPrefill(t *testing.T, p pluginRig, awaitSteps func(stream io.Reader)) {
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
	awaitSteps(resp.Body)
	cancel()
	until(t, func() bool { return p.stats(t).Cache.BytesWritten > 0 })
	must(t, p.Settle(t.Context()))
	must(t, p.Forget(t.Context()))

	body["stream"], body["max_tokens"] = false, 8
	got := p.chat(t, body)
	if got.sameAs(t, p.unshared(t, body)); got.cached < (stepsBeforeCancel-1)*cancelStep || got.record.Source != "disk" {
		t.Errorf("the retry got %+v", got.record)
	}
}
