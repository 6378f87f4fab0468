// Package pending tracks the saves that an engine's finished requests still owe.
package pending

import (
	"context"
	"maps"
	"sync"
)

// Saves is safe for concurrent use. The zero value has none.
type Saves struct {
	mu   sync.Mutex
	open map[chan struct{}]func() // each is closed when its save ends
}

// Add notes a save until done is called, which must be once. hurry is called when someone waits for it, and may be nil.
func (s *Saves) Add(hurry func()) (done func()) {
	ended := make(chan struct{})
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open == nil {
		s.open = map[chan struct{}]func(){}
	}
	s.open[ended] = hurry
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.open, ended)
		close(ended)
	}
}

// Await hurries the saves that are pending now, and returns when they have ended. It does not wait for later ones.
func (s *Saves) Await(ctx context.Context) error {
	s.mu.Lock()
	open := maps.Clone(s.open)
	s.mu.Unlock()
	for _, hurry := range open {
		if hurry != nil {
			hurry()
		}
	}
	for ended := range open {
		select {
		case <-ended:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
