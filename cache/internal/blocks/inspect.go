package blocks

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"rekindle/cache/internal/boltfile"
)

// Namespaces lists those stored under a fingerprint, most recently used first.
func (s *Store) Namespaces(fingerprint string) (found []Namespace) {
	var spaces map[uint64]space
	s.Report("look up", s.File.View(func(tx boltfile.Tx) (err error) {
		spaces, err = allSpaces(tx)
		return err
	}))
	for _, sp := range slices.SortedFunc(maps.Values(spaces), func(a, b space) int { return b.Used.Compare(a.Used) }) {
		if sp.Fingerprint == fingerprint {
			found = append(found, sp.namespace())
		}
	}
	return found
}

// Recent returns up to n of the namespace's latest chains, newest first. A chain that a newer one all but contains is left out.
func (s *Store) Recent(ns Namespace, n int) (chains []Chain) {
	s.Report("look up", s.File.View(func(tx boltfile.Tx) error {
		root := ns.Root().Key
		sp, err := getSpace(tx.Tree(bucketSpaces), root)
		for i := 0; i < len(sp.Heads) && len(chains) < n && err == nil; i++ {
			var tokens []int32
			tokens, err = tokensUpTo(tx.Tree(bucketNodes), root, sp.Heads[i])
			outdated := func(c Chain) bool { return SharedTokens(c.Tokens, tokens)*10 >= len(tokens)*9 }
			if len(tokens) > 0 && !slices.ContainsFunc(chains, outdated) {
				chains = append(chains, Chain{ns, sp.BlockTokens, tokens})
			}
		}
		return err
	}))
	return chains
}

func tokensUpTo(nodes getter, root, key uint64) ([]int32, error) {
	var parts [][]int32
	for key != root {
		n, err := getNode(nodes, key)
		if n == nil {
			return nil, err
		}
		parts, key = append(parts, n.Tokens), n.Parent
	}
	slices.Reverse(parts)
	return slices.Concat(parts...), nil
}

// Holding is what the store has for one namespace, with all its variants.
type Holding struct {
	Model       string    `json:"model"`
	Fingerprint string    `json:"fingerprint"`
	Tenant      string    `json:"tenant"`
	Salted      bool      `json:"salted"`
	Blocks      int       `json:"blocks"`
	Snapshots   int       `json:"snapshots"`
	Tokens      int       `json:"tokens"`
	Bytes       int64     `json:"bytes"`
	LastUsed    time.Time `json:"last_used"`
}

// List sums up each namespace, most recently used first. A Writer must have checked the pages.
func (s *Store) List(ctx context.Context) ([]Holding, error) {
	byRoot, bySpace, pathTokens := map[Link]*Holding{}, map[uint64]*Holding{}, map[*Holding]int{}
	err := s.File.View(func(tx boltfile.Tx) error {
		spaces, err := allSpaces(tx)
		if err != nil {
			return err
		}
		for key, sp := range spaces {
			ns, _ := sp.namespace().SplitVariant()
			h := cmp.Or(byRoot[ns.Root()], &Holding{Fingerprint: ns.Fingerprint, Tenant: ns.Tenant, Salted: ns.Salt != ""})
			if !sp.Used.Before(h.LastUsed) {
				h.Model, h.LastUsed = sp.Label, sp.Used
			}
			byRoot[ns.Root()], bySpace[key] = h, h
		}
		return EachNode(tx, func(n *Node) error {
			h := cmp.Or(bySpace[n.Space], &Holding{})
			h.Bytes += n.Size
			switch n.Kind {
			case KindBlock:
				h.Blocks, h.Tokens = h.Blocks+1, h.Tokens+len(n.Tokens)
			case KindSnapshot:
				h.Snapshots, pathTokens[h] = h.Snapshots+1, pathTokens[h]+len(n.Tokens)
			case KindPath:
				pathTokens[h] += len(n.Tokens)
			}
			return ctx.Err()
		})
	})
	var holdings []Holding
	for _, h := range byRoot {
		h.Tokens = cmp.Or(h.Tokens, pathTokens[h]) // snapshots that stand on blocks add no tokens
		holdings = append(holdings, *h)
	}
	slices.SortFunc(holdings, func(a, b Holding) int { return b.LastUsed.Compare(a.LastUsed) })
	return holdings, err
}

// Verify reads every payload, and leaves those that fail for the next Writer to remove. A Writer must have checked the pages.
func (s *Store) Verify(ctx context.Context) (checked int, bytes int64, damaged int, err error) {
	var nodes []*Node
	err = s.File.View(func(tx boltfile.Tx) error {
		return EachNode(tx, func(n *Node) error {
			if err := n.checkEdge(tx.Tree(bucketEdges)); err != nil {
				return err
			}
			n.Tokens = nil // to save memory
			if n.Kind != KindPath {
				nodes = append(nodes, n)
			}
			return ctx.Err()
		})
	})
	for ; checked < len(nodes) && err == nil; checked++ {
		bytes += nodes[checked].Size
		_, err = s.Read(ctx, nodes[checked].Pieces(""), nil, func(int, []byte) error { return nil })
		if errors.As(err, &DamagedError{}) {
			damaged++
		}
		if AlreadyCounted(err) {
			err = nil
		}
	}
	return checked, bytes, damaged, err
}
