//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench/rig"
	"rekindle/cache"
)

var (
	trafficSeeds = flag.Uint64("traffic-seeds", 1, "how many runs of random traffic each set-up of the differential test gets")
	firstSeed    = flag.Uint64("first-seed", 1, "the seed of the first of them")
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

// metricOf reads a figure of an engine that has --metrics.
func metricOf(t testing.TB, engine *backend.Client, name string) float64 {
	t.Helper()
	metrics, err := engine.Get(t.Context(), "/metrics")
	must(t, err)
	_, rest, _ := strings.Cut(string(metrics), "\nllamacpp:"+name+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(text, 64)
	must(t, err)
	return value
}

// computedBy counts, once it is idle, every prompt token that an engine has computed for anyone.
func computedBy(t testing.TB, engine *backend.Client) int {
	t.Helper()
	until(t, func() bool {
		slots, err := engine.Get(t.Context(), "/slots")
		return err == nil && !gjson.GetBytes(slots, "#(is_processing==true)").Exists()
	})
	return int(metricOf(t, engine, "prompt_tokens_total"))
}

// served is a reply, and the tokens that the engine computed for it.
type served struct {
	text     string
	computed int
}

func (c call) measure(t testing.TB, url string, engine *backend.Client, between func()) served {
	t.Helper()
	before := computedBy(t, engine)
	text, _ := c.send(t, url)
	between()
	return served{text, computedBy(t, engine) - before}
}

func TestRandomTrafficIsNeverWorseOffThanOnTheBareEngine(t *testing.T) {
	thinking := "--skip-chat-parsing --chat-template-file " + enginetest.Model(t, "thinking-template.jinja")
	for i, setup := range []struct {
		name, model, flags string
		engine             func(testing.TB, string, ...string) backend.Config
	}{
		{"dense", "dense-a.gguf", "", enginetest.LlamaCpp},
		{"hybrid", "hybrid.gguf", "", enginetest.LlamaCpp},
		{"sliding", "sliding.gguf", "", enginetest.LlamaCpp},
		{"qwen35 thinking one slot", "qwen35.gguf", "-np 1 " + thinking, enginetest.LlamaCpp},
		{"sliding thinking two slots", "sliding.gguf", "-np 2 " + thinking, enginetest.LlamaCpp},
		{"hybrid older build", "hybrid.gguf", "", enginetest.OlderLlamaCpp},
	} {
		for seed := *firstSeed; seed < *firstSeed+*trafficSeeds; seed++ {
			t.Run(fmt.Sprintf("%s seed %d", setup.name, seed), func(t *testing.T) {
				compareWithBare(t, setup.engine(t, setup.model, append(strings.Fields("--metrics "+setup.flags), exactSums...)...), setup.name != "dense", 100*seed+uint64(i))
			})
		}
	}
}

func compareWithBare(t *testing.T, config backend.Config, hasState bool, seed uint64) {
	const requests = 40
	var calls []call
	var want []served
	bare, tr := startBare(t, config), newTraffic(seed)
	for range requests {
		c := tr.next()
		calls, want = append(calls, c), append(want, c.measure(t, config.URL, bare.Client, func() {}))
		tr.answered(c, want[len(want)-1].text)
	}
	bare.stop()

	r := start(t, rig.Options{Backends: []backend.Config{config}})
	engine := backend.NewClient(r.Backends[0].URL, "")
	defer engine.Close()
	differing, ours, theirs, trace := map[int]string{}, 0, 0, ""
	ahead := 0 // tokens of next turns, which no request waits for
	for i, c := range calls {
		got := c.measure(t, r.URL, engine, func() {
			// Else the next request comes before the save. A long reply's next turn must have ended to be counted.
			if tr.random.IntN(2) == 0 || c.maxTokens >= 24 {
				must(t, r.Settle(t.Context()))
			}
		})
		before := ahead
		ahead = pluginRig{Rig: r}.nextTurnFigure(t, "tokens")
		got.computed -= ahead - before
		ours, theirs = ours+got.computed, theirs+want[i].computed
		// The history holds the bare engine's replies. Where a tie tipped ours another way, which
		// is checked below, this engine has never seen that reply and must compute it.
		unseen := 0
		for earlier := range differing {
			if n := len(c.chat); n > 1 && c.chat[n-2].Content == want[earlier].text {
				unseen = calls[earlier].maxTokens
				t.Logf("request %d follows reply %d, which differed", i, earlier)
			}
		}
		switch {
		case got.computed <= want[i].computed+unseen+cache.DefaultBlockTokens:
		case (c.kind == "edited" || c.kind == "changed end") && hasState && ours <= theirs:
			// Where the bare engine computed a message a second time, it left a checkpoint within it, which
			// an edit can then happen to follow. Only what rekindle has spared the engine may make up for that.
			t.Logf("request %d (%s) computed %d tokens more than on the bare engine", i, c.kind, got.computed-want[i].computed)
		default:
			t.Errorf("request %d (%s, %s) computed %d tokens, and %d on the bare engine", i, c.kind, c.api, got.computed, want[i].computed)
		}
		trace += fmt.Sprintf("\n%d %s %s: %d, bare %d", i, c.kind, c.api, got.computed, want[i].computed)
		if got.text != want[i].text {
			differing[i] = got.text
		}
	}
	if t.Failed() {
		t.Log("tokens computed:", trace)
	}
	t.Logf("computed %d tokens and %d ahead, and the bare engine %d; %d of %d replies differ", ours, ahead, theirs, len(differing), requests)
	if stats := settledStats(t, r); stats.Cache.Errors > 0 || gjson.GetBytes(stats.Raw, "cache.token_mismatches").Int() > 0 {
		t.Errorf("the cache had trouble: %s", gjson.GetBytes(stats.Raw, "cache"))
	}
	r.Kill()

	if len(differing) > 0 {
		startBare(t, config)
	}
	for i, text := range differing {
		wantFreshReply(t, config.URL, calls[i], text)
	}
}

// wantFreshReply checks a reply against one computed from nothing. The engine resumes a sliding model from
// its own checkpoints with a row missing, which can tip a tie between two words, so they may part where there is one.
func wantFreshReply(t *testing.T, url string, c call, text string) {
	t.Helper()
	const tie = 0.05 // in log-probability
	c.api, c.cancelled, c.fields = chatAPI, false, map[string]any{"cache_prompt": false, "logprobs": true, "top_logprobs": 4}
	fresh, events := c.send(t, url)
	rest := " " + strings.TrimPrefix(text, " ") // some parsers of replies trim them
	for _, event := range events {
		top := event.Get("choices.0.logprobs.content.0.top_logprobs").Array()
		at := -1
		for i, candidate := range top {
			if strings.HasPrefix(rest, candidate.Get("token").Str) && top[0].Get("logprob").Num-candidate.Get("logprob").Num < tie {
				at = i
			}
		}
		switch {
		case len(top) == 0:
		case at > 0 || rest == "" && text != "":
			return
		case at == 0:
			rest = strings.TrimPrefix(rest, top[0].Get("token").Str)
		default:
			t.Errorf("a %s request got %q, and %q when computed afresh: %v", c.kind, text, fresh, top)
			return
		}
	}
	if rest != "" || text == "" {
		t.Errorf("a %s request got %q, and %q when computed afresh", c.kind, text, fresh)
	}
}
