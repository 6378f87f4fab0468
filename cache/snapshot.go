package cache

import (
	"bytes"
	"context"
	"encoding/binary"
	"slices"
)

// MatchSnapshot finds the snapshot taken furthest along c. The match has one block, or none.
func (s *Store) MatchSnapshot(c Chain) Match {
	m, _ := s.matchDiskSnapshot(c)
	if s.shared == nil {
		return m
	}
	return s.shared.improve(c, m, s.shared.catalog.furthestSnapshot)
}

// Snapshots lists the positions along c at which the disk has a snapshot, in order.
func (s *Store) Snapshots(c Chain) (positions []int) {
	found, _ := s.snapshotsAlong(c)
	for _, b := range found {
		positions = append(positions, b.Tokens)
	}
	return positions
}

// RemoveSnapshots deletes from the disk those at these positions along c.
func (s *Store) RemoveSnapshots(ctx context.Context, c Chain, positions ...int) error {
	if len(positions) == 0 {
		return nil
	}
	if err := s.beginSave(ctx, false); err != nil {
		return err
	}
	defer s.doneWriting()
	found, paths := s.snapshotsAlong(c)
	index := s.indexFor(c.Namespace.Tenant)
	var keys []uint64
	for _, b := range found {
		if slices.Contains(positions, b.Tokens) && index.Remove(b.node.key) {
			keys = append(keys, b.node.key)
		}
	}
	// The index gives up only a node without children, so this stops where the path still leads somewhere.
	for _, key := range slices.Backward(paths) {
		if !index.Remove(key) {
			break
		}
		keys = append(keys, key)
	}
	return s.delete(keys)
}

// matchDiskSnapshot also counts the chain's leading path nodes that are stored.
func (s *Store) matchDiskSnapshot(c Chain) (m Match, paths int) {
	found, path := s.snapshotsAlong(c)
	if last := len(found) - 1; last >= 0 {
		m = Match{found[last].Tokens, found[last:]}
	}
	return m, len(path)
}

// snapshotsAlong returns the snapshots on c's path, in order, and the keys of that path's stored nodes.
func (s *Store) snapshotsAlong(c Chain) (found []Block, paths []uint64) {
	m := s.lookUp(func(f finder) (m Match, err error) {
		at, size := c.Namespace.root(), c.blockTokens()
		for start := 0; ; start += size {
			tokens := c.Tokens[start:min(start+size, len(c.Tokens))]
			within, err := f.snapshotsWithin(at, tokens)
			if err != nil {
				return m, err
			}
			for _, n := range within {
				end := start + len(n.tokens)
				m.Blocks = append(m.Blocks, Block{0, end, end, n.size, n, c.Namespace.Tenant, ""})
			}
			if len(tokens) < size {
				return m, nil
			}
			n, err := f.confirmed(at, kindPath, at.child(kindPath, tokens).key)
			if n == nil {
				return m, err
			}
			at, paths = n.link, append(paths, n.key)
		}
	})
	return m.Blocks, paths
}

func (f finder) snapshotsWithin(parent link, tokens []int32) (found []*node, err error) {
	edge := edgeKey(parent.key, kindSnapshot, tokens)
	err = f.edges.under(edge[:9], func(k, v []byte) error {
		if !bytes.HasPrefix(edge, k) {
			return nil
		}
		n, err := f.confirmed(parent, kindSnapshot, binary.BigEndian.Uint64(v))
		if n != nil && SharedTokens(n.tokens, tokens) == len(n.tokens) {
			found = append(found, n)
		}
		return err
	})
	return found, err
}
