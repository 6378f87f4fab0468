//go:build e2e

package table_test

import (
	"cmp"
	"fmt"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sashabaranov/go-openai"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig/rigtest"
	"rekindle/bench/table"
)

// BenchmarkLoadTwelveChats counts, by the engine's own counter, what 12 chats at once under one system prompt make it compute.
func BenchmarkLoadTwelveChats(b *testing.B) {
	play := func(c *contender) (computed float64, failed int64) {
		must(b, c.Launch(b.Context()))
		defer c.Kill()
		before := rigtest.ComputedBy(b, c.engine)
		var failures atomic.Int64
		var chats sync.WaitGroup
		for i := range uint64(12) {
			chats.Go(func() {
				chat := transcript{}.with("system", rigtest.TinyText(0, 1500)).with("user", rigtest.TinyText(100*i+1, 150))
				for turn := range uint64(4) {
					reply, err := c.client.Chat(b.Context(), openai.ChatCompletionRequest{Model: "m", Messages: chat, MaxTokens: 12})
					if err != nil {
						failures.Add(1)
					}
					chat = chat.with("assistant", reply.Text).with("user", rigtest.TinyText(100*i+2+turn, 40))
				}
			})
		}
		chats.Wait()
		return float64(rigtest.ComputedBy(b, c.engine) - before), failures.Load()
	}
	for _, model := range []string{"dense-a", "hybrid", "sliding"} {
		config := enginetest.LlamaCpp(b, model+".gguf", "--metrics", "-c", "16384")
		bare, bareFailed := play(withoutRekindle(b, "the bare engine", config))
		for _, who := range []string{"rekindle's flags", "default flags"} {
			if who == "default flags" {
				config.Command = append(config.Command, "--cache-ram", "8192")
			}
			ours, failed := play(newContender(b, "rekindle", config))
			table.Add(b, table.Row{
				What: fmt.Sprintf("Computed for 12 chats, %s, %s; %d of 48 failed", model, who, failed), Beside: fmt.Sprintf("the bare engine; %d failed", bareFailed),
				Unit: "tokens", Ours: []float64{ours}, Theirs: []float64{bare},
			})
		}
	}
}

// longChat is a conversation with one engine.
type longChat struct {
	*contender
	chat transcript
}

// newLongChat has its context in the engine. An 8B model's would take a CPU many minutes, so that one is made up.
func newLongChat(b *testing.B, c *contender, model string, seed uint64, tokens int) *longChat {
	a := &longChat{c, transcript{}.with("system", rigtest.TinyText(seed, tokens))}
	if model == "thin-8b" {
		fillSlot(b, c, openai.ChatCompletionRequest{Messages: a.chat})
		must(b, os.Remove(c.slotDir+"/"+plainFile))
	}
	a.turn(b)
	must(b, c.Settle(b.Context()))
	return a
}

// turn does not wait for a save.
func (a *longChat) turn(b *testing.B) bench.Reply {
	a.chat = a.chat.with("user", rigtest.TinyText(uint64(len(a.chat)), 2))
	reply, err := a.client.Chat(b.Context(), openai.ChatCompletionRequest{Model: "m", Messages: a.chat, MaxTokens: 1})
	must(b, err)
	a.chat = a.chat.with("assistant", reply.Text)
	return reply
}

func (a *longChat) quickTurns(b *testing.B, turns int) (meanTTFT float64) {
	for range turns {
		time.Sleep(50 * time.Millisecond) // its tool runs
		meanTTFT += bench.Millis(a.turn(b).TTFT) / float64(turns)
	}
	return meanTTFT
}

func eachLongContext(b *testing.B, measure func(b *testing.B, model string, tokens int, config backend.Config)) {
	contexts, err := bench.ParseContexts(cmp.Or(os.Getenv("CONTEXTS"), "4k,32k"))
	must(b, err)
	for _, model := range []string{"thin-8b", "hybrid", "sliding"} {
		for _, tokens := range contexts {
			b.Run(model+" "+bench.ContextLabel(tokens), func(b *testing.B) {
				const turnsRoom = 1024
				measure(b, model, tokens-turnsRoom, enginetest.LlamaCpp(b, model+".gguf", "-np", "1", "-c", fmt.Sprint(tokens), "-t", "2"))
			})
		}
	}
}

// bothSides starts the engine twice. One is idle while the other is measured.
func bothSides(b *testing.B, config backend.Config) (ours, bare *contender) {
	ours, bare = newContender(b, "rekindle", config), withoutRekindle(b, "the bare engine", config)
	ours.restart(b, false)
	bare.restart(b, false)
	return ours, bare
}

// BenchmarkLoadQuickTurns times an agent whose tools answer in 50 ms.
func BenchmarkLoadQuickTurns(b *testing.B) {
	eachLongContext(b, func(b *testing.B, model string, tokens int, config backend.Config) {
		oursSide, bareSide := bothSides(b, config)
		ours, bare := newLongChat(b, oursSide, model, 1, tokens), newLongChat(b, bareSide, model, 1, tokens)
		times := map[*longChat][]float64{}
		for round := range table.Rounds(b, 3) {
			for _, a := range inTurn(round, ours, bare) {
				times[a] = append(times[a], a.quickTurns(b, 5))
				must(b, a.Settle(b.Context()))
			}
		}
		table.Add(b, table.Row{What: "A quick turn's TTFT, " + b.Name()[len("BenchmarkLoadQuickTurns/"):], Beside: bare.name, Unit: "ms", Ours: times[ours], Theirs: times[bare]})
	})
}

// breakLinks stands in front of an engine, and makes links to rekindle's memory lead nowhere, as they do in another container.
func breakLinks(b *testing.B, engine backend.Config) string {
	target, err := url.Parse(engine.URL)
	must(b, err)
	front := httptest.NewServer(&httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(target)
		r.Out.Close = true
		names, _ := filepath.Glob(filepath.Join(engine.SlotDir, "*.slot")) // the pattern is sound
		for _, path := range names {
			if _, err := os.Readlink(path); err == nil && os.Remove(path) == nil {
				_ = os.Symlink("/proc/0/fd/9/slot", path) // the benchmark checks that files were used
			}
		}
	}})
	b.Cleanup(front.Close)
	return front.URL
}

// BenchmarkLoadCopies counts the bytes that the engine copies out in 20 quick turns and the rest after them.
func BenchmarkLoadCopies(b *testing.B) {
	eachLongContext(b, func(b *testing.B, model string, tokens int, config backend.Config) {
		bare := withoutRekindle(b, "the engine", config)
		bare.restart(b, false)
		for seed, way := range []string{"link", "file"} {
			behind := backend.Config{URL: bare.engine.Base(), SlotDir: bare.slotDir}
			if way == "file" {
				behind.URL = breakLinks(b, behind)
			}
			c := newContender(b, "rekindle", behind)
			c.restart(b, false)
			a := newLongChat(b, c, model, uint64(seed), tokens)
			before := rigtest.SettledStats(b, c.Rig).Cache.HandoverBytes
			a.quickTurns(b, 20)
			copied := rigtest.SettledStats(b, c.Rig).Cache.HandoverBytes - before
			c.Kill()
			if way == "file" && !strings.Contains(c.Log(), "cannot follow a link") {
				b.Fatal("the hand-over was no file on a disk; set TMPDIR to a folder on one")
			}
			bare.slot(b, "save")
			table.Add(b, table.Row{
				What: fmt.Sprintf("Copied out in 20 quick turns, %s, by %s", b.Name()[len("BenchmarkLoadCopies/"):], way), Beside: "the final state",
				Unit: "MB", Ours: []float64{float64(copied) / 1e6}, Theirs: []float64{c.plainFileBytes(b) / 1e6},
			})
		}
	})
}

// BenchmarkLoadSwitch has two long conversations take turns in one slot, with no pause. The bare engine uses its RAM cache.
func BenchmarkLoadSwitch(b *testing.B) {
	eachLongContext(b, func(b *testing.B, model string, tokens int, config backend.Config) {
		ours, bare := bothSides(b, config)
		chats, times := map[*contender][]*longChat{}, map[*contender][]float64{}
		for _, c := range []*contender{ours, bare} {
			for seed := range uint64(2) {
				chats[c] = append(chats[c], newLongChat(b, c, model, seed, tokens))
				c.ask(b, bench.Question("m", " aa", 1)) // this moves it out of the slot
			}
		}
		for round := range table.Rounds(b, 3) {
			for _, c := range inTurn(round, ours, bare) {
				chats[c][1].turn(b)
				mean := 0.0
				for _, a := range []*longChat{chats[c][0], chats[c][1], chats[c][0], chats[c][1]} {
					reply := a.turn(b)
					if mean += bench.Millis(reply.TTFT) / 4; reply.CachedTokens < tokens {
						b.Fatalf("%s missed: %d tokens were cached", c.name, reply.CachedTokens)
					}
				}
				times[c] = append(times[c], mean)
				must(b, c.Settle(b.Context()))
			}
		}
		table.Add(b, table.Row{What: "TTFT after a switch, " + b.Name()[len("BenchmarkLoadSwitch/"):], Beside: "the engine's RAM cache", Unit: "ms", Ours: times[ours], Theirs: times[bare]})
	})
}
