//go:build e2e

package table_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	openai "github.com/sashabaranov/go-openai"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig/rigtest"
	"rekindle/bench/table"
)

const plainFile = "plain.bin"

// slot has the engine save its slot to a plain file, or restore it.
func (c *contender) slot(b *testing.B, action string) {
	_, err := c.engine.Post(b.Context(), "/slots/0?action="+action, object{"filename": plainFile})
	must(b, err)
}

func (c *contender) plainFileBytes(b *testing.B) float64 {
	info, err := os.Stat(filepath.Join(c.slotDir, plainFile))
	must(b, err)
	return float64(info.Size())
}

// savedPrompt is one prompt whose KV the bare engine has in a plain file, and rekindle in its store.
type savedPrompt struct {
	label      string
	bare, ours *contender
	request    openai.ChatCompletionRequest
	memoryHit  bench.Reply
	around     func(trial func()) // runs each of rekindle's restores
}

func savePrompt(b *testing.B, label string, config backend.Config, context int) *savedPrompt {
	p := &savedPrompt{label: label, bare: withoutRekindle(b, "the bare engine", config), ours: newContender(b, "rekindle", config)}
	p.around = func(trial func()) { trial() }
	p.bare.restart(b, false)
	sizer, err := bench.NewSizer(b.Context(), p.bare.client, "m")
	must(b, err)
	p.request = bench.Question("m", sizer.Prompt(1, context-32), 2)
	if os.Getenv("PREFILL") == "" {
		fillSlot(b, p.bare, p.request)
	}
	p.bare.ask(b, p.request)
	p.memoryHit = p.bare.ask(b, p.request)
	p.bare.slot(b, "save")
	p.bare.Kill()
	p.teach(b, p.ours)
	return p
}

// teach has a contender save the prompt, which its engine gets from the plain file, to spare a prefill.
func (p *savedPrompt) teach(b *testing.B, c *contender) {
	c.restart(b, false)
	defer c.Kill()
	link := filepath.Join(c.slotDir, plainFile)
	must(b, os.Link(filepath.Join(p.bare.slotDir, plainFile), link))
	c.slot(b, "restore")
	must(b, os.Remove(link))
	p.repeat(b, c)
}

// repeat sends the prompt, and wants all that the memory hit gave.
func (p *savedPrompt) repeat(b *testing.B, c *contender) bench.Reply {
	reply := c.hit(b, p.request, p.memoryHit.PromptTokens-1)
	if reply.Text != p.memoryHit.Text {
		b.Fatalf("%s replied %q, but the memory hit was %q", c.name, reply.Text, p.memoryHit.Text)
	}
	return reply
}

// machineState is what a trial finds of the page cache and of free memory.
type machineState string

const (
	warmPageCache   machineState = "warm page cache"
	coldPageCache   machineState = "cold page cache"
	untouchedMemory machineState = "warm page cache, free memory untouched"
)

// restart leaves room ready for the KV in the page cache, the hand-over and the engine, unless memory is to stay untouched.
func (p *savedPrompt) restart(b *testing.B, c *contender, state machineState) {
	c.restart(b, state == coldPageCache)
	if state == untouchedMemory {
		table.AwaitColdMemory()
		return
	}
	table.TouchMemory(b, 512<<20+3*int64(p.bare.plainFileBytes(b)))
}

// besidePlainFile times rekindle's restore beside the engine's own.
func (p *savedPrompt) besidePlainFile(b *testing.B, rounds int, states ...machineState) {
	for _, state := range states {
		ttft := map[*contender]rigtest.Timings{}
		for round := range rounds {
			for _, c := range inTurn(round, p.ours, p.bare) {
				p.restart(b, c, state)
				var took time.Duration
				if c == p.bare {
					began := time.Now()
					c.slot(b, "restore")
					took = time.Since(began)
					took += p.repeat(b, c).TTFT
				} else {
					p.around(func() { took = p.repeat(b, c).TTFT })
				}
				ttft[c] = append(ttft[c], bench.Millis(took))
				c.Kill()
			}
		}
		table.Add(b, table.Row{
			What: fmt.Sprintf("Restart TTFT, %s, %s", p.label, state), Beside: "the engine's own restore",
			Unit: "ms", Ours: ttft[p.ours], Theirs: ttft[p.bare],
		})
	}
}

// besideHearth asks for the conversation's next turn, since hearth does not know a prompt that is merely repeated.
// It relays a stream in pieces of 8 KiB, so its TTFT grows with the reply, and one token is its best case.
func (p *savedPrompt) besideHearth(b *testing.B, hearth *contender, rounds, replyTokens int) {
	ttft := map[*contender]rigtest.Timings{}
	for round := range rounds {
		request := bench.Question("m", "", replyTokens)
		request.Messages = transcript(p.request.Messages).with("assistant", p.memoryHit.Text).with("user", fmt.Sprintf("%d, %d?", round, replyTokens))
		for _, c := range inTurn(round, p.ours, hearth) {
			p.restart(b, c, warmPageCache)
			ttft[c] = append(ttft[c], bench.Millis(c.hit(b, request, p.memoryHit.PromptTokens-1).TTFT))
			c.Kill()
		}
	}
	table.Add(b, table.Row{
		What: fmt.Sprintf("Restart TTFT, %s, next turn, %d-token reply", p.label, replyTokens), Beside: "hearth",
		Unit: "ms", Ours: ttft[p.ours], Theirs: ttft[hearth],
	})
}

func BenchmarkTableLlamaCpp(b *testing.B) {
	contexts, rounds := tableContexts(b), table.Rounds(b, 3)
	for _, context := range contexts {
		b.Run(bench.ContextLabel(context), func(b *testing.B) {
			p := savePrompt(b, "llama.cpp, "+bench.ContextLabel(context), enginetest.DemoLlamaCpp(b), context)
			b.Run("restore", func(b *testing.B) { p.besidePlainFile(b, rounds, warmPageCache, untouchedMemory) })
			b.Run("cold", func(b *testing.B) { p.besidePlainFile(b, rounds, coldPageCache) })
			b.Run("prewarmed", func(b *testing.B) {
				measurePrewarmed(b, "llama.cpp", p.ours.Rig, p.ours.client, rounds, p.request)
				p.ours.Prewarm = false
			})
			b.Run("hearth", func(b *testing.B) {
				hearth := withHearth(b, enginetest.DemoLlamaCpp(b))
				p.teach(b, hearth)
				p.besideHearth(b, hearth, rounds, 1)
				if context == contexts[(len(contexts)-1)/2] {
					p.besideHearth(b, hearth, rounds, 32)
				}
			})
		})
	}
}

// BenchmarkTableLargeKV restores as much KV as an 8B model has. On a GPU the demo's model is of that size already.
func BenchmarkTableLargeKV(b *testing.B) {
	config, context := enginetest.DemoLlamaCpp(b), slices.Max(tableContexts(b))
	if !onGPU() {
		config = enginetest.LlamaCpp(b, "thin-8b.gguf", "-np", "1", "-c", fmt.Sprint(context+256), "-t", "-1")
	}
	p := savePrompt(b, "llama.cpp, "+bench.ContextLabel(context)+" at 128 KiB a token", config, context)
	own := table.Row{What: "The proxy's peak memory in those restores, its own", Beside: "the KV", Unit: "MiB"}
	all := table.Row{What: "The same with the hand-over in memory", Beside: "the KV", Unit: "MiB"}
	p.around = func(trial func()) {
		peak := peakMemory(b, p.ours.Proxy().PID(), trial)
		own.Ours, all.Ours = append(own.Ours, peak.anonymous/(1<<20)), append(all.Ours, peak.total/(1<<20))
		own.Theirs = append(own.Theirs, p.bare.plainFileBytes(b)/(1<<20))
	}
	p.besidePlainFile(b, table.Rounds(b, 3), warmPageCache, coldPageCache)
	all.Theirs = own.Theirs
	table.Add(b, own)
	table.Add(b, all)
}

// BenchmarkTableWrites asks the kernel what the proxy and the engine write in one conversation, with the slot folder on disk.
func BenchmarkTableWrites(b *testing.B) {
	const systemTokens, turns, turnTokens, replyTokens = 1000, 20, 80, 8
	c := newContender(b, "rekindle", enginetest.DemoLlamaCpp(b))
	c.restart(b, false)
	table.DropPages(b, c.StoreDir) // fails if the folders are not on a disk
	sizer, err := bench.NewSizer(b.Context(), c.client, "m")
	must(b, err)
	must(b, c.Settle(b.Context()))
	written := func() float64 { return diskWrites(b, c.Proxy().PID()) + diskWrites(b, c.Engines()[0].PID) }

	before, chat := written(), transcript{}.with("system", bench.Text(0, sizer.Words(systemTokens)))
	for turn := range uint64(turns) {
		chat = chat.with("user", bench.Text(1+turn, sizer.Words(turnTokens)))
		chat = chat.with("assistant", c.ask(b, openai.ChatCompletionRequest{Model: "m", Messages: chat, MaxTokens: replyTokens}).Text)
	}
	total := written() - before
	c.slot(b, "save")
	final := c.plainFileBytes(b)
	if total < 0.9*final {
		b.Fatalf("only %.0f bytes were written for %.0f of KV", total, final)
	}
	table.Add(b, table.Row{
		What: "Written to disk-backed files in 20 turns, llama.cpp, hand-over included", Beside: "the final state",
		Unit: "MB", Ours: []float64{total / 1e6}, Theirs: []float64{final / 1e6},
	})
}

// BenchmarkLlamaCppOverhead sets requests that need no restore beside the bare engine's. Its prompts are short, where a fixed cost shows most.
func BenchmarkLlamaCppOverhead(b *testing.B) {
	const tokens = 256
	ours, bare := newContender(b, "rekindle", enginetest.DemoLlamaCpp(b)), withoutRekindle(b, "the bare engine", enginetest.DemoLlamaCpp(b))
	ours.restart(b, false)
	bare.restart(b, false)
	sizer, err := bench.NewSizer(b.Context(), bare.client, "m")
	must(b, err)
	cold, hits := map[*contender]rigtest.Timings{}, map[*contender]rigtest.Timings{}
	for round := range table.Rounds(b, 11) {
		request := bench.Question("m", sizer.Prompt(uint64(round), tokens), 4)
		for _, c := range inTurn(round, ours, bare) {
			first := c.ask(b, request)
			cold[c] = append(cold[c], bench.Millis(first.TTFT))
			hits[c] = append(hits[c], bench.Millis(c.hit(b, request, first.PromptTokens-1).TTFT))
		}
	}
	table.Add(b, table.Row{What: "Cold TTFT, llama.cpp, 256 tokens", Beside: bare.name, Unit: "ms", Ours: cold[ours], Theirs: cold[bare]})
	table.Add(b, table.Row{What: "Memory hit's TTFT, llama.cpp, 256 tokens", Beside: bare.name, Unit: "ms", Ours: hits[ours], Theirs: hits[bare]})
}
