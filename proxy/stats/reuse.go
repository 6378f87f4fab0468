package stats

import (
	"cmp"
	"slices"
	"strings"
)

// Reuse sums up the requests of which the engine gave both counts.
type Reuse struct {
	PromptTokens int64 `json:"prompt_tokens"`
	CachedTokens int64 `json:"cached_tokens"`
	// PrefilledTwice are the tokens that an engine computed although the same tenant had sent that prefix to that model before.
	PrefilledTwice int64 `json:"prefilled_twice"`
	// ByReason divides PrefilledTwice, most tokens first.
	ByReason []Twice `json:"by_reason"`
}

// Twice is a number of tokens that were prefilled twice for one reason.
type Twice struct {
	Reason
	Tokens  int    `json:"tokens"`
	Summary string `json:"summary,omitempty"`
	Advice  string `json:"advice,omitempty"`
}

func reuseOf(r *Request) Reuse {
	if r.State == Unknown {
		return Reuse{}
	}
	u := Reuse{PromptTokens: int64(r.PromptTokens), CachedTokens: int64(r.CachedTokens), PrefilledTwice: int64(r.PrefilledTwice)}
	if r.PrefilledTwice > 0 {
		u.ByReason = []Twice{{Reason: r.TwiceReason, Tokens: r.PrefilledTwice}}
	}
	return u
}

func (u *Reuse) add(o Reuse) {
	u.PromptTokens += o.PromptTokens
	u.CachedTokens += o.CachedTokens
	u.PrefilledTwice += o.PrefilledTwice
	for _, twice := range o.ByReason {
		if i := slices.IndexFunc(u.ByReason, func(t Twice) bool { return t.Reason == twice.Reason }); i >= 0 {
			u.ByReason[i].Tokens += twice.Tokens
		} else {
			u.ByReason = append(u.ByReason, twice)
		}
	}
}

func (u Reuse) described() Reuse {
	u.ByReason = append([]Twice{}, u.ByReason...)
	for i := range u.ByReason {
		t := &u.ByReason[i]
		t.Summary, t.Advice = t.summary(nil), t.advice()
	}
	slices.SortFunc(u.ByReason, func(a, b Twice) int {
		return cmp.Or(cmp.Compare(b.Tokens, a.Tokens), strings.Compare(a.Summary, b.Summary))
	})
	return u
}
