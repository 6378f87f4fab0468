package blocks

import (
	"encoding/binary"
	"slices"
	"time"

	"rekindle/cache/internal/boltfile"
)

// Head is the end of one of a namespace's latest chains. TokensEndingAt gives its tokens.
type Head struct {
	Namespace   Namespace
	BlockTokens int
	Key         uint64
	Used        time.Time
}

// Heads lists those of some namespaces, the one used last first.
func (s *Store) Heads(in func(Namespace) bool) (heads []Head) {
	s.Report("look up", s.File.View(func(tx boltfile.Tx) error {
		spaces, err := allSpaces(tx)
		for _, sp := range spaces {
			if in(sp.namespace()) {
				heads = append(heads, sp.heads(tx.Tree(bucketUsed))...)
			}
		}
		return err
	}))
	slices.SortFunc(heads, func(a, b Head) int { return b.Used.Compare(a.Used) })
	return heads
}

// heads leaves out those that have been removed.
func (sp space) heads(uses getter) (heads []Head) {
	for _, key := range sp.Heads {
		if used := uses.Get(boltfile.Key(key)); len(used) == 8 {
			heads = append(heads, Head{sp.namespace(), sp.BlockTokens, key, time.Unix(0, int64(binary.BigEndian.Uint64(used)))})
		}
	}
	return heads
}
