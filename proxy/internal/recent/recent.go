// Package recent has a small map for what clients can add to without limit, and what is cheap to find out again.
package recent

import "sync"

// generation is how many of the latest entries a Map is sure to have. It holds at most twice as many.
const generation = 1024

// Map forgets its older entries. The zero value is empty, and safe for concurrent use.
type Map[K comparable, V any] struct {
	mu           sync.Mutex
	newer, older map[K]V
}

// Get returns the zero value for a key that is not there.
func (m *Map[K, V]) Get(key K) V {
	m.mu.Lock()
	defer m.mu.Unlock()
	if value, found := m.newer[key]; found {
		return value
	}
	return m.older[key]
}

// Put adds or replaces an entry.
func (m *Map[K, V]) Put(key K, value V) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.newer == nil || len(m.newer) >= generation {
		m.newer, m.older = map[K]V{}, m.newer
	}
	m.newer[key] = value
}
