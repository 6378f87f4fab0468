package blocks

import (
	"bytes"
	"encoding/binary"
	"slices"

	"rekindle/cache/internal/boltfile"
)

// Match is a stored prefix of a chain: blocks in order, or one snapshot. Those on the disk come first.
type Match []Block

// Block is a stored payload.
type Block struct {
	Index  int   // its place in the chain
	Tokens int   // how many tokens the payload holds
	Used   int   // how many of them, from the first, belong to the match; fewer only in the last block
	Bytes  int64 // the payload's size

	node   *Node
	tenant string
	pack   string // empty if the disk has it
}

// Block describes n as block i of c, of whose tokens some are used. pack is empty if the disk has it.
func (c Chain) Block(i, used int, n *Node, pack string) Block {
	return Block{i, len(n.Tokens), used, n.Size, n, c.Namespace.Tenant, pack}
}

// Snapshot describes n as a snapshot at a position of c.
func (c Chain) Snapshot(position int, n *Node, pack string) Block {
	return Block{0, position, position, n.Size, n, c.Namespace.Tenant, pack}
}

// Node is the block's record.
func (b Block) Node() *Node { return b.node }

// IsRemote reports whether only the shared tier has the block.
func (b Block) IsRemote() bool { return b.pack != "" }

// Tokens is the prefix's length.
func (m Match) Tokens() (total int) {
	for _, b := range m {
		total += b.Used
	}
	return total
}

// Local leaves out the blocks that only the shared tier has.
func (m Match) Local() Match {
	if n := slices.IndexFunc(m, Block.IsRemote); n >= 0 {
		return m[:n]
	}
	return m
}

// Match finds the longest prefix of c on the disk, to the token. A failure is an empty match.
func (s *Store) Match(c Chain) Match {
	return s.lookUp(func(f finder) (m Match, err error) {
		for i, st := range c.Steps(KindBlock) {
			n, err := f.confirmed(st.Parent, KindBlock, st.Self.Key)
			if n == nil && err == nil {
				n, err = f.closest(st)
			}
			if n == nil {
				return m, err
			}
			m = append(m, c.Block(i, SharedTokens(n.Tokens, st.Tokens), n, ""))
			if n.Link != st.Self {
				break
			}
		}
		return m, nil
	})
}

func (s *Store) lookUp(find func(finder) (Match, error)) (m Match) {
	err := s.File.View(func(tx boltfile.Tx) (err error) {
		m, err = find(s.finder(tx))
		return err
	})
	if err != nil {
		s.Report("look up", err)
		return nil
	}
	return m
}

type finder struct {
	store        *Store
	nodes, edges boltfile.Tree
}

func (s *Store) finder(tx boltfile.Tx) finder {
	return finder{s, tx.Tree(bucketNodes), tx.Tree(bucketEdges)}
}

// node returns nil if there is none, or its payload is known to be damaged.
func (f finder) node(key uint64) (*Node, error) {
	if f.store.isDamaged(key) {
		return nil, nil
	}
	return getNode(f.nodes, key)
}

func (f finder) confirmed(parent Link, k Kind, key uint64) (*Node, error) {
	n, err := f.node(key)
	if n == nil || !n.Follows(parent, k) {
		return nil, err
	}
	return n, nil
}

// closest returns the sibling that shares the most tokens with st. It sorts just before or just after st.
func (f finder) closest(st Step) (best *Node, err error) {
	edge, most := edgeKey(st.Parent.Key, KindBlock, st.Tokens), 0
	for _, neighbour := range []func([]byte) (k, v []byte){f.edges.From, f.edges.Before} {
		k, v := neighbour(edge)
		if !bytes.HasPrefix(k, edge[:edgePrefixBytes]) {
			continue
		}
		n, err := f.confirmed(st.Parent, KindBlock, binary.BigEndian.Uint64(v))
		if err != nil {
			return nil, err
		}
		if n != nil && SharedTokens(n.Tokens, st.Tokens) > most {
			best, most = n, SharedTokens(n.Tokens, st.Tokens)
		}
	}
	return best, nil
}

// Ancestors visits the node at key and then those before it, until visit returns false.
func (s *Store) Ancestors(key uint64, visit func(*Node) bool) error {
	return s.File.View(func(tx boltfile.Tx) error {
		f := s.finder(tx)
		n, err := f.node(key)
		for n != nil && visit(n) {
			n, err = f.node(n.Parent)
		}
		return err
	})
}
