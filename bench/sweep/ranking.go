package sweep

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Scoring says how figures are ranked.
type Scoring struct {
	Profile  Profile
	Baseline string // a quantization; "" is the one of the highest precision
	Seed     uint64 // of the bootstrap
}

// Ranking is the outcome of a sweep. All but Depths is about the first depth.
type Ranking struct {
	Profile  Profile   `json:"profile"`
	Rows     []Row     `json:"rows"` // best first
	Best     *Config   `json:"best"`
	Baseline *Baseline `json:"baseline"`

	Confidence Confidence `json:"confidence"`
	// Before is the confidence before close calls were rerun; nil if none was.
	Before *Confidence `json:"confidence_before_reruns,omitempty"`
	Reruns int         `json:"rerun_rounds,omitempty"`

	Depths []Depth `json:"depths,omitempty"`
}

// Baseline is the best row of the most precise quantization, and the winner's differences from it.
type Baseline struct {
	Config
	Score int      `json:"score_delta"`
	TPS   float64  `json:"tps_delta"`
	TTFT  float64  `json:"ttft_ms_delta"`
	PPL   *float64 `json:"ppl_delta"`
}

// Depth is the grid at one prompt length. Scores do not compare across depths.
type Depth struct {
	Tokens     int        `json:"depth"`
	Rows       []Row      `json:"rows"`
	Winner     *Config    `json:"winner"`
	Confidence Confidence `json:"confidence,omitzero"`
	Error      string     `json:"error,omitempty"` // why there is no winner
}

// Rank scores and orders each depth's rows. A lone depth of 0 tokens is figures without a depth.
func Rank(depths []Depth, s Scoring) (Ranking, error) {
	ranking := Ranking{Profile: s.Profile}
	for _, d := range depths {
		d.Rows = order(d.Rows, s.Profile)
		switch {
		case len(d.Rows) == 0:
			d.Rows, d.Error = []Row{}, "the prompt and its reply fit no configuration's context"
		case !d.Rows[0].scored():
			d.Error = fmt.Sprintf("no configuration has figures; %s: %s", d.Rows[0].Config, d.Rows[0].Error)
		default:
			d.Winner, d.Confidence = &d.Rows[0].Config, judge(d.Rows, s)
		}
		ranking.Depths = append(ranking.Depths, d)
	}
	first := ranking.Depths[0]
	ranking.Rows, ranking.Best, ranking.Confidence = first.Rows, first.Winner, first.Confidence
	if first.Tokens == 0 {
		ranking.Depths = nil
	}
	if s.Baseline != "" && !slices.ContainsFunc(first.Rows, func(r Row) bool { return strings.EqualFold(r.Quant, s.Baseline) }) {
		return Ranking{}, fmt.Errorf("the baseline %q is no row's quantization", s.Baseline)
	}
	ranking.Baseline = baseline(first.Rows, s.Baseline)
	return ranking, nil
}

func baseline(rows []Row, quant string) *Baseline {
	var base Row
	most := 0
	for _, r := range rows {
		bits := precision(r.Quant)
		if quant != "" {
			if bits = 1; !strings.EqualFold(r.Quant, quant) {
				continue
			}
		}
		if r.scored() && bits > most {
			base, most = r, bits
		}
	}
	if most == 0 {
		return nil
	}
	best := rows[0]
	b := &Baseline{Config: base.Config, Score: *best.Score - *base.Score, TPS: round(best.TPS-base.TPS, 3), TTFT: round(best.TTFT-base.TTFT, 3)}
	if best.PPL > 0 && base.PPL > 0 {
		b.PPL = new(round(best.PPL-base.PPL, 4))
	}
	return b
}

var (
	bitsInLabel = regexp.MustCompile(`(?i)(?:^|[^a-z0-9])(?:(?:b?f|(?:mx|nv)?fp|b?float|[it]?q|w|int|nf|gptq|awq|bnb)(\d{1,2})(?:$|\D)|(\d{1,2})[-_ ]?bit)`)
	fourBitOnly = regexp.MustCompile(`(?i)gptq|awq`)
)

// precision reads the bits of a weight from a label such as Q4_K_M, INT8_W8A8, bf16 or 4bit. 0 is unknown.
func precision(quant string) int {
	if m := bitsInLabel.FindStringSubmatch(quant); m != nil {
		bits, _ := strconv.Atoi(m[1] + m[2]) // digits
		return bits
	}
	if fourBitOnly.MatchString(quant) {
		return 4
	}
	return 0
}
