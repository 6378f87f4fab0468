package cache

import "rekindle/cache/internal/blocks"

// Key names the chain's last block, for TokensOf.
func (c Chain) Key() uint64 { return c.internal().End() }

// TokensOf returns the tokens of the chain with this Key, if the disk has its blocks in this namespace.
// A key is a hash, so they are a guess until Match has confirmed them.
func (s *Store) TokensOf(ns Namespace, key uint64) []int32 {
	return s.blocks.TokensEndingAt(blocks.Namespace(ns), key)
}
