package origin

import (
	"slices"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache/internal/blocks"
)

// Asked reports whether a block that ends after these tokens belongs to a request that was collected since the store was opened.
func (l *Log) Asked(tokens []int32) bool {
	end := blockEnds(tokens, len(tokens))[0]
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.requests {
		if r.shared && r.conversation.Prefixes.has(end) {
			return true
		}
	}
	return false
}

// Used is what one conversation has used of the store.
type Used struct {
	Spaces   []uint64 // the keys of its namespaces
	prefixes set
}

// UsedBy is false for an unknown request.
func (l *Log) UsedBy(requestID string) (Used, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r := l.requests[xxhash.Sum64String(requestID)]
	if r == nil {
		return Used{}, false
	}
	return Used{slices.Clone(r.conversation.Spaces), slices.Clone(r.conversation.Prefixes)}, true
}

// Branches returns the tokens of each branch of the conversation in one namespace, as far as the nodes there hold nothing else.
func (u Used) Branches(root uint64, children func(key uint64) ([]*blocks.Node, error)) (branches [][]int32, err error) {
	var visit func(key, hash uint64, tokens []int32) error
	visit = func(key, hash uint64, tokens []int32) error {
		next, err := children(key)
		goesOn := false
		for i := 0; i < len(next) && err == nil; i++ {
			end := hash
			for _, token := range next[i].Tokens {
				end = extend(end, token)
			}
			if u.prefixes.has(end) {
				goesOn, err = true, visit(next[i].Key, end, append(tokens, next[i].Tokens...))
			}
		}
		if !goesOn && len(tokens) > 0 {
			branches = append(branches, slices.Clone(tokens))
		}
		return err
	}
	err = visit(root, 0, nil)
	return branches, err
}
