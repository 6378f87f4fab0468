package evict

import "container/heap"

// Hold keeps a block, and so all before it, from being a victim, idle or removed, until
// as many calls of Release. To the index a hold is a child that takes no room.
func (x *Index) Hold(key uint64) {
	n := x.nodes[key]
	if n == nil {
		return
	}
	n.children++
	if n.heapAt >= 0 {
		heap.Remove(&x.leaves, n.heapAt)
	}
}

// Release undoes one Hold.
func (x *Index) Release(key uint64) {
	n := x.nodes[key]
	if n == nil {
		return
	}
	n.children--
	if n.children == 0 {
		x.pushLeaf(n)
	}
}
