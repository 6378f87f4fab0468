package cost

import (
	"testing"
	"time"
)

func measured(prefill, load time.Duration) *Rates {
	r := &Rates{}
	r.ObservePrefill(nil, nil, 1000, prefill)
	r.ObserveLoad(1000, load)
	return r
}

func TestALoadIsWorthItOnlyIfItTakesLessThanWhatItSpares(t *testing.T) {
	for _, c := range []struct {
		name         string
		rates        *Rates
		tokens, gain int
		want         bool
	}{
		{"nothing measured", &Rates{}, 16000, 100, true},
		{"nothing measured, and next to no gain", &Rates{}, 16000, 20, false},
		{"ten times as fast, for an eighth", measured(time.Second, time.Second/10), 8000, 1000, true},
		{"ten times as fast, for a twelfth", measured(time.Second, time.Second/10), 12000, 1000, false},
		{"a GPU that outruns the disk", measured(time.Second/10, time.Second), 1000, 1000, false},
	} {
		if got := c.rates.WorthLoading(c.tokens, c.gain); got != c.want {
			t.Errorf("%s: got %t", c.name, got)
		}
	}
}

func TestASlowLoadIsMeasuredAgainButASmallGainNeverTries(t *testing.T) {
	r := measured(time.Second, 2*time.Second)
	for range 100 {
		if r.WorthLoading(1000, 100) {
			t.Fatal("a load that gains a tenth went ahead")
		}
	}
	passedOver := 0
	for passedOver < 100 && !r.WorthLoading(1000, 1000) {
		passedOver++
	}
	r.ObserveLoad(1000, 2*time.Second)
	if passedOver != 8 || r.WorthLoading(1000, 1000) {
		t.Errorf("%d loads were passed over before one was tried", passedOver)
	}
}

func TestAShortRunTeachesNothing(t *testing.T) {
	r := measured(time.Second, time.Second)
	r.ObservePrefill(nil, nil, 10, time.Minute)
	r.ObserveLoad(10, time.Minute)
	if prefill, load := r.PerSecond(); prefill != 1000 || load != 1000 || r.PrefillTime(500) != time.Second/2 {
		t.Errorf("got %v and %v tokens a second", prefill, load)
	}
}
