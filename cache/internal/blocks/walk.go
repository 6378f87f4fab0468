package blocks

import (
	"encoding/binary"
	"fmt"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache/internal/boltfile"
)

// Walker goes down the tree by its edges, so it reads only what it visits. A damaged edge
// would hide all that follows it, so a Walker takes any child that it cannot find for damage.
// Nothing may write while it is used.
type Walker struct {
	Store *Store
	// Expected gives how many nodes are known to follow a node or a namespace's root directly.
	Expected func(key uint64) int
}

// Children returns the nodes that directly follow a key. They have only their keys, kinds, parents and tokens.
func (w Walker) Children(key uint64) (found []*Node, err error) {
	err = w.Store.File.View(func(tx boltfile.Tx) (err error) {
		found, err = w.children(tx.Tree(bucketEdges), key)
		return err
	})
	return found, err
}

func (w Walker) children(edges boltfile.Tree, parent uint64) (found []*Node, err error) {
	err = edges.Under(boltfile.Key(parent), func(k, v []byte) error {
		// A node's key is the hash of its edge, which makes it the edge's checksum.
		if len(k) < edgePrefixBytes || len(v) != 8 || xxhash.Sum64(k) != binary.BigEndian.Uint64(v) {
			return fmt.Errorf("%w: an edge fails its checksum", boltfile.ErrDamaged)
		}
		n := &Node{Kind: Kind(k[edgePrefixBytes-1]), Parent: parent, Tokens: decodeTokens(k[edgePrefixBytes:])}
		n.Key, found = binary.BigEndian.Uint64(v), append(found, n)
		return nil
	})
	if err == nil && len(found) < w.Expected(parent) {
		err = errNotFound
	}
	return found, err
}

// Subtrees lists roots and all that follows them, children before parents, but only as many
// as one commit deletes. Once those are deleted, the rest of the roots give the next ones.
func (w Walker) Subtrees(roots []uint64) (keys, rest []uint64, err error) {
	err = w.Store.File.View(func(tx boltfile.Tx) error {
		edges := tx.Tree(bucketEdges)
		var visit func(key uint64) (whole bool, err error)
		visit = func(key uint64) (whole bool, err error) {
			if len(keys) == deletionsPerCommit {
				return false, nil
			}
			children, err := w.children(edges, key)
			if err != nil {
				return false, err
			}
			for _, child := range children {
				if whole, err := visit(child.Key); !whole {
					return false, err
				}
			}
			if whole = len(keys) < deletionsPerCommit; whole {
				keys = append(keys, key)
			}
			return whole, nil
		}
		for rest = roots; len(rest) > 0; rest = rest[1:] {
			if whole, err := visit(rest[0]); !whole {
				return err
			}
		}
		return nil
	})
	return keys, rest, err
}

// Spaces is Store.Spaces, but takes it for damage if one of the known roots has nodes and no namespace.
func (w Walker) Spaces(known []uint64) (map[uint64]Namespace, error) {
	spaces, err := w.Store.Spaces()
	for _, root := range known {
		if _, found := spaces[root]; err == nil && !found && w.Expected(root) > 0 {
			err = w.Store.File.View(func(boltfile.Tx) error { return errNotFound }) // which has the file repaired
		}
	}
	return spaces, err
}
