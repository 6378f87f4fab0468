//go:build e2e

package e2e

import (
	"slices"
	"testing"

	"github.com/sashabaranov/go-openai"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

// BenchmarkVLLMFamilies sets each family behind rekindle beside a bare `vllm serve` that is asked directly.
func BenchmarkVLLMFamilies(b *testing.B) {
	for _, family := range vllmFamilies {
		b.Run(family.name, func(b *testing.B) {
			model, flags := enginetest.Model(b, family.model), append(family.allFlags(b), "--max-model-len", "8192")
			ours := pluginRig{model: model}
			var err error
			ours.Rig, err = rig.New(rig.Options{Binary: rigtest.Binary, Backends: []backend.Config{inOneProcess(b, rigtest.Binary, model, flags...)}})
			must(b, err)
			b.Cleanup(func() { must(b, ours.Close()) })
			must(b, ours.StartProxy())
			bare := start(b, rig.Options{NoPersist: true, Backends: []backend.Config{bareVLLM(b, model, flags)}}).Backends[0].URL
			must(b, ours.WaitReady(b.Context()))
			b.Run("Saving", func(b *testing.B) { measureSavingBesideBare(b, ours, bare) })
			b.Run("Reuse", func(b *testing.B) { measureReuseAndWrites(b, ours, bare) })
		})
	}
}

func bareVLLM(b *testing.B, model string, flags []string) backend.Config {
	config := inOneProcess(b, rigtest.Binary, model, append(flags, "--enable-prompt-tokens-details")...)
	launcher, arguments := slices.Index(config.Command, rigtest.Binary), slices.Index(config.Command, model)
	config.Command = slices.Replace(config.Command, launcher, arguments, enginetest.Tool(b, "vllm/bin/python"), "-m", "vllm.entrypoints.cli.main", "serve")
	config.Kind = "openai"
	return config
}

// measureSavingBesideBare sends cold requests in pairs, so that the second meets the save of the first.
// The sides take turns, and each ratio compares neighbours in time.
func measureSavingBesideBare(b *testing.B, ours pluginRig, bareURL string) {
	const rounds, replyTokens = 12, 48
	var ttft, rate [2][]float64
	for round := range rounds + 1 {
		for _, side := range []int{round % 2, 1 - round%2} {
			client := bench.NewClient([]string{bareURL, ours.URL}[side], "")
			client.IgnoreEOS = true
			for i := range 2 {
				seed := uint64(1000 + 4*round + 2*i)
				messages := transcript{}.with("system", tinyTokens(seed, 800)).with("user", tinyTokens(seed+1, 400))
				reply, err := client.Chat(b.Context(), openai.ChatCompletionRequest{Model: ours.model, Messages: messages, MaxTokens: replyTokens})
				must(b, err)
				if round > 0 { // the first only warms up
					ttft[side] = append(ttft[side], bench.Millis(reply.TTFT))
					rate[side] = append(rate[side], float64(reply.CompletionTokens-1)/(reply.Total-reply.TTFT).Seconds())
				}
			}
			client.Close()
			must(b, ours.Settle(b.Context()))
		}
	}
	for unit, sides := range map[string][2][]float64{"ttft": ttft, "tokens/s": rate} {
		var ratios []float64
		for i := range sides[0] {
			ratios = append(ratios, sides[1][i]/sides[0][i])
		}
		slices.Sort(ratios)
		b.Logf("%s: bare %.0f, saving %.0f; the ratios' quartiles are %.2f and %.2f", unit,
			bench.Summarize(sides[0]).P50, bench.Summarize(sides[1]).P50, ratios[len(ratios)/4], ratios[len(ratios)*3/4])
		b.ReportMetric(bench.Summarize(ratios).P50, unit+"÷bare")
	}
}

// measureReuseAndWrites holds a conversation of 20 turns and opens a second one, on both sides. Then ours is killed.
func measureReuseAndWrites(b *testing.B, ours pluginRig, bareURL string) {
	const turns, systemTokens, userTokens, replyTokens = 20, 2000, 150, 50
	askBare := func(body fields) pluginReply {
		reply, err := postForReply(bareURL+"/v1/chat/completions", body, nil)
		must(b, err)
		return reply
	}
	opening := func(seed uint64) fields {
		return ours.conversation(tinyTokens(1, systemTokens), tinyTokens(seed, userTokens), fields{"max_tokens": replyTokens, "ignore_eos": true})
	}
	body, before := opening(2), ours.stats(b).Cache.BytesWritten
	for turn := range turns {
		ours.chat(b, body)
		body = followUp(body, askBare(body).text, tinyTokens(uint64(100+turn), userTokens))
	}
	written := ours.stats(b).Cache.BytesWritten - before
	ours.chat(b, opening(3))
	askBare(opening(3))

	must(b, ours.Restart(b.Context()))
	b.ReportMetric(float64(ours.chat(b, body).cached), "next-turn-disk")
	b.ReportMetric(float64(askBare(body).cached), "next-turn-memory")
	// What the next turn has read is the conversation's final state.
	b.ReportMetric(float64(written)/gjson.GetBytes(ours.stats(b).Raw, "cache.bytes_read").Num, "written÷state")
	must(b, ours.Forget(b.Context()))
	b.ReportMetric(float64(ours.chat(b, opening(4)).cached), "new-conversation-disk")
	b.ReportMetric(float64(askBare(opening(4)).cached), "new-conversation-memory")
}
