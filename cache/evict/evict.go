// Package evict decides which block leaves a full cache next. It keeps no
// payloads and reads no clock, so the store and the trace simulator run the
// same code.
//
// Invariant: a block is offered as a victim only once it has no children.
package evict

import (
	"cmp"
	"container/heap"
	"fmt"
	"strings"
	"time"
)

// The policies.
const (
	// LRU evicts the block that has gone unused for longest.
	LRU = "lru"
	// Alive evicts the conversation least likely to come back soon, going by its own pace and by how others did.
	Alive = "alive"
	// Default is the store's policy.
	Default = LRU
)

// Policies lists the policies, the default first.
func Policies() []string { return []string{LRU, Alive} }

// Block is one link of a chain.
type Block struct {
	Key  uint64
	Size int64
}

// Victim is the block that an index would give up next.
type Victim struct {
	Block
	// Rank orders the victims of several indexes: the lowest, the longest unused, goes first.
	Rank int64
}

type node struct {
	Block
	parent   *node
	children int
	used     int64 // Unix nanoseconds
	heapAt   int   // -1 while it has children

	// These stay zero under LRU.
	claim
	unused bool    // added, and not used since
	worth  float64 // of a leaf
}

// Index is the forest of cached blocks. It is not safe for concurrent use.
type Index struct {
	nodes  map[uint64]*node
	leaves leafHeap
	size   int64
	habits *habits // nil under LRU
}

// New returns an empty index with the named policy; "" is the default.
func New(policy string) (*Index, error) {
	x := &Index{nodes: map[uint64]*node{}}
	switch cmp.Or(policy, Default) {
	case Alive:
		x.habits = newHabits()
	case LRU:
	default:
		return nil, fmt.Errorf("there is no eviction policy %q; use %s", policy, strings.Join(Policies(), " or "))
	}
	return x, nil
}

// Size is the sum of the blocks' sizes.
func (x *Index) Size() int64 { return x.size }

// Has reports whether the block is in the index.
func (x *Index) Has(key uint64) bool { return x.nodes[key] != nil }

// Add puts a block under parent, or starts a chain if parent is not in the index.
func (x *Index) Add(parent uint64, b Block, now time.Time) {
	if x.Has(b.Key) {
		return
	}
	n := &node{Block: b, parent: x.nodes[parent], used: now.UnixNano()}
	if p := n.parent; p != nil {
		if p.children++; p.heapAt >= 0 {
			heap.Remove(&x.leaves, p.heapAt)
		}
	}
	x.nodes[b.Key] = n
	x.size += b.Size
	if x.habits != nil {
		x.habits.arrive(n)
	}
	x.pushLeaf(n)
}

func (x *Index) pushLeaf(n *node) {
	x.appraise(n)
	heap.Push(&x.leaves, n)
}

func (x *Index) appraise(n *node) {
	if x.habits != nil {
		n.worth = x.habits.worth(n)
	}
}

// Use records that a request needed the chain that ends in this block.
func (x *Index) Use(key uint64, now time.Time) {
	n := x.nodes[key]
	if n == nil {
		return
	}
	n.used = max(n.used, now.UnixNano())
	if x.habits != nil {
		x.habits.observe(n, now.UnixNano())
	}
	if n.heapAt >= 0 {
		x.appraise(n)
		heap.Fix(&x.leaves, n.heapAt)
	}
}

// Next returns the block to evict, without removing it.
func (x *Index) Next() (Victim, bool) {
	if len(x.leaves) == 0 {
		return Victim{}, false
	}
	if x.habits != nil && x.habits.appraisalDue(len(x.leaves)) {
		for _, n := range x.leaves {
			x.appraise(n)
		}
		heap.Init(&x.leaves)
	}
	return Victim{x.leaves[0].Block, x.leaves[0].used}, true
}

// Remove takes a childless block out, and reports whether it did.
func (x *Index) Remove(key uint64) bool {
	n := x.nodes[key]
	if n == nil || n.children > 0 {
		return false
	}
	heap.Remove(&x.leaves, n.heapAt)
	delete(x.nodes, key)
	x.size -= n.Size
	if x.habits != nil {
		x.habits.depart(n)
	}
	if p := n.parent; p != nil {
		// Using a block uses its ancestors; they learn of it only here, which keeps Use O(log n).
		p.used = max(p.used, n.used)
		if p.children--; p.children == 0 {
			x.pushLeaf(p)
		}
	}
	return true
}

// IdleSince lists the childless blocks that nothing has used since t.
func (x *Index) IdleSince(t time.Time) []uint64 {
	var keys []uint64
	for _, n := range x.leaves {
		if n.used < t.UnixNano() {
			keys = append(keys, n.Key)
		}
	}
	return keys
}

type leafHeap []*node

func (h leafHeap) Len() int { return len(h) }

func (h leafHeap) Less(i, j int) bool {
	if h[i].worth != h[j].worth {
		return h[i].worth < h[j].worth
	}
	return h[i].used < h[j].used
}

func (h leafHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].heapAt, h[j].heapAt = i, j
}

func (h *leafHeap) Push(v any) {
	n := v.(*node)
	n.heapAt = len(*h)
	*h = append(*h, n)
}

func (h *leafHeap) Pop() any {
	last := len(*h) - 1
	n := (*h)[last]
	(*h)[last], n.heapAt = nil, -1
	*h = (*h)[:last]
	return n
}
