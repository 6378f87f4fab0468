//go:build e2e

package table_test

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/day"
	"rekindle/bench/rig/rigtest"
	"rekindle/bench/table"
)

// BenchmarkTableDay plays a day's work to every contender on each engine, with a dense and a hybrid model.
func BenchmarkTableDay(b *testing.B) {
	setup := exec.Command("../day/setup/models.sh", fmt.Sprint(table.Setting(b, "SIZE", 4)))
	setup.Stderr = os.Stderr
	folder, err := setup.Output()
	must(b, err)
	parts, err := day.Recording(b.Context(), rigtest.Binary, enginetest.Tools(b), uint64(table.Setting(b, "SEED", 1)))
	must(b, err)
	parts = parts[:min(len(parts), table.Setting(b, "PARTS", len(parts)))]

	var chart []table.Bars
	for _, engine := range []dayEngine{llamaCppDay, vllmDay} {
		b.Run(engine.name, func(b *testing.B) {
			for _, model := range []string{"dense", "hybrid"} {
				b.Run(model, func(b *testing.B) {
					var days [][]*dayServer
					for round := range table.Rounds(b, 1) {
						field := chosen(b, engine.field(b, strings.TrimSpace(string(folder)), model))
						playDay(b, engine, field, parts, round)
						days = append(days, field)
					}
					if days[0][0].key == "rekindle" {
						chart = append(chart, addDayRows(b, engine.name+", "+model, days))
						table.Draw(b, "A day's wait for first tokens (shorter is better)", chart)
					}
				})
			}
		})
	}
}

// chosen keeps the contenders that CONTENDERS names.
func chosen(b *testing.B, field []*dayServer) []*dayServer {
	const all = "rekindle,bare,ollama,hearth,lmcache"
	names := strings.Split(cmp.Or(os.Getenv("CONTENDERS"), all), ",")
	for _, name := range names {
		if !slices.Contains(strings.Split(all, ","), name) {
			b.Fatalf("CONTENDERS has %q; give some of %s", name, all)
		}
	}
	if field = slices.DeleteFunc(field, func(s *dayServer) bool { return !slices.Contains(names, s.key) }); len(field) == 0 {
		b.SkipNow()
	}
	return field
}

// playDay has the contenders take turns at each part of the day, so that a drift of the machine's speed meets them all.
func playDay(b *testing.B, engine dayEngine, field []*dayServer, parts []day.Part, round int) {
	var ideal day.Ideal
	for i, part := range parts {
		if began := time.Now(); engine.startsSlowly {
			atOnce(b, field, func(s *dayServer) error { return s.meet(b.Context(), part.After) })
			fmt.Printf("All are ready %.0f s after %s\n", time.Since(began).Seconds(), part.After)
		}
		for _, s := range inTurn(round+i, field...) {
			if !engine.startsSlowly {
				must(b, s.meet(b.Context(), part.After))
			}
			exchanges, err := s.player.Play(b.Context(), part, s.model)
			if err != nil {
				b.Fatalf("%s: %v", s.name, err)
			}
			must(b, s.settle(b.Context()))
			s.parts = append(s.parts, exchanges)
			for _, e := range exchanges {
				least := "" // one contender's prompts stand for all, but Ollama does not show its tokens
				if s == field[0] && s.key != "ollama" {
					prompt, reply := engine.tokens(b, s, e)
					if len(prompt) != e.PromptTokens {
						b.Fatalf("%s: a prompt of %d tokens was tokenized into %d", s.name, e.PromptTokens, len(prompt))
					}
					tokens := ideal.Computes(modelAfter(part.After), prompt, reply)
					s.least, least = s.least+float64(tokens), fmt.Sprint("; the least is ", tokens)
				}
				if testing.Verbose() {
					fmt.Printf("  %s: %.0f ms, %d of %d tokens computed%s\n", e.Who, bench.Millis(e.TTFT), e.PromptTokens-e.CachedTokens, e.PromptTokens, least)
				}
			}
			sum, _ := day.Seconds(exchanges)
			fmt.Printf("After %s, %s: %.2f s for %d requests, which computed %.0f tokens\n", part.After, s.name, sum, len(exchanges), uncached(exchanges))
		}
	}
	for _, s := range field {
		must(b, s.stop(b.Context()))
		sum, p95 := s.seconds()
		fmt.Printf("The day, %s: %.2f s, p95 %.2f s, %.0f tokens computed, %.1f MB written\n", s.name, sum, p95, s.computed, s.written/1e6)
	}
}

func uncached(exchanges []day.Exchange) (tokens float64) {
	for _, e := range exchanges {
		tokens += float64(e.PromptTokens - max(0, e.CachedTokens))
	}
	return tokens
}

func (s *dayServer) seconds() (sum, p95 float64) { return day.Seconds(slices.Concat(s.parts...)) }

// addDayRows takes each round's contenders, in one order. It returns their sums of TTFT for the chart.
func addDayRows(b *testing.B, label string, days [][]*dayServer) table.Bars {
	field := days[0]
	type figure func(*dayServer) []float64
	of := func(contender int, read figure) (values []float64) {
		for _, field := range days {
			values = append(values, read(field[contender])...)
		}
		return values
	}
	sum := func(s *dayServer) []float64 { seconds, _ := s.seconds(); return []float64{seconds} }
	p95 := func(s *dayServer) []float64 { _, seconds := s.seconds(); return []float64{seconds} }
	byPart := func(s *dayServer) (sums []float64) {
		for _, part := range s.parts {
			seconds, _ := day.Seconds(part)
			sums = append(sums, seconds)
		}
		return sums
	}
	computed := func(s *dayServer) []float64 { return []float64{s.computed} }
	beside := func(what, unit string, read figure, onlyStores bool) {
		for i := 1; i < len(field); i++ {
			if !onlyStores || field[i].stores {
				table.Add(b, table.Row{What: what + ", " + label, Beside: field[i].name, Unit: unit, Ours: of(0, read), Theirs: of(i, read)})
			}
		}
	}
	beside(fmt.Sprintf("A day's sum of TTFT, %d requests", len(slices.Concat(field[0].parts...))), "s", sum, false)
	beside("The sum in each part of the day", "s", byPart, false)
	beside("A day's p95 of TTFT", "s", p95, false)
	table.Add(b, table.Row{
		What: "A day's tokens computed, " + label, Beside: "the least possible", Unit: "tokens",
		Ours: of(0, computed), Theirs: of(0, func(s *dayServer) []float64 { return []float64{s.least} }),
	})
	beside("A day's tokens computed", "tokens", computed, false)
	beside("A day's bytes written", "MB", func(s *dayServer) []float64 { return []float64{s.written / 1e6} }, true)

	bars := table.Bars{Title: label}
	for i, s := range field {
		bars.Names, bars.Seconds = append(bars.Names, s.name), append(bars.Seconds, of(i, sum))
	}
	return bars
}
