//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"image/color"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
)

func eachKindOfState(b *testing.B, measure func(*testing.B, *rig.Rig)) {
	for _, model := range []string{"hybrid", "qwen35", "sliding"} {
		b.Run(model, func(b *testing.B) {
			measure(b, start(b, rig.Options{Backends: []backend.Config{enginetest.LlamaCpp(b, model+".gguf", "-np", "1", "-c", "17408")}}))
		})
	}
}

func askTiny(b *testing.B, url string, chat transcript) bench.Reply {
	b.Helper()
	client := bench.NewClient(url, "")
	defer client.Close()
	request := bench.Question("tiny", "", 8)
	request.Messages = chat
	reply, err := client.Chat(b.Context(), request)
	must(b, err)
	return reply
}

// BenchmarkStateTwentyTurns sets what a conversation writes and keeps beside the engine's own file of its last
// turn, with and without the checkpoints in that. It then asks for the next turn after kill -9.
func BenchmarkStateTwentyTurns(b *testing.B) {
	for _, shape := range []struct{ system, turn int }{{1000, 100}, {13800, 100}, {1000, 740}} {
		b.Run(fmt.Sprintf("%d+20x%d", shape.system, shape.turn), func(b *testing.B) {
			eachKindOfState(b, func(b *testing.B, r *rig.Rig) {
				chat := transcript{}.with("system", tinyText(0, shape.system))
				for turn := range uint64(20) {
					chat = chat.with("user", tinyText(1+turn, shape.turn))
					chat = chat.with("assistant", askTiny(b, r.URL, chat).Text)
					must(b, r.Settle(b.Context()))
				}
				post(b, r.Backends[0].URL, "/slots/0?action=save", object{"filename": "final"})
				file, err := os.ReadFile(filepath.Join(r.Backends[0].SlotDir, "final"))
				must(b, err)
				state, _, _ := bytes.Cut(file, []byte("SCKP\x01\x00\x00\x00"))
				written := float64(settledStats(b, r).Cache.BytesWritten)
				listed, err := backend.NewClient(r.URL, "").Post(b.Context(), "/admin/cache/ls", object{})
				must(b, err)
				kept := 0.0
				for _, size := range gjson.GetBytes(listed, "#.bytes").Array() {
					kept += size.Num
				}
				b.ReportMetric(written/float64(len(file)), "written/file")
				b.ReportMetric(kept/float64(len(file)), "kept/file")
				b.ReportMetric(written/float64(len(state)), "written/state")
				b.ReportMetric(kept/float64(len(state)), "kept/state")

				must(b, r.Restart(b.Context()))
				next := askTiny(b, r.URL, chat.with("user", tinyText(21, 20)))
				b.ReportMetric(100*float64(next.CachedTokens)/float64(next.PromptTokens), "%reused")
			})
		})
	}
}

// BenchmarkStateNewQuestion asks about a document twice, and a third time after kill -9.
func BenchmarkStateNewQuestion(b *testing.B) {
	eachKindOfState(b, func(b *testing.B, r *rig.Rig) {
		ask := func(seed uint64) bench.Reply {
			return askTiny(b, r.URL, userSays(tinyText(1, 2000)+tinyText(seed, 20)))
		}
		ask(2)
		ask(3)
		must(b, r.Settle(b.Context()))
		must(b, r.Restart(b.Context()))
		third := ask(4)
		b.ReportMetric(100*float64(third.CachedTokens)/float64(third.PromptTokens), "%reused")
	})
}

// BenchmarkStateMemoryHit times the follow-ups of one conversation, through rekindle and on the bare engine by turns.
func BenchmarkStateMemoryHit(b *testing.B) {
	const rounds, turns = 4, 8
	for _, model := range []string{"hybrid", "qwen35", "sliding"} {
		b.Run(model, func(b *testing.B) {
			followUps := func(url string) (times []time.Duration) {
				chat := userSays(tinyText(1, 4000))
				for turn := range uint64(turns + 1) {
					reply := askTiny(b, url, chat)
					chat, times = chat.with("assistant", reply.Text).with("user", tinyText(2+turn, 40)), append(times, reply.TTFT)
					time.Sleep(150 * time.Millisecond) // the user reads, and the turn is saved
				}
				return times[1:]
			}
			var bare, proxied []time.Duration
			for range rounds {
				config := enginetest.LlamaCpp(b, model+".gguf")
				engine := startBare(b, config)
				bare = append(bare, followUps(config.URL)...)
				engine.stop()
				r := start(b, rig.Options{Backends: []backend.Config{config}})
				proxied = append(proxied, followUps(r.URL)...)
				r.Kill()
			}
			middle := func(times []time.Duration) float64 {
				return 1000 * slices.Sorted(slices.Values(times))[len(times)/2].Seconds()
			}
			b.ReportMetric(middle(bare), "bare-ms")
			b.ReportMetric(middle(proxied), "rekindle-ms")
			b.ReportMetric(middle(proxied)/middle(bare), "ratio")
		})
	}
}

// BenchmarkTrainedVisionModel needs backend/llamacpp/setup/vision.sh. It fails if the model names a wrong colour.
func BenchmarkTrainedVisionModel(b *testing.B) {
	r := start(b, rig.Options{Backends: []backend.Config{
		enginetest.LlamaCpp(b, "smolvlm.gguf", "--mmproj", enginetest.Model(b, "smolvlm-projector.gguf"), "-t", "2", "--no-warmup"),
	}})
	ask := func(unit string, fill color.Color, name string) {
		began := time.Now()
		reply := post(b, r.URL, chatAPI, aboutPicture(strings.Repeat("Look closely at the picture. ", 10), picture(b, 256, fill), "What color is the square? Answer in one word."))
		b.ReportMetric(1000*time.Since(began).Seconds(), unit)
		b.Logf("%s: %q, with %d of %d tokens cached", unit, textOf(reply), cachedOf(reply), reply.Get("usage.prompt_tokens").Int())
		if !strings.Contains(strings.ToLower(textOf(reply)), name) {
			b.Errorf("the square is %s", name)
		}
		must(b, r.Settle(b.Context()))
	}
	ask("cold-ms", red, "red")
	ask("memory-ms", red, "red")
	must(b, r.Restart(b.Context()))
	ask("restart-ms", red, "red")
	must(b, r.Restart(b.Context()))
	ask("other-image-ms", blue, "blue")
}
