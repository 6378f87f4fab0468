package blocks

import (
	"bytes"
	"cmp"
	"errors"
	"slices"
	"time"

	"rekindle/cache/internal/boltfile"
)

// This file serves those who move many chains at once, as an export and an import do.

// Lineages returns the nodes with these keys and all that they follow, parents first, in the order in which the ends
// were saved. With them comes an empty chain for each of their namespaces, by its key.
func (s *Store) Lineages(ends []uint64) (nodes []*Node, spaces map[uint64]Chain, err error) {
	spaces = map[uint64]Chain{}
	err = s.File.View(func(tx boltfile.Tx) error {
		f, found := s.finder(tx), map[uint64]*Node{}
		for _, key := range ends {
			for found[key] == nil {
				n, err := f.node(key)
				if n == nil {
					return cmp.Or(err, errEvicted)
				}
				if found[key] = n; n.Parent != n.Space {
					key = n.Parent
					continue
				}
				sp, err := getSpace(tx.Tree(bucketSpaces), n.Space)
				if err != nil {
					return err
				}
				spaces[n.Space] = Chain{Namespace: sp.namespace(), BlockTokens: sp.BlockTokens}
			}
		}
		ends = slices.Clone(ends)
		slices.SortStableFunc(ends, func(a, b uint64) int { return cmp.Compare(found[a].Created, found[b].Created) })
		for _, key := range ends {
			from := len(nodes)
			for n := found[key]; n != nil; n = found[n.Parent] {
				nodes = append(nodes, n)
				delete(found, n.Key)
			}
			slices.Reverse(nodes[from:])
		}
		return nil
	})
	return nodes, spaces, err
}

// BlockTokens is the block length of the namespace with this key.
func (s *Store) BlockTokens(root uint64) int {
	var sp space
	s.Report("look up", s.File.View(func(tx boltfile.Tx) (err error) {
		sp, err = getSpace(tx.Tree(bucketSpaces), root)
		return err
	}))
	return cmp.Or(sp.BlockTokens, DefaultBlockTokens)
}

// Ends returns the keys of the nodes after a root that nothing follows.
func (w Walker) Ends(root uint64) (ends []uint64, err error) {
	err = w.Store.File.View(func(tx boltfile.Tx) error {
		for open := []uint64{root}; len(open) > 0; {
			key := open[len(open)-1]
			children, err := w.children(tx.Tree(bucketEdges), key)
			if err != nil {
				return err
			}
			if open = open[:len(open)-1]; len(children) == 0 && key != root {
				ends = append(ends, key)
			}
			for _, child := range children {
				open = append(open, child.Key)
			}
		}
		return nil
	})
	return ends, err
}

// Piece is one piece of a payload that is yet to be stored.
type Piece struct {
	Extent
	Data []byte
}

// StagePieces is Stage for pieces of any nodes, whose checksums are known already.
func (w Writer) StagePieces(pieces []Piece) error {
	size := 0
	for _, p := range pieces {
		size += len(p.Data)
	}
	return w.grow(size, func(tx boltfile.Tx) (err error) {
		for i := 0; i < len(pieces) && err == nil; i++ {
			p := pieces[i]
			if p.First == 0 {
				p.Node.Payload, err = nextPayload(tx)
			}
			err = errors.Join(err, stage(tx, p.Node.Payload, p.First, p.Data))
		}
		return err
	})
}

// CommitStaged adds nodes whose payloads are staged, all or none. latest has the chains that become the
// latest of their namespaces, the oldest first. Each namespace of the nodes needs at least one.
func (w Writer) CommitStaged(nodes []*Node, latest []Batch) error {
	// bbolt splits a page only at the commit, so keys that come out of order would take quadratic time.
	byKey := slices.SortedFunc(slices.Values(nodes), func(a, b *Node) int { return cmp.Compare(a.Key, b.Key) })
	edges := make([][]byte, len(nodes))
	for i, n := range nodes {
		edges[i] = append(n.edge(), boltfile.Key(n.Key)...)
	}
	split := func(edge []byte) (key, value []byte) { return edge[:len(edge)-8], edge[len(edge)-8:] }
	slices.SortFunc(edges, bytes.Compare)
	return w.file.UpdateWithinSize(func(tx boltfile.Tx) (err error) {
		// Keys that come in order would leave every page half empty.
		tx.Bucket(bucketNodes).FillPercent, tx.Bucket(bucketEdges).FillPercent = 0.9, 0.9
		for i := 0; i < len(nodes) && err == nil; i++ {
			n := byKey[i]
			edge, child := split(edges[i])
			err = errors.Join(
				tx.Bucket(bucketStaged).Delete(boltfile.Key(n.Payload)),
				put(tx, bucketNodes, boltfile.Key(n.Key), n.Encode()),
				put(tx, bucketEdges, edge, child),
			)
		}
		for i := 0; i < len(latest) && err == nil; i++ {
			b := latest[i]
			b.At = b.At.Add(time.Duration(i - len(latest))) // which keeps their order
			err = errors.Join(putUse(tx, b.Path[len(b.Path)-1], b.At), putSpace(tx, b))
		}
		return err
	})
}
