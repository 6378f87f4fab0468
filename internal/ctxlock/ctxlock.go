// Package ctxlock has a mutex that a caller can stop waiting for.
package ctxlock

import (
	"context"
	"sync"
)

// Mutex serves its waiters in the order of their arrival. The zero value is
// unlocked, and any goroutine may unlock it.
type Mutex struct {
	once sync.Once
	held chan struct{} // full while the mutex is locked
}

func (m *Mutex) token() chan struct{} {
	m.once.Do(func() { m.held = make(chan struct{}, 1) })
	return m.held
}

// Lock takes the mutex, or returns the context's error if that ends first.
func (m *Mutex) Lock(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case m.token() <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// TryLock takes the mutex if it is free.
func (m *Mutex) TryLock() bool {
	select {
	case m.token() <- struct{}{}:
		return true
	default:
		return false
	}
}

// Unlock panics if the mutex is not locked.
func (m *Mutex) Unlock() {
	select {
	case <-m.token():
	default:
		panic("ctxlock: unlock of an unlocked mutex")
	}
}
