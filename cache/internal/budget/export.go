package budget

import (
	"context"
	"maps"
	"slices"

	"rekindle/cache/internal/blocks"
)

// An export or an import may take minutes, and the store goes on meanwhile. So each holds its nodes as a pin would,
// behind the real pins and in memory alone. A purge, or a limit that is lowered, still takes them.

// beginHold runs under the write lock.
func (b *Budget) beginHold(nodes map[uint64]pinnedNode) *pin {
	p := &pin{nodes: nodes}
	b.passing = append(b.passing, p)
	b.holdPins()
	return p
}

// endHold runs under the write lock.
func (b *Budget) endHold(p *pin) {
	b.passing = slices.DeleteFunc(b.passing, func(other *pin) bool { return other == p })
	b.holdPins()
}

// forgetLostHolds runs under the write lock. A node that is saved again is another to the index, and has no hold to release.
func (b *Budget) forgetLostHolds() {
	for _, p := range b.passing {
		maps.DeleteFunc(p.nodes, func(key uint64, n pinnedNode) bool { return !b.indexFor(n.tenant).Has(key) })
	}
}

// Selection is some chains, which stay in the store until Release.
type Selection struct {
	Nodes   []*blocks.Node          // parents first
	Spaces  map[uint64]blocks.Chain // without tokens, by their keys
	Release func()
}

// Select holds the chains whose ends choose names.
func (b *Budget) Select(ctx context.Context, choose Chooser) (s Selection, err error) {
	err = b.Exclusively(ctx, func() error {
		spaces, err := b.store.Spaces()
		if err != nil {
			return err
		}
		ends, err := choose(spaces, b.walker())
		if err != nil {
			return err
		}
		if s.Nodes, s.Spaces, err = b.store.Lineages(ends); err != nil {
			return err
		}
		nodes := make(map[uint64]pinnedNode, len(s.Nodes))
		for _, n := range s.Nodes {
			nodes[n.Key] = pinnedNode{s.Spaces[n.Space].Namespace.Tenant, n.Cost()}
		}
		hold := b.beginHold(nodes)
		s.Release = func() {
			_ = b.lock(context.Background()) // It cannot fail: the context is never cancelled.
			defer b.unlock()
			b.endHold(hold)
		}
		return nil
	})
	return s, err
}
