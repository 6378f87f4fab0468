package cache

import (
	"maps"
	"slices"
	"sync"
)

// maxCatalogBytes bounds the memory that describes the bucket. The oldest packs go out of sight first.
const maxCatalogBytes = 128 << 20

// sharedNode is a node whose payload is in a pack.
type sharedNode struct {
	*node
	pack packID
}

// catalog is what this store knows to be in the bucket. Lookups use it alone, so they never wait for the network.
type catalog struct {
	mu       sync.RWMutex
	packs    map[packID][]*node    // also those that turned out damaged, so that they are not read again
	nodes    map[uint64]sharedNode // the newest copy
	children map[uint64][]*node    // by parent
	bytes    int64
	horizon  packID // packs up to this one do not fit
}

func newCatalog() catalog {
	return catalog{packs: map[packID][]*node{}, nodes: map[uint64]sharedNode{}, children: map[uint64][]*node{}}
}

func catalogBytes(nodes []*node) int64 {
	total := 128
	for _, n := range nodes {
		total += 320 + 4*len(n.tokens) + 8*len(n.sums)
	}
	return int64(total)
}

func (c *catalog) blocks() int {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return len(c.nodes)
}

func (c *catalog) wants(id packID) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	_, known := c.packs[id]
	return !known && id > c.horizon
}

func (c *catalog) packIDs() []packID {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Collect(maps.Keys(c.packs))
}

func (c *catalog) add(id packID, nodes []*node) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, known := c.packs[id]; known {
		return
	}
	c.packs[id] = nodes
	c.bytes += catalogBytes(nodes)
	for _, n := range nodes {
		if old, known := c.nodes[n.key]; !known || old.pack < id {
			c.unlink(old.node)
			c.nodes[n.key] = sharedNode{n, id}
			c.children[n.parent] = append(c.children[n.parent], n)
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
		c.horizon = max(c.horizon, oldest)
	}
}

func (c *catalog) unlink(n *node) {
	if n == nil || c.nodes[n.key].node != n {
		return
	}
	delete(c.nodes, n.key)
	c.children[n.parent] = slices.DeleteFunc(c.children[n.parent], func(sibling *node) bool { return sibling == n })
	if len(c.children[n.parent]) == 0 {
		delete(c.children, n.parent)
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
	c.bytes -= catalogBytes(nodes)
}

// forget takes out a pack that has left the bucket.
func (c *catalog) forget(id packID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(id)
}

// condemn hides a damaged node. The next save of its chain uploads a new copy.
func (c *catalog) condemn(n *node) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unlink(n)
}

// condemnPack hides the nodes of a pack whose data is missing.
func (c *catalog) condemnPack(id packID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, n := range c.packs[id] {
		c.unlink(n)
	}
}

// packOf returns the newest pack that holds a node.
func (c *catalog) packOf(n *node) (packID, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	held, known := c.nodes[n.key]
	return held.pack, known && held.link == n.link
}

// extend continues a local match with blocks from the bucket.
func (c *catalog) extend(chain Chain, local Match) Match {
	c.mu.RLock()
	defer c.mu.RUnlock()
	size, at := chain.blockTokens(), chain.Namespace.root()
	m := local.First(local.Tokens / size)
	if m.Blocks = slices.Clip(m.Blocks); len(m.Blocks) > 0 {
		at = m.Blocks[len(m.Blocks)-1].node.link
	}
	for tokens := range slices.Chunk(chain.Tokens[m.Tokens:], size) {
		n, used := c.closest(at, tokens)
		if n == nil {
			break
		}
		m.Tokens += used
		m.Blocks = append(m.Blocks, Block{len(m.Blocks), len(n.tokens), used, n.size, n, chain.Namespace.Tenant, c.nodes[n.key].pack})
		if at = n.link; used < size || len(n.tokens) > size {
			break
		}
	}
	return m
}

func (c *catalog) closest(parent link, tokens []int32) (best *node, most int) {
	self := parent.child(kindBlock, tokens)
	if n := c.nodes[self.key].node; n != nil && n.link == self && n.follows(parent, kindBlock) {
		return n, len(tokens)
	}
	for _, n := range c.children[parent.key] {
		if shared := SharedTokens(n.tokens, tokens); shared > most && n.follows(parent, kindBlock) {
			best, most = n, shared
		}
	}
	return best, most
}

// furthestSnapshot needs no path nodes: the chain itself gives every link on the way.
func (c *catalog) furthestSnapshot(chain Chain, _ Match) (m Match) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	at, size := chain.Namespace.root(), chain.blockTokens()
	for start := 0; start <= len(chain.Tokens); start += size {
		tokens := chain.Tokens[start:min(start+size, len(chain.Tokens))]
		for _, n := range c.children[at.key] {
			end := start + len(n.tokens)
			if end > m.Tokens && SharedTokens(n.tokens, tokens) == len(n.tokens) && n.follows(at, kindSnapshot) {
				m = Match{end, []Block{{0, end, end, n.size, n, chain.Namespace.Tenant, c.nodes[n.key].pack}}}
			}
		}
		at = at.child(kindPath, tokens)
	}
	return m
}
