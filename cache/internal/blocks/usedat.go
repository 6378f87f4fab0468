package blocks

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"rekindle/cache/internal/boltfile"
)

// UsedAt finds, among a tenant's latest chains under a fingerprint, the one whose last use is nearest to a time.
// It returns its tokens as a chain in each variant of its namespace, or nothing.
func (s *Store) UsedAt(fingerprint, tenant string, at time.Time) (variants []Chain) {
	s.Report("look up", s.File.View(func(tx boltfile.Tx) error {
		spaces, err := allSpaces(tx)
		if err != nil {
			return err
		}
		maps.DeleteFunc(spaces, func(_ uint64, sp space) bool { return sp.Fingerprint != fingerprint || sp.Tenant != tenant })
		heads := headsNearest(tx, spaces, at)
		if len(heads) == 0 {
			return nil
		}
		// The nearest may be a snapshot on the way, so a neighbour that goes on from it takes its place.
		var tokens []int32
		for _, h := range heads[:min(len(heads), savesPerRequest)] {
			next, err := tokensUpTo(tx.Tree(bucketNodes), h.space, h.key)
			if err != nil {
				return err
			}
			if SharedTokens(tokens, next) == len(tokens) {
				tokens = next
			}
		}
		owner, _ := spaces[heads[0].space].namespace().SplitVariant()
		for _, sp := range spaces {
			if plain, _ := sp.namespace().SplitVariant(); plain.Root() == owner.Root() && len(tokens) > 0 {
				variants = append(variants, Chain{sp.namespace(), sp.BlockTokens, tokens})
			}
		}
		return nil
	}))
	return variants
}

// savesPerRequest is about how many chains one request ends: its rows, and its snapshots.
const savesPerRequest = 4

type timedHead struct {
	space, key uint64
	off        time.Duration
}

func headsNearest(tx boltfile.Tx, spaces map[uint64]space, at time.Time) (heads []timedHead) {
	uses := tx.Tree(bucketUsed)
	for root, sp := range spaces {
		for _, h := range sp.heads(uses) {
			heads = append(heads, timedHead{root, h.Key, h.Used.Sub(at).Abs()})
		}
	}
	slices.SortFunc(heads, func(a, b timedHead) int { return cmp.Compare(a.off, b.off) })
	return heads
}
