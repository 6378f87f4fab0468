package bench

import (
	"fmt"
	"time"
)

func (s step) String() string {
	if s.isLaunch() {
		return "starting the engine"
	}
	return fmt.Sprintf("%s %s, persistence %s", ContextLabel(s.context), s.state, OnOff(s.persist))
}

// cost sorts a step into a kind, and sizes it against others of that kind.
func (s step) cost() (kind string, size float64) {
	// About where attention, which grows with the square of the prompt, overtakes the rest.
	const crossover = 2048
	tokens := float64(s.context)
	switch {
	case s.isLaunch():
		return "launch", 1
	case s.prefills():
		return "prefill", tokens * (1 + tokens/crossover)
	}
	return "hit", 1 + tokens/crossover
}

// stepRates estimates each step from the latest of its kind, as steps differ a
// thousandfold in length. It has the nanoseconds for a size of 1, by kind.
type stepRates map[string]float64

func (r stepRates) learn(s step, took time.Duration) {
	kind, size := s.cost()
	r[kind] = float64(took) / size
}

// estimate is 0 until a prefill has been timed.
func (r stepRates) estimate(steps []step) (total time.Duration) {
	if r["prefill"] == 0 {
		return 0
	}
	for _, s := range steps {
		kind, size := s.cost()
		total += time.Duration(r[kind] * size)
	}
	return total
}
