package cache

import (
	"cmp"

	"rekindle/cache/internal/blocks"
)

// DefaultBlockTokens is the block length for engines that have none of their own.
const DefaultBlockTokens = 64

// Namespace separates KV that must never be mixed.
type Namespace struct {
	// Fingerprint covers the weights, tokenizer, adapter, KV type and layout,
	// block length and state format. A model's name or path is not one.
	Fingerprint  string
	Tenant, Salt string
	Label        string // the model's name, for listings; no part of the key
}

// WithVariant returns the namespace for KV that something else shapes within one run
// of an engine, such as the adapter that a request chose. "" is no variant.
func (n Namespace) WithVariant(variant string) Namespace {
	plain, _ := blocks.Namespace(n).SplitVariant()
	if variant != "" {
		plain.Salt += blocks.VariantMark + variant
	}
	return Namespace(plain)
}

// Variant is what WithVariant was given.
func (n Namespace) Variant() string {
	_, variant := blocks.Namespace(n).SplitVariant()
	return variant
}

// ForTurns returns the variant that holds a conversation's passing snapshots. Lasting ones are stored under n itself.
func (n Namespace) ForTurns() Namespace { return Namespace(blocks.Namespace(n).ForTurns()) }

// Chain is a run of tokens from the start of a prompt, cut into blocks. The last block may be short.
type Chain struct {
	Namespace   Namespace
	BlockTokens int // 0 means DefaultBlockTokens
	Tokens      []int32
}

func (c Chain) internal() blocks.Chain {
	return blocks.Chain{Namespace: blocks.Namespace(c.Namespace), BlockTokens: cmp.Or(max(c.BlockTokens, 0), DefaultBlockTokens), Tokens: c.Tokens}
}

// SharedTokens is the length of the common prefix of a and b.
func SharedTokens(a, b []int32) int { return blocks.SharedTokens(a, b) }

// Namespaces lists those stored under a fingerprint, most recently used first.
func (s *Store) Namespaces(fingerprint string) []Namespace {
	return convert(s.blocks.Namespaces(fingerprint), func(n blocks.Namespace) Namespace { return Namespace(n) })
}

// Recent returns up to n of the namespace's latest chains, of blocks or up to a
// snapshot, newest first. A chain that a newer one all but contains is left out.
func (s *Store) Recent(ns Namespace, n int) []Chain {
	return convert(s.blocks.Recent(blocks.Namespace(ns), n), func(c blocks.Chain) Chain { return Chain{ns, c.BlockTokens, c.Tokens} })
}

// convert maps between a public type and its internal twin. They cannot be aliases,
// because tools that compare Go APIs take a type that has changed its package for a break.
func convert[From, To any](from []From, one func(From) To) (to []To) {
	if len(from) > 0 {
		to = make([]To, len(from))
	}
	for i, v := range from {
		to[i] = one(v)
	}
	return to
}
