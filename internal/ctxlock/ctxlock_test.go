package ctxlock

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestWaitersAreServedInOrderAndOneThatGivesUpIsPassedOver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m Mutex
		if !m.TryLock() || m.TryLock() {
			t.Fatal("the mutex must be free once, and then held")
		}
		var served []int
		for i, patience := range []time.Duration{time.Hour, time.Second, time.Hour} {
			go func() {
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				defer cancel()
				if m.Lock(ctx) == nil {
					served = append(served, i)
					m.Unlock()
				}
			}()
			synctest.Wait()
		}
		time.Sleep(time.Minute)
		m.Unlock()
		synctest.Wait()
		if !slices.Equal(served, []int{0, 2}) {
			t.Errorf("served %v", served)
		}
	})
}

func TestAnEndedContextDoesNotTakeAFreeMutex(t *testing.T) {
	var m Mutex
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := m.Lock(ctx); !errors.Is(err, context.Canceled) || !m.TryLock() {
		t.Errorf("got %v", err)
	}
}
