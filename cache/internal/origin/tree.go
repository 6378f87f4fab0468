package origin

import (
	"slices"

	"rekindle/cache/internal/blocks"
)

// prefix is a run of tokens that ends where some node does. It stands for that node in every
// namespace, since a block, a snapshot and the path to a snapshot reveal the same tokens.
type prefix struct {
	parent   *prefix
	children []*prefix
	tokens   []int32 // after the parent's
	length   int
	hash     uint64
	keys     []uint64 // of its nodes

	pinned bool
}

// tree holds the prefixes of some namespaces.
type tree struct {
	root   *prefix
	byHash map[uint64]*prefix
	order  []*prefix // parents first, without the root
	// unplaced nodes are in the shared tier, and follow a node that neither it nor the disk still has.
	unplaced []*blocks.Node
}

func newTree(nodes []*blocks.Node, pins []blocks.Chain) *tree {
	t := &tree{root: &prefix{}, byHash: map[uint64]*prefix{}}
	children, spaces := map[uint64][]*blocks.Node{}, map[uint64]bool{}
	for _, n := range nodes {
		children[n.Parent], spaces[n.Space] = append(children[n.Parent], n), true
	}
	var place func(at *prefix, key uint64)
	place = func(at *prefix, key uint64) {
		next := children[key]
		delete(children, key)
		for _, n := range next {
			p := t.child(at, n.Tokens)
			p.keys = append(p.keys, n.Key)
			place(p, n.Key)
		}
	}
	for space := range spaces {
		place(t.root, space)
	}
	for _, pin := range pins {
		at := t.root
		for tokens := range slices.Chunk(pin.Tokens, pin.BlockTokens) {
			at = t.child(at, tokens)
			at.pinned = true
		}
	}

	// The shared tier has snapshots without the paths that lead to them. The tokens of the blocks give those paths' keys.
	clear(spaces)
	for _, next := range children {
		spaces[next[0].Space] = true
	}
	var followPaths func(at *prefix, key uint64)
	followPaths = func(at *prefix, key uint64) {
		for _, p := range at.children {
			followPaths(p, blocks.Link{Key: key}.Child(blocks.KindPath, p.tokens).Key)
		}
		place(at, key)
	}
	for space := range spaces {
		followPaths(t.root, space)
	}
	for _, next := range children {
		t.unplaced = append(t.unplaced, next...)
	}
	return t
}

// child returns parent itself for no tokens, which is where a snapshot at the end of a block stands.
func (t *tree) child(parent *prefix, tokens []int32) *prefix {
	if len(tokens) == 0 {
		return parent
	}
	hash := parent.hash
	for _, token := range tokens {
		hash = extend(hash, token)
	}
	// The parent is part of the identity, because the same tokens may have been cut into blocks of two lengths.
	id := hash ^ parent.hash*3
	if t.byHash[id] == nil {
		p := &prefix{parent: parent, tokens: tokens, length: parent.length + len(tokens), hash: hash}
		t.byHash[id], t.order, parent.children = p, append(t.order, p), append(parent.children, p)
	}
	return t.byHash[id]
}

// hashes yields those of all the prefixes that end within p's own tokens.
func (p *prefix) hashes(yield func(uint64) bool) {
	hash := p.parent.hash
	for _, token := range p.tokens {
		hash = extend(hash, token)
		if !yield(hash) {
			return
		}
	}
}

// begins reports whether p's tokens are the start of a sibling's for which holds is true.
func (p *prefix) begins(holds func(*prefix) bool) bool {
	return slices.ContainsFunc(p.parent.children, func(sibling *prefix) bool {
		return sibling != p && blocks.SharedTokens(p.tokens, sibling.tokens) == len(p.tokens) && holds(sibling)
	})
}
