package pending

import (
	"context"
	"errors"
	"testing"
)

func TestAwaitHurriesTheSavesSoFarAndWaitsForNoLaterOne(t *testing.T) {
	var saves Saves
	var done func()
	done = saves.Add(func() {
		saves.Add(nil)
		done()
	})
	if err := saves.Await(t.Context()); err != nil {
		t.Fatal(err)
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := saves.Await(ended); !errors.Is(err, context.Canceled) {
		t.Errorf("with the later save still pending: %v", err)
	}
}
