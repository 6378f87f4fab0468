package blocks

import (
	"bytes"
	"encoding/binary"
)

// Snapshots returns those on the disk along c, in order, and the keys of the path nodes that lead to them.
func (s *Store) Snapshots(c Chain) (found []Block, path []uint64) {
	found = s.lookUp(func(f finder) (m Match, err error) {
		at := c.Namespace.Root()
		for start := 0; ; start += c.BlockTokens {
			tokens := c.BlockAt(start)
			within, err := f.snapshotsWithin(at, tokens)
			if err != nil {
				return nil, err
			}
			for _, n := range within {
				m = append(m, c.Snapshot(start+len(n.Tokens), n, ""))
			}
			if len(tokens) < c.BlockTokens {
				return m, nil
			}
			n, err := f.confirmed(at, KindPath, at.Child(KindPath, tokens).Key)
			if n == nil {
				return m, err
			}
			at, path = n.Link, append(path, n.Key)
		}
	})
	return found, path
}

// MatchSnapshot finds the snapshot on the disk that was taken furthest along c.
func (s *Store) MatchSnapshot(c Chain) Match {
	found, _ := s.Snapshots(c)
	return found[max(len(found)-1, 0):]
}

func (f finder) snapshotsWithin(parent Link, tokens []int32) (found []*Node, err error) {
	edge := edgeKey(parent.Key, KindSnapshot, tokens)
	err = f.edges.Under(edge[:edgePrefixBytes], func(k, v []byte) error {
		if !bytes.HasPrefix(edge, k) {
			return nil
		}
		n, err := f.confirmed(parent, KindSnapshot, binary.BigEndian.Uint64(v))
		if n != nil && SharedTokens(n.Tokens, tokens) == len(n.Tokens) {
			found = append(found, n)
		}
		return err
	})
	return found, err
}
