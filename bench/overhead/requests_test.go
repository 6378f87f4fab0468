//go:build e2e

package overhead

import (
	"flag"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"
)

var allPeers = flag.Bool("all-peers", true, "measure LiteLLM and vllm-router as well as nginx")

// load is a number of clients that each send requests back to back for a turn.
type load struct {
	clients, rounds int
	turn            time.Duration
}

// BenchmarkRequests measures the time to the first token for one client, and requests a second for 32.
func BenchmarkRequests(b *testing.B) {
	field, stub := startField(b)
	if *allPeers {
		field = append(field, startRouter(b, stub), startLiteLLM(b, stub))
	}
	for _, size := range []int{1 << 10, 64 << 10} {
		for _, prompts := range []string{"distinct", "repeated"} {
			r, distinct := newRequest("", "stub", prompt(size)), prompts == "distinct"
			name := fmt.Sprintf("%dKB/%s", size>>10, prompts)
			b.Run("ttft/"+name, func(b *testing.B) {
				l := load{clients: 1, rounds: 31, turn: 80 * time.Millisecond}
				compare(b, field, l.rounds, "µs", func(c contender) float64 {
					ttfts, _ := l.run(b, c, r, distinct)
					return quantile(ttfts, 0.5)
				})
			})
			b.Run("rate/"+name, func(b *testing.B) {
				l := load{clients: 32, rounds: 5, turn: 300 * time.Millisecond}
				compare(b, field, l.rounds, "requests/s", func(c contender) float64 {
					ttfts, took := l.run(b, c, r, distinct)
					return float64(len(ttfts)) / took.Seconds()
				})
			})
		}
	}
}

// compare gives each contender a turn in each round, after one round to warm up. The first is the yardstick.
func compare(b *testing.B, field []contender, rounds int, unit string, measure func(contender) float64) {
	figures := make([][]float64, len(field))
	for round := range rounds + 1 {
		for turn := range field {
			i := (turn + round) % len(field)
			if figure := measure(field[i]); round > 0 {
				figures[i] = append(figures[i], figure)
			}
			time.Sleep(70 * time.Millisecond) // what one has left to do is not to fall into the next one's turn
		}
	}
	for i, c := range field {
		b.Logf("%-12s %8.0f %s  %s × %s", c.name, quantile(figures[i], 0.5), unit, spread(ratios(figures[i], figures[0])), field[0].name)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(quantile(ratios(figures[1], figures[0]), 0.5), "×"+field[0].name)
}

// run returns each request's microseconds to the first token.
func (l load) run(b *testing.B, to contender, template request, distinct bool) (ttfts []float64, took time.Duration) {
	each, start := make([][]float64, l.clients), time.Now()
	var clients sync.WaitGroup
	for i := range each {
		c, err := dial(to.address)
		must(b, err)
		clients.Go(func() {
			defer c.Close()
			for r := slices.Clone(template); time.Since(start) < l.turn || len(each[i])*l.clients < 3; {
				if distinct {
					r.vary()
				}
				ttft, err := c.stream(r, ignoreToken)
				if err != nil {
					b.Errorf("%s: %v", to.name, err)
					return
				}
				each[i] = append(each[i], float64(ttft)/float64(time.Microsecond))
			}
		})
	}
	if clients.Wait(); b.Failed() {
		b.FailNow()
	}
	return slices.Concat(each...), time.Since(start)
}
