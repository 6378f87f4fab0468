package bench

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

const (
	minContext = 128
	maxContext = 4 << 20
	maxTrials  = 1000
)

// Plan says what a replay measures.
type Plan struct {
	Contexts []int
	Persist  []bool   // the modes, in order
	States   []string // the rows wanted
	Trials   int
	// ColdTrials replaces Trials in the rows that prefill the whole prompt. Each
	// has a prompt of its own, and one restart serves every prompt once.
	ColdTrials int
	MaxTokens  int    // of each reply; the prompt fills the rest of the context
	Model      string // "" asks the engine
}

// Check names what is wrong with a plan, by the flag that sets it.
func (p Plan) Check() error {
	switch {
	case len(p.Contexts) == 0:
		return errors.New("--contexts is empty; give sizes such as 1k,2k")
	case p.Trials < 1 || p.Trials > maxTrials:
		return fmt.Errorf("--trials is %d; give 1 to %d", p.Trials, maxTrials)
	case p.ColdTrials < 1 || p.ColdTrials > p.Trials:
		return fmt.Errorf("--cold-trials is %d; give 1 to %d, the number of --trials", p.ColdTrials, p.Trials)
	case p.MaxTokens < 1 || p.MaxTokens > slices.Min(p.Contexts)/2:
		return fmt.Errorf("--max-tokens is %d; give 1 to %d, half of the smallest context", p.MaxTokens, slices.Min(p.Contexts)/2)
	case len(p.States) == 0:
		return fmt.Errorf("--states is empty; give some of %s", strings.Join(States, ","))
	}
	for _, state := range p.States {
		if !slices.Contains(States, state) {
			return fmt.Errorf("--states has %q; give some of %s", state, strings.Join(States, ","))
		}
	}
	return nil
}

// ParseContexts reads sizes such as "1k, 2K,1500" and sorts them. A k is 1024 tokens.
func ParseContexts(list string) ([]int, error) {
	var sizes []int
	for _, field := range strings.FieldsFunc(list, func(r rune) bool { return strings.ContainsRune(",; \t\r\n", r) }) {
		digits, unit := strings.ToLower(field), 1.0
		if cut, ok := strings.CutSuffix(digits, "k"); ok {
			digits, unit = cut, 1<<10
		} else if cut, ok := strings.CutSuffix(digits, "m"); ok {
			digits, unit = cut, 1<<20
		}
		number, err := strconv.ParseFloat(digits, 64)
		size := math.Round(number * unit)
		if inRange := size >= minContext && size <= maxContext; err != nil || !inRange {
			return nil, fmt.Errorf("%q is no context size; give tokens from %d to 4m, such as 1k,2k,1500", field, minContext)
		}
		sizes = append(sizes, int(size))
	}
	slices.Sort(sizes)
	return slices.Compact(sizes), nil
}

// cell names a row.
type cell struct {
	context int
	state   string
	persist bool
}

// prefills reports whether the engine should have to compute the whole prompt.
func (c cell) prefills() bool { return c.state == Cold || !c.persist && c.state != Prefix }

// A step is one timed request or, with no state, a start of the proxy and its engine.
type step struct {
	cell
	prompt uint64 // its seed
}

func (s step) isLaunch() bool { return s.state == "" }

// steps orders the work. Every prompt is sent cold and then again, wanted or
// not: the first fills the cache, and the second gives the reply to compare with.
func (p Plan) steps() []step {
	var steps []step
	var seed uint64
	for _, persist := range p.Persist {
		launch := step{cell: cell{persist: persist}}
		steps = append(steps, launch)
		var afterRestart [][]step
		for _, context := range p.Contexts {
			for prompt := range p.ColdTrials {
				seed++
				for _, state := range States {
					next := step{cell{context, state, persist}, seed}
					for trial := range p.repeats(next.cell, prompt) {
						switch {
						case state != Restart:
							steps = append(steps, next)
						case trial == len(afterRestart):
							afterRestart = append(afterRestart, []step{launch, next})
						default:
							afterRestart[trial] = append(afterRestart[trial], next)
						}
					}
				}
			}
		}
		steps = append(steps, slices.Concat(afterRestart...)...)
	}
	return steps
}

// repeats is how many of a row's trials fall to one of its prompts.
func (p Plan) repeats(c cell, prompt int) int {
	wanted := slices.Contains(p.States, c.state)
	switch {
	case !wanted && (c.state == Warm || c.state == Restart):
		return 0
	case !wanted || c.prefills():
		return 1
	}
	return (p.Trials - prompt + p.ColdTrials - 1) / p.ColdTrials
}
