package cache

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"

	bolt "go.etcd.io/bbolt"
)

// Match is a stored prefix of a chain.
type Match struct {
	Tokens int // the prefix's length
	Blocks []Block
}

// Block is a stored payload.
type Block struct {
	Index  int   // its place in the chain
	Tokens int   // how many tokens the payload holds
	Used   int   // how many of them, from the first, belong to the match; fewer only in the last block
	Bytes  int64 // the payload's size

	node   *node
	tenant string
	pack   packID // empty if the disk has it
}

// First keeps the first n blocks.
func (m Match) First(n int) Match {
	n = min(n, len(m.Blocks))
	for _, b := range m.Blocks[n:] {
		m.Tokens -= b.Used
	}
	m.Blocks = m.Blocks[:n]
	return m
}

// From leaves out the first n blocks, for an engine that holds them already.
func (m Match) From(n int) Match {
	m.Blocks = m.Blocks[min(n, len(m.Blocks)):]
	return m
}

// Local leaves out the blocks that only the shared tier has.
func (m Match) Local() Match {
	if n := slices.IndexFunc(m.Blocks, func(b Block) bool { return b.pack != "" }); n >= 0 {
		return m.First(n)
	}
	return m
}

// Bytes is what loading the match reads.
func (m Match) Bytes() (total int64) {
	for _, b := range m.Blocks {
		total += b.Bytes
	}
	return total
}

// Match finds the longest stored prefix of c, to the token. A failure is an empty match.
// It goes on into the shared tier where fetching is expected to beat prefill.
func (s *Store) Match(c Chain) Match {
	if s.shared == nil {
		return s.matchDisk(c)
	}
	return s.shared.improve(c, s.matchDisk(c), s.shared.catalog.extend)
}

func (s *Store) matchDisk(c Chain) Match {
	return s.lookUp(func(f finder) (m Match, err error) {
		for i, st := range c.steps(kindBlock) {
			n, err := f.confirmed(st.parent, kindBlock, st.self.key)
			if n == nil && err == nil {
				n, err = f.closest(st)
			}
			if n == nil {
				return m, err
			}
			used := SharedTokens(n.tokens, st.tokens)
			m.Tokens += used
			m.Blocks = append(m.Blocks, Block{i, len(n.tokens), used, n.size, n, c.Namespace.Tenant, ""})
			if n.link != st.self {
				break
			}
		}
		return m, nil
	})
}

func (s *Store) lookUp(find func(finder) (Match, error)) (m Match) {
	err := s.db.view(func(_ *handle, tx *bolt.Tx) (err error) {
		m, err = find(s.finder(tx))
		return err
	})
	if err != nil {
		s.failedUnlessKnown("look up", err)
		return Match{}
	}
	return m
}

// failedUnlessKnown leaves out errUnavailable, whose cause was counted when it arose.
func (s *Store) failedUnlessKnown(what string, err error) {
	if err != nil && !errors.Is(err, errUnavailable) {
		s.Failed(what, err)
	}
}

type finder struct {
	store        *Store
	nodes, edges tree
}

func (s *Store) finder(tx *bolt.Tx) finder {
	root := rootTree(tx)
	return finder{s, root.bucket(bucketNodes), root.bucket(bucketEdges)}
}

// node returns nil if there is none, or it is condemned.
func (f finder) node(key uint64) (*node, error) {
	if f.store.isCondemned(key) {
		return nil, nil
	}
	return getNode(f.nodes, key)
}

func (f finder) confirmed(parent link, k kind, key uint64) (*node, error) {
	n, err := f.node(key)
	if n == nil || !n.follows(parent, k) {
		return nil, err
	}
	return n, nil
}

// neighbours returns the siblings that sort just before and after st.
func (f finder) neighbours(st step) (found []*node, err error) {
	edge := edgeKey(st.parent.key, kindBlock, st.tokens)
	consider := func(k, v []byte) {
		if err == nil && bytes.HasPrefix(k, edge[:9]) {
			var n *node
			if n, err = f.confirmed(st.parent, kindBlock, binary.BigEndian.Uint64(v)); n != nil {
				found = append(found, n)
			}
		}
	}
	consider(f.edges.from(edge))
	consider(f.edges.before(edge))
	return found, err
}

func (f finder) closest(st step) (best *node, err error) {
	siblings, err := f.neighbours(st)
	most := 0
	for _, n := range siblings {
		if shared := SharedTokens(n.tokens, st.tokens); shared > most {
			best, most = n, shared
		}
	}
	return best, err
}

// Namespaces lists those stored under a fingerprint, most recently used first.
func (s *Store) Namespaces(fingerprint string) (found []Namespace) {
	var spaces []space
	s.failedUnlessKnown("look up", s.db.view(func(_ *handle, tx *bolt.Tx) error {
		all, err := allSpaces(tx)
		for _, sp := range all {
			if sp.Fingerprint == fingerprint {
				spaces = append(spaces, sp)
			}
		}
		return err
	}))
	slices.SortFunc(spaces, func(a, b space) int { return b.Used.Compare(a.Used) })
	for _, sp := range spaces {
		found = append(found, sp.namespace())
	}
	return found
}

// Recent returns up to n of the namespace's latest chains, of blocks or up to a
// snapshot, newest first. A chain that a newer one all but contains is left out.
func (s *Store) Recent(ns Namespace, n int) (chains []Chain) {
	s.failedUnlessKnown("look up", s.db.view(func(_ *handle, tx *bolt.Tx) error {
		root := ns.root().key
		sp, err := getSpace(rootTree(tx).bucket(bucketSpaces), root)
		for _, head := range sp.Heads {
			if err != nil || len(chains) >= n {
				break
			}
			var tokens []int32
			tokens, err = tokensUpTo(rootTree(tx).bucket(bucketNodes), root, head)
			outdated := func(c Chain) bool { return SharedTokens(c.Tokens, tokens)*10 >= len(tokens)*9 }
			if len(tokens) > 0 && !slices.ContainsFunc(chains, outdated) {
				chains = append(chains, Chain{Namespace: ns, BlockTokens: sp.BlockTokens, Tokens: tokens})
			}
		}
		return err
	}))
	return chains
}

func tokensUpTo(nodes tree, root, key uint64) ([]int32, error) {
	var parts [][]int32
	for key != root {
		n, err := getNode(nodes, key)
		if n == nil {
			return nil, err
		}
		parts, key = append(parts, n.tokens), n.parent
	}
	slices.Reverse(parts)
	return slices.Concat(parts...), nil
}
