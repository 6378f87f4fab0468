package blocks

import (
	"context"

	"rekindle/cache/internal/boltfile"
)

// Spaces returns the stored namespaces by their keys.
func (s *Store) Spaces() (found map[uint64]Namespace, err error) {
	found = map[uint64]Namespace{}
	err = s.File.View(func(tx boltfile.Tx) error {
		spaces, err := allSpaces(tx)
		for key, sp := range spaces {
			found[key] = sp.namespace()
		}
		return err
	})
	return found, err
}

// NodesIn returns the nodes of the namespaces with these keys. A Writer must have checked the pages.
func (s *Store) NodesIn(ctx context.Context, spaces map[uint64]bool) (nodes []*Node, err error) {
	err = s.File.View(func(tx boltfile.Tx) error {
		return EachNode(tx, func(n *Node) error {
			if spaces[n.Space] {
				nodes = append(nodes, n)
			}
			return ctx.Err()
		})
	})
	return nodes, err
}
