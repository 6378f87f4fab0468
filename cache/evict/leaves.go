package evict

import "container/heap"

// The orders in which leaves are kept.
const (
	byUse = iota
	byWorth
	orders
)

func (x *Index) addChild(n *node) {
	if n.children == 0 {
		x.dropLeaf(n)
	}
	n.children++
}

func (x *Index) dropChild(n *node) {
	n.children--
	if n.children == 0 {
		x.pushLeaf(n)
	}
}

func (x *Index) pushLeaf(n *node) {
	x.appraise(n)
	for _, h := range x.leaves {
		heap.Push(h, n)
	}
}

func (x *Index) dropLeaf(n *node) {
	for _, h := range x.leaves {
		heap.Remove(h, int(n.heapAt[h.order]))
	}
}

// reorder follows a change to n, which need not be a leaf.
func (x *Index) reorder(n *node) {
	if n.children > 0 {
		return
	}
	x.appraise(n)
	for _, h := range x.leaves {
		heap.Fix(h, int(n.heapAt[h.order]))
	}
}

func (x *Index) appraise(n *node) {
	if x.habits != nil {
		n.worth = x.habits.worth(n)
	}
}

func (x *Index) appraiseAll() {
	for _, n := range x.leaves[byWorth].nodes {
		x.appraise(n)
	}
	heap.Init(x.leaves[byWorth])
}

type leafHeap struct {
	order int
	nodes []*node
}

func (h *leafHeap) Len() int { return len(h.nodes) }

func (h *leafHeap) Less(i, j int) bool {
	a, b := h.nodes[i], h.nodes[j]
	if h.order == byWorth && a.worth != b.worth {
		return a.worth < b.worth
	}
	return a.used < b.used
}

func (h *leafHeap) Swap(i, j int) {
	h.nodes[i], h.nodes[j] = h.nodes[j], h.nodes[i]
	h.nodes[i].heapAt[h.order], h.nodes[j].heapAt[h.order] = int32(i), int32(j)
}

func (h *leafHeap) Push(v any) {
	n := v.(*node)
	n.heapAt[h.order] = int32(len(h.nodes))
	h.nodes = append(h.nodes, n)
}

func (h *leafHeap) Pop() any {
	last := len(h.nodes) - 1
	n := h.nodes[last]
	h.nodes[last], h.nodes = nil, h.nodes[:last]
	return n
}
