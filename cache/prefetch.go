package cache

import (
	"context"

	"rekindle/cache/internal/blocks"
)

// maxPrefetchBytes leaves the page cache to the weights that are being loaded at the same time.
const maxPrefetchBytes = 2 << 30

// Prefetch reads into the page cache the KV that a prompt is likely to load, where the prompt has the first
// shared of a record's hashes. It returns how many bytes it has read. It is a hint, and marks nothing as used.
//
// It is for when there is no engine to tokenize the prompt. The record's tokens are taken to be the chain that was used at the record's time.
func (s *Store) Prefetch(ctx context.Context, r *PrefixRecord, shared int) (bytes int64) {
	if shared == 0 {
		return 0
	}
	var extents []blocks.Extent
	for _, c := range s.blocks.UsedAt(r.Fingerprint, r.Tenant, r.At) {
		c.Tokens = c.Tokens[:len(c.Tokens)*PrefixBytes(r.Hashes[:shared])/max(PrefixBytes(r.Hashes), 1)]
		for _, block := range append(s.blocks.Match(c), s.blocks.MatchSnapshot(c)...) {
			extents = append(extents, block.Pieces()...)
		}
	}
	var planned int64
	for i, e := range extents {
		planned += e.Size
		if planned > maxPrefetchBytes {
			extents = extents[:i]
			break
		}
	}
	// The load that follows meets any failure again.
	_, _ = s.blocks.Read(ctx, extents, nil, func(_ int, piece []byte) error {
		bytes += int64(len(piece))
		return nil
	})
	return bytes
}
