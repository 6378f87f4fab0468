//go:build e2e

package table_test

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	openai "github.com/sashabaranov/go-openai"

	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/simulate"
	"rekindle/bench/table"
	"rekindle/bench/trace"
	"rekindle/cache/evict"
)

const (
	agentTrace = "weka-claude-code.jsonl"
	noTraces   = "set TRACES to a folder of traces; docs/figures.md says where to get them"
)

// BenchmarkTableHits simulates every trace in the folder TRACES.
func BenchmarkTableHits(b *testing.B) {
	folder := os.Getenv("TRACES")
	if folder == "" {
		table.Skip(b, "Token hits", noTraces)
	}
	entries, err := os.ReadDir(folder)
	must(b, err)
	entries = slices.DeleteFunc(entries, func(entry os.DirEntry) bool { return !strings.Contains(entry.Name(), ".jsonl") })
	if len(entries) == 0 {
		b.Fatalf("%s has no .jsonl file; %s", folder, noTraces)
	}
	for _, entry := range entries {
		capacities := []int64{1e6, 4e6, 16e6}
		if entry.Name() == agentTrace {
			capacities = []int64{250e3, 500e3, 1e6}
		}
		file := trace.File{Path: filepath.Join(folder, entry.Name())}
		result, err := simulate.Run(b.Context(), file.Requests(), []string{evict.Standard, evict.LRU}, capacities)
		must(b, err)
		for _, point := range result.Points {
			beside := "LRU"
			if point.Optimum != nil {
				beside += fmt.Sprintf(" (the optimum is %.1f %%)", 100**point.Optimum)
			}
			name, _, _ := strings.Cut(entry.Name(), ".jsonl")
			table.Add(b, table.Row{
				What: fmt.Sprintf("Token hits, %s, %gM tokens, default policy", name, float64(point.Capacity)/1e6), Beside: beside,
				Unit: "%", Ours: []float64{100 * point.Rates[evict.Standard]}, Theirs: []float64{100 * point.Rates[evict.LRU]},
			})
		}
	}
}

// BenchmarkTableAgent plays the start of the coding agents' trace, with three kill -9s, to an engine
// whose memory holds only some of the conversations. The contenders take turns at every request.
func BenchmarkTableAgent(b *testing.B) {
	const what, kills = "Sum of TTFT, coding agents", 3
	if os.Getenv("TRACES") == "" {
		table.Skip(b, what, noTraces)
	}
	file := trace.File{Path: filepath.Join(os.Getenv("TRACES"), agentTrace), Limit: int(math.Ceil(numberSetting(b, "REQUESTS", 48)))}
	total, err := file.Count(b.Context())
	must(b, err)
	scale := numberSetting(b, "SCALE", 0.01)
	config := enginetest.DemoLlamaCpp(b, "--cache-ram", fmt.Sprintf("%.0f", numberSetting(b, "CACHE_RAM", 48)))
	ours, bare, hearth := newContender(b, "rekindle", config), withoutRekindle(b, "the bare engine", config), withHearth(b, config)
	ours.Prewarm = true // the default
	bare.restart(b, false)
	sizer, err := bench.NewSizer(b.Context(), bare.client, "m")
	must(b, err)

	type tally struct {
		chats                   agentChats
		seconds, cached, tokens float64
	}
	tallies, sent, starts := map[*contender]*tally{ours: {}, bare: {}, hearth: {}}, 0, 0
	for request, err := range file.Requests() {
		must(b, err)
		if sent >= starts*total/(kills+1) {
			starts++
			for c := range tallies {
				c.restart(b, false)
			}
		}
		for _, c := range inTurn(sent, ours, bare, hearth) {
			t := tallies[c]
			t.chats.send(request, sizer, scale, func(chat transcript) string {
				reply := c.ask(b, openai.ChatCompletionRequest{Model: "m", Messages: chat, MaxTokens: 1})
				t.seconds += reply.TTFT.Seconds()
				t.cached += float64(reply.CachedTokens)
				t.tokens += float64(reply.PromptTokens)
				return reply.Text
			})
		}
		sent++
	}
	for _, peer := range []*contender{bare, hearth} {
		mine, theirs := tallies[ours], tallies[peer]
		table.Add(b, table.Row{
			What: fmt.Sprintf("%s, %d requests × %g, three kills", what, total, scale), Beside: peer.name,
			Unit: "s", Ours: []float64{mine.seconds}, Theirs: []float64{theirs.seconds},
		})
		table.Add(b, table.Row{
			What: "Token hits in those requests", Beside: peer.name,
			Unit: "%", Ours: []float64{100 * mine.cached / mine.tokens}, Theirs: []float64{100 * theirs.cached / theirs.tokens},
		})
	}
}

// agentChats turns a trace's blocks into conversations, with the replies that one contender gave.
// `rekindle replay` sends each prompt as a single message, and hearth knows a prefix only by whole messages.
type agentChats []agentChat

type agentChat struct {
	blocks   []uint64
	messages transcript // the reply included
}

// send continues the earlier request that has most blocks in common with this one, and adds the other blocks as a new message.
// A request whose last block has changed still counts, since that block held the start of the reply.
func (chats *agentChats) send(request trace.Request, sizer bench.Sizer, scale float64, ask func(transcript) string) {
	var previous agentChat
	for _, earlier := range *chats {
		kept := len(earlier.blocks) - 1 // equal names mean an equal prefix
		if kept > 0 && len(previous.blocks) <= kept && kept < len(request.Blocks) && earlier.blocks[kept-1] == request.Blocks[kept-1] {
			previous = earlier
		}
	}
	tokens := float64((len(request.Blocks)-len(previous.blocks))*request.BlockTokens) * scale
	chat := previous.messages.with("user", bench.Text(uint64(len(*chats)), max(1, sizer.Words(int(tokens)))))
	*chats = append(*chats, agentChat{request.Blocks, chat.with("assistant", ask(chat))})
}
