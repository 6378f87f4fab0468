package report

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"gonum.org/v1/plot/plotter"

	"rekindle/bench/simulate"
)

// Sizing reports a simulation: hit rate against capacity.
type Sizing struct {
	// Policy and HitRate are those of the first policy, at the first capacity.
	Policy  string  `json:"policy"`
	HitRate float64 `json:"token_hit_rate"`
	simulate.Result
	KVBytes uint64 `json:"kv_bytes_per_token,omitempty"` // turns tokens into disk space
	Method  Method `json:"method"`
}

func (*Sizing) kind() string { return "sizing" }

func tokensLabel(tokens float64) string {
	if tokens >= simulate.Unlimited {
		return "unlimited"
	}
	return strings.ReplaceAll(humanize.SIWithDigits(tokens, 2, ""), " ", "")
}

func (s *Sizing) policies() []string {
	if len(s.Points) == 0 {
		return nil
	}
	others := slices.DeleteFunc(slices.Sorted(maps.Keys(s.Points[0].Rates)), func(name string) bool { return name == s.Policy })
	return append([]string{s.Policy}, others...)
}

func (s *Sizing) disk(tokens int64) string {
	if bytes := float64(tokens) * float64(s.KVBytes); bytes < 1<<62 {
		return humanize.IBytes(uint64(bytes))
	}
	return ""
}

func (s *Sizing) page() page {
	policies := s.policies()
	shown := table{Title: "Prompt tokens served from the cache, %", Header: slices.Concat([]string{"capacity"}, policies, []string{"optimum"})}
	data := table{Header: slices.Concat([]string{"capacity_tokens"}, policies, []string{"optimum", "disk_bytes"})}
	if s.KVBytes > 0 {
		shown.Header = append(shown.Header, "disk")
	}
	c := &chart{x: axis{title: "capacity, tokens", log: true, name: tokensLabel}, y: axis{title: "prompt tokens served from the cache, %", fromZero: true}}
	lines := make([]plotter.XYs, len(policies)+1)
	for _, point := range slices.SortedFunc(slices.Values(s.Points), func(a, b simulate.Point) int { return cmp.Compare(a.Capacity, b.Capacity) }) {
		tokens, limited := float64(point.Capacity), point.Capacity != simulate.Unlimited
		row, raw := []cell{{tokensLabel(tokens), true}}, []cell{count(point.Capacity).when(limited)}
		var rates []*float64
		for _, policy := range policies {
			rates = append(rates, new(point.Rates[policy]))
		}
		for i, rate := range append(rates, point.Optimum) {
			row, raw = append(row, optional(rate, 100, 1)), append(raw, optional(rate, 1, 5))
			if rate != nil {
				lines[i] = append(lines[i], plotter.XY{X: tokens, Y: 100 * *rate})
			}
		}
		if s.KVBytes > 0 {
			row = append(row, cell{s.disk(point.Capacity), true})
		}
		shown.add(row...)
		data.add(append(raw, figure(tokens*float64(s.KVBytes), 0).when(limited))...)
	}
	for i, name := range append(policies, "offline optimum") {
		c.add(series{name: name, points: lines[i], colour: i, shape: i, joined: true, dashed: i == len(policies)})
	}

	shown.note("%s requests, %s prompt tokens.", humanize.Comma(int64(s.Requests)), humanize.Comma(s.PromptTokens))
	if s.Ceiling == nil || s.Distinct == nil {
		shown.note("The trace is too long to hold for the offline optimum; --limit gives it for a part.")
	} else {
		room := tokensLabel(float64(*s.Distinct)) + " tokens"
		if s.KVBytes > 0 {
			room += " (" + s.disk(*s.Distinct) + ")"
		}
		shown.note("A cache that never evicts serves %.1f%% and grows to %s.", 100**s.Ceiling, room)
	}
	return page{"Hit rate against capacity", s.Method, []table{shown}, data, c}
}
