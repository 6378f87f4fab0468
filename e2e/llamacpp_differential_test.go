//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/cache"
)

var (
	trafficSeeds = flag.Uint64("traffic-seeds", 1, "how many runs of random traffic each set-up of the differential tests gets")
	firstSeed    = flag.Uint64("first-seed", 1, "the seed of the first of them")
)

type trafficSetup struct {
	name, who, model, flags string
	engine                  func(testing.TB, string, ...string) backend.Config
}

func eachSetup(t *testing.T, setups []trafficSetup, compare func(*testing.T, trafficSetup, backend.Config, uint64)) {
	for i, setup := range setups {
		for seed := *firstSeed; seed < *firstSeed+*trafficSeeds; seed++ {
			t.Run(fmt.Sprintf("%s, %s, seed %d", setup.name, setup.who, seed), func(t *testing.T) {
				compare(t, setup, setup.engine(t, setup.model, append(strings.Fields("--metrics "+setup.flags), exactSums...)...), 100*seed+uint64(i))
			})
		}
	}
}

func thinkingFlags(t *testing.T) string {
	return "--skip-chat-parsing --chat-template-file " + enginetest.Model(t, "thinking-template.jinja")
}

// exchange is a request and how it went.
type exchange struct {
	call
	served
}

// play sends a client's requests one after another. Its history holds the replies that it got itself.
func play(tr *traffic, requests int, send func(call) served) (played []exchange) {
	for range requests {
		c := tr.next()
		played = append(played, exchange{c, send(c)})
		tr.answered(c, played[len(played)-1].text)
	}
	return played
}

// wantRightReplies checks every reply that is not the bare engine's to the same prompt. It needs the engines stopped.
func wantRightReplies(t *testing.T, config backend.Config, ours, bare []exchange, within float64) {
	started := false
	for i, got := range ours {
		if got.text == bare[i].text && string(got.body()) == string(bare[i].body()) {
			continue
		}
		if !started {
			startBare(t, config)
			started = true
		}
		t.Logf("reply %d is not the bare engine's", i)
		wantFreshReply(t, config.URL, got.call, got.text, within)
	}
}

func wantNoErrors(t *testing.T, r *rig.Rig) {
	t.Helper()
	if stats := settledStats(t, r); stats.Cache.Errors > 0 || gjson.GetBytes(stats.Raw, "cache.token_mismatches").Int() > 0 {
		t.Errorf("the cache had trouble: %s", gjson.GetBytes(stats.Raw, "cache"))
	}
}

// The engine's counter cannot tell a request's tokens from a next turn's, so here none is computed ahead. The test below has them.
func TestRandomTrafficIsNeverWorseOffThanOnTheBareEngine(t *testing.T) {
	eachSetup(t, []trafficSetup{
		{"dense", byUser, "dense-a.gguf", "", enginetest.LlamaCpp},
		{"hybrid", byRekindle, "hybrid.gguf", "", enginetest.LlamaCpp},
		{"sliding", byUser, "sliding.gguf", "", enginetest.LlamaCpp},
		{"qwen35 thinking one slot", byUser, "qwen35.gguf", "-np 1 " + thinkingFlags(t), enginetest.LlamaCpp},
		{"sliding thinking two slots", byRekindle, "sliding.gguf", "-np 2 " + thinkingFlags(t), enginetest.LlamaCpp},
		{"hybrid older build", byUser, "hybrid.gguf", "", enginetest.OlderLlamaCpp},
	}, func(t *testing.T, setup trafficSetup, config backend.Config, seed uint64) {
		const requests = 40
		bare := startBare(t, config)
		want := play(newTraffic(seed), requests, func(c call) served { return c.measure(t, config.URL, bare.Client) })
		bare.stop()

		r, engine := startEitherWay(t, setup.who, config, rig.Options{Settings: object{"cache": object{"prefill_next_turn": false}}})
		sent := 0
		got := play(newTraffic(seed), requests, func(c call) served {
			if sent++; sent%2 == 0 { // the others come before the save
				must(t, r.Settle(t.Context()))
			}
			return c.measure(t, r.URL, engine.Client)
		})
		ours, theirs, trace := 0, 0, ""
		for i, c := range got {
			ours, theirs = ours+c.computed, theirs+want[i].computed
			switch {
			case c.computed <= want[i].computed+cache.DefaultBlockTokens:
			case (c.kind == "edited" || c.kind == "changed end") && setup.name != "dense" && ours <= theirs:
				// Where the bare engine computed a message a second time, it left a checkpoint within it, which
				// an edit can then happen to follow. Only what rekindle has spared the engine may make up for that.
				t.Logf("request %d (%s) computed %d tokens more than on the bare engine", i, c.kind, c.computed-want[i].computed)
			default:
				t.Errorf("request %d (%s, %s) computed %d tokens, and %d on the bare engine", i, c.kind, c.api, c.computed, want[i].computed)
			}
			trace += fmt.Sprintf("\n%d %s %s: %d, bare %d", i, c.kind, c.api, c.computed, want[i].computed)
		}
		if t.Failed() {
			t.Log("tokens computed:", trace)
		}
		t.Logf("computed %d tokens, and the bare engine %d", ours, theirs)
		wantNoErrors(t, r)
		r.Kill()
		engine.stop()
		within := 0.0
		if setup.model == "sliding.gguf" || setup.name == "hybrid older build" {
			within = tie
		}
		wantRightReplies(t, config, got, want, within)
	})
}

// scopeOf is who a client is. The first two are the same, and so may share KV.
var scopeOf = []struct{ tenant, salt string }{{"a", ""}, {"a", ""}, {"a", "pepper"}, {"b", ""}}

func (c call) from(client int) call {
	if c.key = keyOf(scopeOf[client].tenant); scopeOf[client].salt != "" {
		c.fields = object{"cache_salt": scopeOf[client].salt}
	}
	return c
}

// playAtOnce gives each scope texts of its own, since the bare engine would share them.
func playAtOnce(t *testing.T, url string, seed uint64) [][]exchange {
	const requests = 10
	played := make([][]exchange, len(scopeOf))
	var clients sync.WaitGroup
	for client := range scopeOf {
		tr := newTraffic(10*seed + uint64(client))
		if client == 1 {
			tr.systems = newTraffic(10 * seed).systems
		}
		clients.Go(func() {
			played[client] = play(tr, requests, func(c call) served {
				text, _ := c.from(client).send(t, url)
				return served{text: text}
			})
		})
	}
	clients.Wait()
	return played
}

func TestRandomTrafficOfConcurrentTenantsCostsNoMoreThanBareAndSharesNothing(t *testing.T) {
	const room = "-c 16384 " // for all the clients' prompts at once
	eachSetup(t, []trafficSetup{
		{"dense", byRekindle, "dense-a.gguf", room, enginetest.LlamaCpp},
		{"dense", byUser, "dense-a.gguf", room, enginetest.LlamaCpp},
		{"hybrid thinking", byRekindle, "hybrid.gguf", room + thinkingFlags(t), enginetest.LlamaCpp},
		{"hybrid", byUser, "hybrid.gguf", room, enginetest.LlamaCpp},
		{"sliding", byUser, "sliding.gguf", room, enginetest.LlamaCpp},
	}, func(t *testing.T, setup trafficSetup, config backend.Config, seed uint64) {
		bare := startBare(t, config)
		want, theirs := playAtOnce(t, config.URL, seed), computedBy(t, bare.Client)
		bare.stop()

		r, engine := startEitherWay(t, setup.who, config, withTenants(rig.Options{}, "a", "b"))
		probed := computedBy(t, engine.Client)
		got := playAtOnce(t, r.URL, seed)
		must(t, r.Settle(t.Context()))
		ours := computedBy(t, engine.Client) - probed
		// The bare engine shares the template's opening between scopes, which rekindle must not.
		if t.Logf("computed %d tokens, and the bare engine %d", ours, theirs); ours > theirs+len(slices.Concat(got...))*openingTokens {
			t.Error("rekindle made the engine compute more")
		}

		// Three scopes now send one another's latest prompts, of which only the template's opening is their own.
		before, least := computedBy(t, engine.Client), 0
		var clients sync.WaitGroup
		for client, victim := range map[int]int{0: 2, 2: 3, 3: 1} {
			c := got[victim][len(got[victim])-1].call
			c.maxTokens, c.cancelled = 1, false
			least += promptTokens(t, engine.Client, c.chat) - openingTokens
			clients.Go(func() { c.from(client).send(t, r.URL) })
		}
		clients.Wait()
		if computed := computedBy(t, engine.Client) - before; computed < least {
			t.Errorf("the engine computed only %d of %d tokens that were another scope's", computed, least)
		}
		wantNoErrors(t, r)
		r.Kill()
		engine.stop()
		wantRightReplies(t, config, slices.Concat(got...), slices.Concat(want...), tie)
	})
}

// openingTokens covers the marker and the role with which every prompt begins.
const openingTokens = 8

func promptTokens(t *testing.T, engine *backend.Client, chat transcript) int {
	rendered, err := engine.Post(t.Context(), "/apply-template", object{"messages": chat})
	must(t, err)
	tokens, err := engine.Post(t.Context(), "/tokenize", object{"content": gjson.GetBytes(rendered, "prompt").Str})
	must(t, err)
	return int(gjson.GetBytes(tokens, "tokens.#").Int())
}
