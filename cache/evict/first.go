package evict

import (
	"cmp"
	"math"
	"slices"
)

// EvictFirst has the chains that now start from these roots go before all others, whatever the policy. The longest unused leads.
func (x *Index) EvictFirst(roots []uint64) {
	roots = slices.DeleteFunc(slices.Sorted(slices.Values(roots)), func(root uint64) bool { return x.roots[root] == 0 })
	if slices.Equal(roots, x.firstRoots) {
		return
	}
	x.firstRoots, x.first = roots, nil
	if len(roots) == 0 {
		return
	}
	chosen := map[*node]bool{} // so that each block is passed once
	var isChosen func(n *node) bool
	isChosen = func(n *node) bool {
		is, known := chosen[n]
		if !known {
			is = n.parent == nil && slices.Contains(roots, x.rootOf[n.Key]) || n.parent != nil && isChosen(n.parent)
			chosen[n] = is
		}
		return is
	}
	for _, leaf := range x.leaves[byUse].nodes {
		if isChosen(leaf) {
			x.first = append(x.first, leaf)
		}
	}
	slices.SortFunc(x.first, func(a, b *node) int { return cmp.Compare(b.used, a.used) })
}

// nextOfFirst passes over the blocks that have gone, or have children or holds.
func (x *Index) nextOfFirst() (Victim, bool) {
	for ; len(x.first) > 0; x.first = x.first[:len(x.first)-1] {
		if n := x.first[len(x.first)-1]; x.nodes[n.Key] == n && n.children == 0 {
			return Victim{n.Block, math.MinInt64}, true
		}
	}
	return Victim{}, false
}

// removedFromFirst lets a block's parent take its turn.
func (x *Index) removedFromFirst(n *node) {
	if last := len(x.first) - 1; last >= 0 && x.first[last] == n && n.parent != nil {
		x.first[last] = n.parent
	}
}
