//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"sync"
	"testing"
	"time"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/table"
)

// BenchmarkUnstreamedTTFT sets the ttft_ms of unstreamed chats beside that of streamed ones, which alternate with them.
func BenchmarkUnstreamedTTFT(b *testing.B) {
	b.Run("llama.cpp", func(b *testing.B) {
		r := start(b, rig.Options{Backends: []backend.Config{enginetest.LlamaCpp(b, "dense-a.gguf", "-np", "1")}})
		compareTTFTs(b, "llama.cpp", r.URL, "m", tinyText)
	})
	b.Run("Ollama", func(b *testing.B) {
		o := newOllama(b, true)
		o.create("m", "dense-a.gguf")
		compareTTFTs(b, "Ollama", o.url, "m", tinyText)
	})
	for name, engine := range map[string]engineConfig{"vLLM": enginetest.VLLM, "mlx-lm": enginetest.MLX, "vllm-mlx": enginetest.VLLMMLX} {
		b.Run(name, func(b *testing.B) {
			p := startPlugin(b, engine, "dense-a")
			compareTTFTs(b, name, p.URL, p.model, tinyTokens)
		})
	}
}

func compareTTFTs(b *testing.B, engine, url, model string, text func(uint64, int) string) {
	client := backend.NewClient(url, "")
	defer client.Close()
	ask := func(prompt string, stream bool) float64 {
		_, err := client.Post(b.Context(), chatAPI, object{"model": model, "messages": userSays(prompt), "max_tokens": 32, "temperature": 0, "stream": stream})
		must(b, err)
		ttft := statsAt(b, url).Recent[0].TTFT
		until(b, func() bool { return statsAt(b, url).Cache.PendingSaves == 0 })
		return ttft
	}
	ask(text(0, 1500), true)
	cold, hits := map[bool][]float64{}, map[bool][]float64{}
	for round := range table.Rounds(b, 9) {
		for i, stream := range []bool{round%2 == 0, round%2 == 1} {
			prompt := text(uint64(1+2*round+i), 1500)
			cold[stream] = append(cold[stream], ask(prompt, stream))
			hits[stream] = append(hits[stream], ask(prompt, stream))
		}
	}
	table.Add(b, table.Row{What: "Unstreamed `ttft_ms` on " + engine + ", cold", Beside: "streamed", Unit: "ms", Ours: cold[false], Theirs: cold[true]})
	table.Add(b, table.Row{What: "Unstreamed `ttft_ms` on " + engine + ", a memory hit", Beside: "streamed", Unit: "ms", Ours: hits[false], Theirs: hits[true]})
}

var savedTokens = flag.Int("saved-tokens", 600, "the length of the shortest chat in BenchmarkTimeSaved; the longest has 2.5 times as many")

// The bursts of BenchmarkTimeSaved. Each is for one model, whose engine has just been swapped in, restarted, or left running.
var bursts = []struct {
	model   string
	restart bool
}{{"a", false}, {"b", false}, {"a", false}, {"a", false}, {"a", true}, {"b", false}}

// timeBurst has four chats under one system prompt send their next turns at once, half of them streamed.
func timeBurst(b *testing.B, url string, burst int) time.Duration {
	client := backend.NewClient(url, "")
	defer client.Close()
	began := time.Now()
	var clients sync.WaitGroup
	for chat := range uint64(4) {
		messages := transcript{}.with("system", tinyText(9, 400)).with("user", tinyText(chat, *savedTokens*(2+int(chat))/2))
		for turn := range uint64(burst) {
			messages = messages.with("assistant", tinyText(20+turn, 8)).with("user", tinyText(40+turn, 10))
		}
		clients.Go(func() {
			if _, err := client.Post(b.Context(), chatAPI, object{"model": bursts[burst].model, "messages": messages, "max_tokens": 8, "stream": chat%2 == 0}); err != nil {
				b.Error(err)
			}
		})
	}
	clients.Wait()
	return time.Since(began)
}

// BenchmarkTimeSaved sets disk_ms beside how much sooner the same traffic ends than on bare llama.cpp, engines' starts included.
func BenchmarkTimeSaved(b *testing.B) {
	engineFor := func(model string) backend.Config {
		return enginetest.LlamaCpp(b, "dense-"+model+".gguf", "-c", fmt.Sprint(4000+7**savedTokens))
	}
	bare := func() (took time.Duration) {
		engine := bareEngine{stop: func() {}}
		for i, burst := range bursts {
			began := time.Now()
			if i == 0 || burst.restart || burst.model != bursts[i-1].model {
				engine.stop()
				engine = startBare(b, engineFor(burst.model))
			}
			took += time.Since(began) + timeBurst(b, engine.Base(), i)
		}
		engine.stop()
		return took
	}
	ours := func() (took time.Duration, saved float64) {
		var group []backend.Config
		for _, model := range []string{"a", "b"} {
			config := engineFor(model)
			config.OnDemand, config.Group, config.Models = true, "gpu", map[string]string{model: model}
			group = append(group, config)
		}
		r := start(b, rig.Options{Backends: group})
		defer r.Kill()
		for i, burst := range bursts {
			if burst.restart {
				must(b, r.Settle(b.Context()))
				must(b, r.Restart(b.Context()))
			}
			took += timeBurst(b, r.URL, i)
		}
		return took, statsAt(b, r.URL).Saved.DiskMillis
	}
	var said, gained []float64
	for range table.Rounds(b, 3) {
		without := bare()
		with, saved := ours()
		said, gained = append(said, saved), append(gained, bench.Millis(without-with))
		fmt.Printf("The traffic took %v on the bare engine, and %v with rekindle\n", without.Round(time.Millisecond), with.Round(time.Millisecond))
	}
	table.Add(b, table.Row{What: "Time saved by `/stats`, with queues, swaps and a restart", Beside: "the gain over bare llama.cpp", Unit: "ms", Ours: said, Theirs: gained})
}
