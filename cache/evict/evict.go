// Package evict decides which block leaves a full cache next. It keeps no
// payloads and reads no clock, so the store and the trace simulator run the
// same code.
//
// Invariant: a block is offered as a victim only once it has no children.
package evict

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"strings"
	"time"
)

// The policies.
const (
	// LRU evicts the block that has gone unused for longest.
	LRU = "lru"
	// Alive evicts the conversation least likely to come back soon, going by its own pace and by how others did.
	Alive = "alive"
	// Standard is the store's policy unless another is chosen.
	Standard = Alive
)

// Policies lists the policies, the default first.
func Policies() []string { return []string{Alive, LRU} }

// Block is one link of a chain.
type Block struct {
	Key  uint64
	Size int64
}

// Victim is the block that an index would give up next.
type Victim struct {
	Block
	// Rank orders the victims of several indexes, and the lowest goes first. It is the last use of
	// the index's longest unused block, so each gives up room when it would under LRU.
	Rank int64
}

type node struct {
	Block
	parent   *node
	children int
	used     int64         // Unix nanoseconds
	heapAt   [orders]int32 // while it has no children

	// These stay zero under LRU.
	claim
	busy  bool    // added or loaded for a request that no visit stands for yet
	worth float64 // of a leaf
}

// Index is the forest of cached blocks. It is not safe for concurrent use.
type Index struct {
	nodes  map[uint64]*node
	leaves []*leafHeap // in each order that the policy needs; the last gives the victim
	size   int64
	habits *habits // nil under LRU

	// A root is a key that chains start from. It is not in the index itself.
	rootOf map[uint64]uint64 // by the key of a chain's first block
	roots  map[uint64]int    // counts each one's children

	firstRoots []uint64 // as EvictFirst was given them
	first      []*node  // leaves under those, the next victim last
}

// New returns an empty index with the named policy; "" is the default.
func New(policy string) (*Index, error) {
	x := &Index{nodes: map[uint64]*node{}, leaves: []*leafHeap{{order: byUse}}, rootOf: map[uint64]uint64{}, roots: map[uint64]int{}}
	switch cmp.Or(policy, Standard) {
	case Alive:
		x.habits, x.leaves = newHabits(), append(x.leaves, &leafHeap{order: byWorth})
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

// Children counts the blocks that directly follow a block or a root. A Hold counts as one.
func (x *Index) Children(key uint64) int {
	if n := x.nodes[key]; n != nil {
		return n.children
	}
	return x.roots[key]
}

// Roots yields the keys that chains start from.
func (x *Index) Roots() iter.Seq[uint64] { return maps.Keys(x.roots) }

// Add puts a block under parent, or starts a chain if parent is not in the index.
func (x *Index) Add(parent uint64, b Block, now time.Time) {
	if x.Has(b.Key) {
		return
	}
	n := &node{Block: b, used: now.UnixNano()}
	if x.habits != nil {
		x.habits.arrive(n)
	}
	x.insert(parent, n)
}

// Restore is Add for a block that was stored before the index was made. Blocks may come in any order of time.
func (x *Index) Restore(parent uint64, b Block, used time.Time) {
	if !x.Has(b.Key) {
		x.insert(parent, &node{Block: b, used: used.UnixNano()})
	}
}

func (x *Index) insert(parent uint64, n *node) {
	n.parent = x.nodes[parent]
	if n.parent != nil {
		x.addChild(n.parent)
	} else {
		x.rootOf[n.Key] = parent
		x.roots[parent]++
	}
	x.nodes[n.Key] = n
	x.size += n.Size
	x.pushLeaf(n)
}

// Use records that a request needed the chain that ends in this block, which may be a short one that no other prompt has.
func (x *Index) Use(key uint64, now time.Time) {
	n := x.nodes[key]
	if n == nil {
		return
	}
	n.used = max(n.used, now.UnixNano())
	if x.habits != nil {
		x.habits.observe(n, last, "", now.UnixNano())
	}
	x.reorder(n)
}

// Save is a chain that is about to be stored.
type Save struct {
	Keys []uint64 // from its start, whether or not the index has them
	At   time.Time
	// Request names the request, if it is known. All saves under one name are one turn of a conversation.
	Request string
	// Terminal says that the last key is a snapshot or a short block: a next turn loads it, but is not stored under it.
	Terminal bool
	// Wanted says that a user has asked for the chain, so that others make room for it.
	Wanted bool
}

// Saving is Use for a store, which has to make room before it has the whole chain. The blocks
// are valued as they are added, and may be the next victims themselves.
func (x *Index) Saving(s Save) {
	var stored *node
	for len(s.Keys) > 0 && x.Has(s.Keys[0]) {
		stored, s.Keys = x.nodes[s.Keys[0]], s.Keys[1:]
	}
	if x.habits != nil && (stored != nil || len(s.Keys) > 0) {
		x.habits.foresee(stored, s)
		x.habits.forget(len(x.nodes))
	}
	if stored != nil {
		stored.used = max(stored.used, s.At.UnixNano())
		x.reorder(stored)
	}
}

// Loaded records that the chain that ends in this block was read. That is no turn: the save that follows is.
func (x *Index) Loaded(key uint64, now time.Time) {
	n := x.nodes[key]
	if n == nil {
		return
	}
	n.used, n.busy = max(n.used, now.UnixNano()), true
	x.reorder(n)
}

// Next returns the block to evict, without removing it.
func (x *Index) Next() (Victim, bool) {
	if victim, ok := x.nextOfFirst(); ok {
		return victim, true
	}
	oldest, victims := x.leaves[byUse].nodes, x.leaves[len(x.leaves)-1]
	if len(oldest) == 0 {
		return Victim{}, false
	}
	if x.habits != nil && x.habits.appraisalDue(len(oldest)) {
		x.appraiseAll()
	}
	return Victim{victims.nodes[0].Block, oldest[0].used}, true
}

// Remove takes a childless block out, and reports whether it did.
func (x *Index) Remove(key uint64) bool {
	n := x.nodes[key]
	if n == nil || n.children > 0 {
		return false
	}
	x.dropLeaf(n)
	x.removedFromFirst(n)
	delete(x.nodes, key)
	x.size -= n.Size
	if x.habits != nil {
		x.habits.depart(n)
		x.habits.forget(len(x.nodes))
	}
	if p := n.parent; p != nil {
		// Using a block uses its ancestors; they learn of it only here, which keeps LRU's Use O(log n).
		p.used = max(p.used, n.used)
		x.dropChild(p)
		return true
	}
	root := x.rootOf[key]
	delete(x.rootOf, key)
	if x.roots[root]--; x.roots[root] == 0 {
		delete(x.roots, root)
	}
	return true
}

// IdleSince lists the childless blocks that nothing has used since t.
func (x *Index) IdleSince(t time.Time) []uint64 {
	var keys []uint64
	heap := x.leaves[byUse].nodes
	var visit func(at int)
	visit = func(at int) { // all below a leaf in the heap have been used later
		if at < len(heap) && heap[at].used < t.UnixNano() {
			keys = append(keys, heap[at].Key)
			visit(2*at + 1)
			visit(2*at + 2)
		}
	}
	visit(0)
	return keys
}
