package handover

import (
	"slices"
	"sync"

	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/cache"
)

// maxCopies bounds the open files, and the work of a lookup.
const maxCopies = 128

// Tier holds recent copies. Each stays until the store has it. After that, those in memory stay while they fit
// the limit: they take the place of the engine's RAM cache, and go back into a slot without being rebuilt.
type Tier struct {
	Limit int64 // in bytes

	mu      sync.Mutex
	entries []entry // the least recently used first
	version int
	closed  bool
}

type entry struct {
	*Copy
	committing bool
}

// Add takes over a copy, in place of those that it extends. If it is to be stored, call Committed afterwards.
func (t *Tier) Add(c *Copy, committing bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.remove(func(e entry) bool {
		return e.Holding != nil && c.Holding != nil && e.Holding.Scope == c.Holding.Scope && cache.SharedTokens(e.Tokens, c.Tokens) == len(e.Tokens)
	})
	t.entries, t.version = append(t.entries, entry{c, committing}), t.version+1
	t.fit(t.Limit)
}

// Committed says that the store has what it will take of c.
func (t *Tier) Committed(c *Copy) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if at := t.index(c); at >= 0 {
		t.entries[at].committing = false
	}
	t.fit(t.Limit)
}

func (t *Tier) index(c *Copy) int {
	return slices.IndexFunc(t.entries, func(e entry) bool { return e.Copy == c })
}

// remove passes over those that are being committed.
func (t *Tier) remove(test func(entry) bool) {
	t.entries = slices.DeleteFunc(t.entries, func(e entry) bool {
		gone := !e.committing && test(e)
		if gone {
			e.Release()
		}
		return gone
	})
}

func (t *Tier) fit(limit int64) {
	t.remove(func(e entry) bool { return t.closed || !e.InMemory || e.StoreOnly || e.Size > t.Limit })
	excess, surplus := t.inMemory()-limit, len(t.entries)-maxCopies
	for _, e := range t.entries {
		if e.StoreOnly && e.InMemory {
			excess -= e.Size
		}
	}
	t.remove(func(e entry) bool {
		gone := excess > 0 || surplus > 0
		excess, surplus = excess-e.Size, surplus-1
		return gone
	})
}

func (t *Tier) shrink(limit int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.fit(limit)
}

// Empty lets go of all but the copies that are being committed.
func (t *Tier) Empty() { t.shrink(0) }

// Remove is Empty for the copies with such content.
func (t *Tier) Remove(which func(*placement.Holding) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.remove(func(e entry) bool { return which(e.Holding) })
}

// Close is Empty, also for the copies that are still to come.
func (t *Tier) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	t.fit(0)
}

func (t *Tier) inMemory() (bytes int64) {
	for _, e := range t.entries {
		if e.InMemory {
			bytes += e.Size
		}
	}
	return bytes
}

func (t *Tier) memoryBytes() int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.inMemory()
}

// Version changes with each copy that is added.
func (t *Tier) Version() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.version
}

// Keeps reports whether c is in memory, and will stay there after its commit.
func (t *Tier) Keeps(c *Copy) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.index(c) >= 0 && c.InMemory && !c.StoreOnly && c.Size <= t.Limit
}

// Touch marks c as the most recently used.
func (t *Tier) Touch(c *Copy) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if at := t.index(c); at >= 0 {
		e := t.entries[at]
		t.entries = append(slices.Delete(t.entries, at, at+1), e)
	}
}

// Whole lists the copies of a scope that can go back into a slot as they are, the latest first.
func (t *Tier) Whole(scope placement.Scope) []*Copy {
	return slices.DeleteFunc(t.list(), func(c *Copy) bool { return !c.InMemory || c.Holding == nil || c.Holding.Scope != scope })
}

func (t *Tier) list() (copies []*Copy) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range slices.Backward(t.entries) {
		copies = append(copies, e.Copy)
	}
	return copies
}
