//go:build e2e

package e2e

import (
	"cmp"
	"fmt"
	"net/http/httptest"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sashabaranov/go-openai"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/table"
)

// BenchmarkLoadTwelveChats counts, by the engine's own counter, what 12 chats at once under one system prompt make it compute.
func BenchmarkLoadTwelveChats(b *testing.B) {
	play := func(url string, engine bareEngine) (computed float64, failed int64) {
		defer engine.stop()
		before, client := computedBy(b, engine.Client), bench.NewClient(url, "")
		defer client.Close()
		var failures atomic.Int64
		var chats sync.WaitGroup
		for i := range uint64(12) {
			chats.Go(func() {
				chat := transcript{}.with("system", tinyText(0, 1500)).with("user", tinyText(100*i+1, 150))
				for turn := range uint64(4) {
					reply, err := client.Chat(b.Context(), openai.ChatCompletionRequest{Model: "m", Messages: chat, MaxTokens: 12})
					if err != nil {
						failures.Add(1)
					}
					chat = chat.with("assistant", reply.Text).with("user", tinyText(100*i+2+turn, 40))
				}
			})
		}
		chats.Wait()
		return float64(computedBy(b, engine.Client) - before), failures.Load()
	}
	for _, model := range []string{"dense-a", "hybrid", "sliding"} {
		config := enginetest.LlamaCpp(b, model+".gguf", "--metrics", "-c", "16384")
		bare, bareFailed := play(config.URL, startBare(b, config))
		for _, who := range []string{byRekindle, byUser} {
			r, engine := startEitherWay(b, who, config, rig.Options{})
			ours, failed := play(r.URL, engine)
			r.Kill()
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
	a := &longChat{c, transcript{}.with("system", tinyText(seed, tokens))}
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
	a.chat = a.chat.with("user", tinyText(uint64(len(a.chat)), 2))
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

// BenchmarkLoadCopies counts the bytes that the engine copies out in 20 quick turns and the rest after them.
func BenchmarkLoadCopies(b *testing.B) {
	eachLongContext(b, func(b *testing.B, model string, tokens int, config backend.Config) {
		engine := startBare(b, config)
		for _, way := range []string{"link", "file"} {
			front := httptest.NewServer(&callLog{config: config, apart: way == "file"})
			b.Cleanup(front.Close)
			c := newContender(b, "rekindle", backend.Config{URL: front.URL, SlotDir: config.SlotDir})
			c.engine = engine.Client
			c.restart(b, false)
			a := newLongChat(b, c, model, uint64(len(way)+int(way[0])), tokens)
			before := settledStats(b, c.Rig).Cache.HandoverBytes
			a.quickTurns(b, 20)
			copied := settledStats(b, c.Rig).Cache.HandoverBytes - before
			c.Kill()
			c.slot(b, "save")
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
