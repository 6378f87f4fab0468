package origin

import "rekindle/cache/internal/blocks"

// Disk is the part of the store in which a conversation may have KV.
type Disk struct {
	Spaces   []uint64 // the keys of its namespaces
	Children func(key uint64) ([]*blocks.Node, error)
}

// explore returns the nodes that may be c's, and those that branch off from them. What follows a node that has
// branched off is another conversation's, and is not read. So the cost does not grow with the size of the store.
func (d Disk) explore(c *conversation) (nodes []*blocks.Node, err error) {
	// c.Prefixes has a hash for each block, but another namespace may cut the same tokens into shorter ones.
	// So a node has surely branched off only once the longest block has passed without a known hash.
	longest := 0
	var visit func(children []*blocks.Node, space uint64, from position) error
	visit = func(children []*blocks.Node, space uint64, from position) error {
		for _, n := range children {
			n.Space, nodes = space, append(nodes, n)
			at := from.advance(c, n.Tokens)
			if !at.afterPrompt && at.unknown >= longest {
				continue
			}
			next, err := d.Children(n.Key)
			if err != nil {
				return err
			}
			if err := visit(next, space, at); err != nil {
				return err
			}
		}
		return nil
	}
	starts := make([][]*blocks.Node, len(d.Spaces))
	for i, space := range d.Spaces {
		if starts[i], err = d.Children(space); err != nil {
			return nil, err
		}
		for _, n := range starts[i] {
			longest = max(longest, len(n.Tokens))
		}
	}
	for i := 0; i < len(starts) && err == nil; i++ {
		err = visit(starts[i], d.Spaces[i], position{})
	}
	return nodes, err
}

// position is the end of some tokens, as one conversation sees it.
type position struct {
	hash        uint64
	unknown     int  // the tokens since the last prefix that the conversation has used
	afterPrompt bool // they begin with one of its prompts
}

func (at position) advance(c *conversation, tokens []int32) position {
	for i := 0; i < len(tokens) && !at.afterPrompt; i++ {
		at.hash, at.unknown = extend(at.hash, tokens[i]), at.unknown+1
		if c.Prefixes.has(at.hash) {
			at.unknown, at.afterPrompt = 0, c.Prompts.has(at.hash)
		}
	}
	return at
}
