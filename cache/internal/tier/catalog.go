package tier

import (
	"maps"
	"slices"
	"sync"

	"rekindle/cache/internal/blocks"
)

// maxCatalogBytes bounds the memory that describes the bucket. The oldest packs go out of sight first.
const maxCatalogBytes = 128 << 20

// packedNode is a node whose payload is in a pack.
type packedNode struct {
	*blocks.Node
	pack packID
}

// catalog is what this store knows to be in the bucket. Lookups use it alone, so they never wait for the network.
type catalog struct {
	mu       sync.RWMutex
	packs    map[packID][]*blocks.Node // also those that turned out damaged, so that they are not read again
	nodes    map[uint64]packedNode     // the newest copy
	children map[uint64][]*blocks.Node // by parent
	probes   map[packID]probes
	sets     probeSets
	bytes    int64
	tooOld   packID // packs up to this one do not fit
}

func newCatalog() catalog {
	return catalog{packs: map[packID][]*blocks.Node{}, nodes: map[uint64]packedNode{}, children: map[uint64][]*blocks.Node{}, probes: map[packID]probes{}}
}

func catalogBytes(nodes []*blocks.Node) int64 {
	total := 128
	for _, n := range nodes {
		total += 320 + 4*len(n.Tokens) + 8*len(n.Sums)
	}
	return int64(total)
}

func (c *catalog) count() int {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return len(c.nodes)
}

func (c *catalog) wants(id packID) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	_, known := c.packs[id]
	return !known && id > c.tooOld
}

func (c *catalog) packIDs() []packID {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Collect(maps.Keys(c.packs))
}

func (c *catalog) add(id packID, index packIndex) {
	nodes, probed := index.Nodes, c.sets.shared(index.Probes)
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, known := c.packs[id]; known {
		return
	}
	c.packs[id], c.probes[id] = nodes, probed
	c.bytes += catalogBytes(nodes)
	for _, n := range nodes {
		if old, known := c.nodes[n.Key]; !known || old.pack < id {
			c.unlink(old.Node)
			c.nodes[n.Key] = packedNode{n, id}
			c.children[n.Parent] = append(c.children[n.Parent], n)
		}
	}
	if c.bytes <= maxCatalogBytes {
		return
	}
	for _, oldest := range slices.Sorted(maps.Keys(c.packs)) {
		if c.bytes <= maxCatalogBytes-maxCatalogBytes/16 {
			break
		}
		c.remove(oldest)
		c.tooOld = max(c.tooOld, oldest)
	}
}

func (c *catalog) unlink(n *blocks.Node) {
	if n == nil || c.nodes[n.Key].Node != n {
		return
	}
	delete(c.nodes, n.Key)
	c.children[n.Parent] = slices.DeleteFunc(c.children[n.Parent], func(sibling *blocks.Node) bool { return sibling == n })
	if len(c.children[n.Parent]) == 0 {
		delete(c.children, n.Parent)
	}
}

func (c *catalog) remove(id packID) {
	nodes, known := c.packs[id]
	if !known {
		return
	}
	for _, n := range nodes {
		c.unlink(n)
	}
	delete(c.packs, id)
	delete(c.probes, id)
	c.bytes -= catalogBytes(nodes)
}

// forget takes out a pack that has left the bucket.
func (c *catalog) forget(id packID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(id)
}

// hide takes out a damaged node. The next save of its chain uploads a new copy.
func (c *catalog) hide(n *blocks.Node) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unlink(n)
}

// hidePack takes out the nodes of a pack whose data is missing.
func (c *catalog) hidePack(id packID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, n := range c.packs[id] {
		c.unlink(n)
	}
}

// packOf returns the newest pack that holds a node.
func (c *catalog) packOf(n *blocks.Node) (packID, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	held, known := c.nodes[n.Key]
	return held.pack, known && held.Link == n.Link
}

// extend continues a local match with blocks from the bucket.
func (c *catalog) extend(chain blocks.Chain, local blocks.Match) blocks.Match {
	c.mu.RLock()
	defer c.mu.RUnlock()
	size, at := chain.BlockTokens, chain.Namespace.Root()
	m := slices.Clip(local[:min(local.Tokens()/size, len(local))])
	if len(m) > 0 {
		at = m[len(m)-1].Node().Link
	}
	for tokens := range slices.Chunk(chain.Tokens[m.Tokens():], size) {
		n, used := c.closest(at, tokens)
		if n == nil {
			break
		}
		m, at = append(m, chain.Block(len(m), used, n, string(c.nodes[n.Key].pack))), n.Link
		if used < size || len(n.Tokens) > size {
			break
		}
	}
	return m
}

func (c *catalog) closest(parent blocks.Link, tokens []int32) (best *blocks.Node, most int) {
	self := parent.Child(blocks.KindBlock, tokens)
	if n := c.nodes[self.Key].Node; n != nil && n.Link == self && n.Follows(parent, blocks.KindBlock) {
		return n, len(tokens)
	}
	for _, n := range c.children[parent.Key] {
		if shared := blocks.SharedTokens(n.Tokens, tokens); shared > most && n.Follows(parent, blocks.KindBlock) {
			best, most = n, shared
		}
	}
	return best, most
}

// furthestSnapshot needs no path nodes: the chain itself gives every link on the way.
func (c *catalog) furthestSnapshot(chain blocks.Chain, _ blocks.Match) (m blocks.Match) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	at := chain.Namespace.Root()
	for start := 0; start <= len(chain.Tokens); start += chain.BlockTokens {
		tokens := chain.BlockAt(start)
		for _, n := range c.children[at.Key] {
			end := start + len(n.Tokens)
			if end > m.Tokens() && blocks.SharedTokens(n.Tokens, tokens) == len(n.Tokens) && n.Follows(at, blocks.KindSnapshot) {
				m = blocks.Match{chain.Snapshot(end, n, string(c.nodes[n.Key].pack))}
			}
		}
		at = at.Child(blocks.KindPath, tokens)
	}
	return m
}
