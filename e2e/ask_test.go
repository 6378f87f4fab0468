//go:build e2e

package e2e

import (
	"testing"

	"github.com/sashabaranov/go-openai"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
)

const tinyTokenBytes = 2 * 4 * 128 * 2 // K and V, layers, width, f16

type transcript []openai.ChatCompletionMessage

func (c transcript) with(role, text string) transcript {
	return append(c[:len(c):len(c)], openai.ChatCompletionMessage{Role: role, Content: text})
}

func userSays(text string) transcript { return transcript{}.with("user", text) }

// answered is a reply together with the proxy's record of it.
type answered struct {
	rig.Request
	Text string
}

func startLlamaCpp(t *testing.T, model string, flags ...string) *rig.Rig {
	t.Helper()
	return start(t, rig.Options{Backends: []backend.Config{enginetest.LlamaCpp(t, model, flags...)}})
}

// exactSums make an engine's results the same however a prompt is cut into batches, which its flash attention's are not.
var exactSums = []string{"-fa", "off"}

func startExactLlamaCpp(t *testing.T, model string, flags ...string) *rig.Rig {
	t.Helper()
	return startLlamaCpp(t, model, append(flags, exactSums...)...)
}

func tryChat(t *testing.T, r *rig.Rig, model string, messages transcript) (answered, error) {
	client := bench.NewClient(r.URL, "")
	defer client.Close()
	reply, err := client.Chat(t.Context(), openai.ChatCompletionRequest{Model: model, Messages: messages, MaxTokens: 8})
	if err != nil {
		return answered{}, err
	}
	stats, err := r.Stats(t.Context())
	record, _ := stats.Find(reply.ID)
	if err == nil && record.CachedTokens != reply.CachedTokens {
		t.Errorf("/stats has %d cached tokens, and the reply %d", record.CachedTokens, reply.CachedTokens)
	}
	return answered{record, reply.Text}, err
}

func chatWith(t *testing.T, r *rig.Rig, messages transcript) answered {
	t.Helper()
	a, err := tryChat(t, r, "tiny", messages)
	must(t, err)
	return a
}

// is checks the state, the source and the least count of cached tokens.
func (a answered) is(t *testing.T, state, source string, cached int) answered {
	t.Helper()
	if a.State != state || a.Source != source || a.CachedTokens < cached {
		t.Errorf("got %s from %s with %d of %d tokens cached, want %s from %s with at least %d",
			a.State, a.Source, a.CachedTokens, a.PromptTokens, state, source, cached)
	}
	return a
}

func (a answered) says(t *testing.T, want answered) {
	t.Helper()
	if a.Text != want.Text || a.Text == "" {
		t.Errorf("the reply is %q, want %q", a.Text, want.Text)
	}
}

// crash kills the proxy and the engines once nothing is pending, and starts them again.
func crash(t *testing.T, r *rig.Rig, between ...func()) {
	t.Helper()
	must(t, r.Settle(t.Context()))
	r.Kill()
	for _, do := range between {
		do()
	}
	must(t, r.Launch(t.Context()))
}

func wantNoCacheTrouble(t *testing.T, r *rig.Rig) {
	t.Helper()
	if c := settledStats(t, r).Cache; c.Errors != 0 || c.SavesDropped != 0 {
		t.Errorf("%d cache errors and %d dropped saves, want none", c.Errors, c.SavesDropped)
	}
}
