//go:build e2e

package e2e

import (
	"fmt"
	"math"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench/rig"
)

// bareEngine is an engine that runs without rekindle.
type bareEngine struct {
	*backend.Client
	stop func()
}

func startBare(t testing.TB, config backend.Config) bareEngine {
	t.Helper()
	engine, err := process.Start(process.Spec{Command: config.Command})
	must(t, err)
	e := bareEngine{backend.NewClient(config.URL, ""), engine.Kill}
	t.Cleanup(func() { e.stop(); e.Close() })
	until(t, func() bool {
		must(t, engine.Err())
		_, err := e.Get(t.Context(), "/health")
		return err == nil
	})
	return e
}

// served is a reply, and the tokens that the engine computed for it.
type served struct {
	text     string
	computed int
}

func (c call) measure(t testing.TB, url string, engine *backend.Client) served {
	t.Helper()
	before := computedBy(t, engine)
	text, _ := c.send(t, url)
	return served{text, computedBy(t, engine) - before}
}

// Who starts an engine decides its flags: one that rekindle starts has no RAM cache.
const byRekindle, byUser = "started by rekindle", "default flags"

// startEitherWay returns the rig, and the engine behind it.
func startEitherWay(t testing.TB, who string, config backend.Config, options rig.Options) (*rig.Rig, bareEngine) {
	t.Helper()
	if who == byUser {
		engine := startBare(t, config)
		options.Backends = []backend.Config{{URL: config.URL}}
		return start(t, options), engine
	}
	options.Backends = []backend.Config{config}
	r := start(t, options)
	engine := bareEngine{backend.NewClient(r.Backends[0].URL, ""), r.Kill}
	t.Cleanup(engine.Close)
	return r, engine
}

// tie is how close two words' log-probabilities are when rounding can decide between them. It is allowed only
// where the bare engine itself rounds differently from a fresh prefill, which the test below shows.
const tie = 0.05

// scored has a reply's words scored one by one, by a prefill from nothing.
func (c call) scored(t *testing.T, url, text string) (words []gjson.Result) {
	t.Helper()
	text = " " + strings.TrimPrefix(text, " ") // some parsers of replies trim them
	c.api, c.cancelled, c.maxTokens = chatAPI, false, len(strings.Fields(text))
	c.fields = object{"cache_prompt": false, "logprobs": true, "top_logprobs": 1, "grammar": fmt.Sprintf("root ::= %q", text)}
	_, events := c.send(t, url)
	if words = logprobsIn(events); len(words) != c.maxTokens {
		t.Errorf("%d words of %q were scored", len(words), text)
	}
	return words
}

func logprobsIn(events []gjson.Result) (words []gjson.Result) {
	for _, event := range events {
		words = append(words, event.Get("choices.0.logprobs.content").Array()...)
	}
	return words
}

// wantFreshReply checks that a fresh prefill would choose every word of a reply, or one that is within so much of it.
func wantFreshReply(t *testing.T, url string, c call, text string, within float64) {
	t.Helper()
	if text == "" || !c.cancelled && len(strings.Fields(text)) != c.maxTokens {
		t.Errorf("a %s request for %d words got %q", c.kind, c.maxTokens, text)
		return
	}
	for i, word := range c.scored(t, url, text) {
		if word.Get("top_logprobs.0.logprob").Num-word.Get("logprob").Num > within {
			t.Errorf("a %s request got %q, whose word %d a fresh prefill scores as %s", c.kind, text, i, word)
			return
		}
	}
}

func TestTheBareEngineItselfRoundsDifferentlyFromAFreshPrefill(t *testing.T) {
	asks := func(text string) call {
		return call{api: chatAPI, chat: userSays(text), maxTokens: 16, fields: object{"logprobs": true, "top_logprobs": 1}}
	}
	document := tinyText(1, 700)
	for name, c := range map[string]struct {
		model string
		older bool
		// before runs to its end first, and beside at the same time.
		before, beside []call
	}{
		"when it resumes a window from a checkpoint":      {model: "sliding.gguf", before: []call{asks(document + tinyText(2, 300))}},
		"when the older build goes on from its own reply": {model: "hybrid.gguf", older: true},
		"when it serves several clients":                  {model: "dense-a.gguf", beside: []call{asks(tinyText(3, 301)), asks(tinyText(4, 402)), asks(tinyText(5, 503))}},
	} {
		t.Run(name, func(t *testing.T) {
			config, asked := enginetest.LlamaCpp(t, c.model, exactSums...), asks(document+tinyText(6, 20))
			if c.older {
				config = enginetest.OlderLlamaCpp(t, c.model, exactSums...)
			}
			startBare(t, config)
			for _, other := range c.before {
				other.send(t, config.URL)
			}
			if c.older {
				reply, _ := asked.send(t, config.URL)
				asked.chat = asked.chat.with("assistant", reply).with("user", tinyText(7, 20))
			}
			var others sync.WaitGroup
			for _, other := range c.beside {
				others.Go(func() { other.send(t, config.URL) })
			}
			text, events := asked.send(t, config.URL)
			others.Wait()
			most, got := 0.0, logprobsIn(events)
			for i, fresh := range asked.scored(t, config.URL, text) {
				most = max(most, math.Abs(fresh.Get("logprob").Num-got[i].Get("logprob").Num))
			}
			if t.Logf("log-probabilities differ by up to %g", most); most == 0 {
				t.Error("the engine is exact here, so a tie must no longer be allowed")
			}
		})
	}
}
