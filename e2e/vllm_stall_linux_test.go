//go:build e2e

package e2e

import (
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sashabaranov/go-openai"

	"rekindle/bench"
	"rekindle/bench/table"
)

// BenchmarkTableStall times a reply straight from vLLM while the proxy is stopped, and while it runs.
// Twice a second another request arrives with a ticket, which makes the connector call the proxy.
func BenchmarkTableStall(b *testing.B) {
	const replyTokens = 2000
	p := startPlugin(b, inOneProcess, "dense-a")
	engine := p.Backends[0].URL
	client := bench.NewClient(engine, "")
	client.IgnoreEOS = true
	defer client.Close()
	var seed uint64
	decode := func(tokens int) float64 {
		var others sync.WaitGroup
		defer others.Wait()
		ended := make(chan struct{})
		defer close(ended)
		others.Go(func() {
			for {
				select {
				case <-ended:
					return
				case <-time.After(500 * time.Millisecond):
				}
				seed++
				body := p.conversation(tinyTokens(seed, 40), "hi", fields{"max_tokens": 1, "kv_transfer_params": fields{"rekindle": fields{"id": "1"}}})
				others.Go(func() {
					if _, err := postForReply(engine+"/v1/chat/completions", body, nil); err != nil {
						b.Error(err)
					}
				})
			}
		})
		reply, err := client.Chat(b.Context(), openai.ChatCompletionRequest{Model: p.model, Messages: transcript{}.with("user", "hi"), MaxTokens: tokens})
		must(b, err)
		return float64(reply.CompletionTokens-1) / (reply.Total - reply.TTFT).Seconds()
	}
	decode(100) // to warm up
	var rates [2][]float64
	for round := range table.Rounds(b, 3) {
		for _, side := range []int{round % 2, 1 - round%2} {
			must(b, syscall.Kill(p.Proxy().PID(), []syscall.Signal{syscall.SIGSTOP, syscall.SIGCONT}[side]))
			rates[side] = append(rates[side], decode(replyTokens))
		}
	}
	must(b, syscall.Kill(p.Proxy().PID(), syscall.SIGCONT))
	table.Add(b, table.Row{What: "Decoding on vLLM while the proxy is stopped", Beside: "the proxy running", Unit: "tokens/s", Ours: rates[0], Theirs: rates[1]})
}
