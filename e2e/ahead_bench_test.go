//go:build e2e

package e2e

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/bench/table"
)

// BenchmarkNextTurn measures what a thinking chat's next turn computes, and what the work ahead costs a request that meets it.
func BenchmarkNextTurn(b *testing.B) {
	for _, engine := range []struct {
		name  string
		start func(*testing.B) pluginRig
	}{
		{"llama.cpp", func(b *testing.B) pluginRig { return startThinkingLlamaCpp(b, enginetest.LlamaCpp, "dense-a.gguf") }},
		{"llama.cpp hybrid", func(b *testing.B) pluginRig { return startThinkingLlamaCpp(b, enginetest.LlamaCpp, "hybrid.gguf") }},
		{"vLLM", func(b *testing.B) pluginRig { return startPlugin(b, inOneProcess, "dense-a") }},
		{"mlx-lm", func(b *testing.B) pluginRig { return startPlugin(b, enginetest.MLX, "dense-a") }},
		{"vllm-mlx", func(b *testing.B) pluginRig { return startPlugin(b, enginetest.VLLMMLX, "dense-a") }},
	} {
		b.Run(engine.name, func(b *testing.B) { benchNextTurn(b, engine.name, engine.start(b)) })
	}
}

func benchNextTurn(b *testing.B, engine string, p pluginRig) {
	const answerTokens = 600
	computed := table.Row{What: "Tokens computed in a thinking chat's next turn, " + engine, Beside: "the bare engine", Unit: "tokens"}
	ttft := table.Row{What: "TTFT of a request that meets a next turn's prefill, " + engine, Beside: "the same when idle", Unit: "ms"}
	ask := func(url string, body fields) (pluginReply, float64) {
		started := time.Now()
		reply, err := postForReply(url+"/v1/chat/completions", body, nil)
		must(b, err)
		return reply, float64(time.Since(started).Microseconds()) / 1000
	}
	for round := range uint64(table.Rounds(b, 5)) {
		short := func(seed uint64) fields {
			return p.conversation(tinyTokens(seed+10*round, 200), "hi", fields{"max_tokens": 1})
		}
		opening := func(seed uint64) fields {
			return p.conversation(tinyTokens(seed+10*round, 1000), "hi", thinking, fields{"max_tokens": answerTokens})
		}
		nextTurn := func(url string, body fields, first pluginReply) float64 {
			reply, _ := ask(url, with(followUp(body, first.text, tinyTokens(0, 20)), fields{"max_tokens": 1}))
			must(b, p.Settle(b.Context()))
			return float64(reply.prompt - reply.cached)
		}
		first, _ := ask(p.URL, opening(1))
		time.Sleep(105*time.Millisecond + rand.N(20*time.Millisecond)) // the work begins after 100 ms without a request
		_, busy := ask(p.URL, short(2))
		if p.stats(b).Cache.PendingSaves == 0 {
			b.Fatal("the work had ended before the request came")
		}
		must(b, p.Settle(b.Context()))
		computed.Ours = append(computed.Ours, nextTurn(p.URL, opening(1), first))
		time.Sleep(100 * time.Millisecond)
		_, idle := ask(p.URL, short(3))
		must(b, p.Settle(b.Context()))
		ttft.Ours, ttft.Theirs = append(ttft.Ours, busy), append(ttft.Theirs, idle)
		first, _ = ask(p.Backends[0].URL, opening(4))
		computed.Theirs = append(computed.Theirs, nextTurn(p.Backends[0].URL, opening(4), first))
	}
	table.Add(b, computed)
	table.Add(b, ttft)
}

// BenchmarkPrefilledTwice plays a coding agent that has a large model for its task and a small one for side
// requests. The two share one engine's room, and everything is killed three times, between two turns.
func BenchmarkPrefilledTwice(b *testing.B) {
	row := table.Row{What: "Prefilled twice, coding agent with two models and three kills", Beside: "all prompt tokens", Unit: "tokens"}
	for range table.Rounds(b, 1) {
		var group []backend.Config
		for _, model := range []string{"hybrid", "dense-a"} {
			config := enginetest.LlamaCpp(b, model+".gguf", "-c", "16384", "-np", "1", "--chat-template-file", enginetest.Model(b, "tools-template.jinja"))
			config.OnDemand, config.Group, config.Models = true, "gpu", map[string]string{model: model}
			group = append(group, config)
		}
		r := start(b, rig.Options{Backends: group, Prewarm: true})
		twice, all := playAgent(b, r)
		row.Ours, row.Theirs = append(row.Ours, twice), append(row.Theirs, all)
	}
	table.Add(b, row)
}

// playAgent counts for itself too, from the engine's own figures: what an earlier prompt had, less what was cached.
func playAgent(b *testing.B, r *rig.Rig) (twice, all float64) {
	task := []object{{"role": "system", "content": tinyText(1, 3000)}, {"role": "user", "content": tinyText(2, 100)}}
	var earlier, counted int
	for turn := range uint64(40) {
		reply := post(b, r.URL, "/v1/chat/completions", object{"model": "hybrid", "messages": task, "max_tokens": 60, "ignore_eos": true})
		counted += max(earlier-cachedOf(reply), 0)
		earlier = int(reply.Get("usage.prompt_tokens").Int())
		task = append(task, object{"role": "assistant", "content": textOf(reply)}, object{"role": "user", "content": tinyText(10+turn, 150)})
		if turn%4 == 1 {
			side := []object{{"role": "system", "content": tinyText(3, 800)}, {"role": "user", "content": tinyText(100+turn, 100)}}
			post(b, r.URL, "/v1/chat/completions", object{"model": "dense-a", "messages": side})
		}
		if turn%10 == 8 && turn < 30 {
			must(b, r.Settle(b.Context()))
			must(b, r.Restart(b.Context()))
		}
	}
	reuse := gjson.GetBytes(settledStats(b, r).Raw, "reuse")
	fmt.Printf("By the engine's own counts, the task's model computed %d tokens again.\n", counted)
	return reuse.Get("prefilled_twice").Num, reuse.Get("prompt_tokens").Num
}
