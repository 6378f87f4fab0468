package cache

import (
	"slices"

	"rekindle/cache/internal/blocks"
)

// DefaultBlockTokens is the block length for engines that have none of their own.
const DefaultBlockTokens = blocks.DefaultBlockTokens

// DoctorTenant has the prompts that rekindle makes up to check an engine.
const DoctorTenant = "(doctor)"

type (
	// Namespace separates KV that must never be mixed.
	Namespace = blocks.Namespace
	// Chain is a run of tokens from the start of a prompt, cut into blocks.
	Chain = blocks.Chain
)

// SharedTokens is the length of the common prefix of a and b.
func SharedTokens(a, b []int32) int { return blocks.SharedTokens(a, b) }

// Namespaces lists those stored under a fingerprint, most recently used first.
func (s *Store) Namespaces(fingerprint string) []Namespace {
	return s.blocks.Namespaces(fingerprint)
}

// Recent returns up to n of the namespace's latest chains, of blocks or up to a
// snapshot, newest first. A chain that a newer one all but contains is left out.
func (s *Store) Recent(ns Namespace, n int) []Chain {
	return s.blocks.Recent(ns, n)
}

// TokensOf returns the tokens of the chain with this Key, if the disk has its blocks in this namespace.
// A key is a hash, so they are a guess until Match has confirmed them.
func (s *Store) TokensOf(ns Namespace, key uint64) []int32 { return s.blocks.TokensEndingAt(ns, key) }

// collect returns what one makes of each element.
func collect[From, To any](from []From, one func(From) To) (to []To) {
	to = slices.Grow(to, len(from))
	for _, v := range from {
		to = append(to, one(v))
	}
	return to
}
