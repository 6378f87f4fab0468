package blocks

import (
	"crypto/sha256"
	"encoding/binary"
	"iter"
	"strings"

	"github.com/cespare/xxhash/v2"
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
	plain, _ := n.SplitVariant()
	if variant != "" {
		plain.Salt += VariantMark + variant
	}
	return plain
}

// Variant is what WithVariant was given.
func (n Namespace) Variant() string {
	_, variant := n.SplitVariant()
	return variant
}

// SplitVariant separates the client's salt from the variant. The salt carries
// the variant, so that every format and release derives the same keys.
func (n Namespace) SplitVariant() (plain Namespace, variant string) {
	n.Salt, variant, _ = strings.Cut(n.Salt, VariantMark)
	return n, variant
}

// VariantMark comes between a salt and its variant.
const VariantMark = "\x00"

// Chain is a run of tokens from the start of a prompt, cut into blocks. The last block may be short.
type Chain struct {
	Namespace   Namespace
	BlockTokens int // 0 means DefaultBlockTokens to package cache, which passes on only chains that are Sized
	Tokens      []int32
}

// Sized fills in the default block length.
func (c Chain) Sized() Chain {
	if c.BlockTokens <= 0 {
		c.BlockTokens = DefaultBlockTokens
	}
	return c
}

// Link names a position in a chain. The key finds it; the proof, a SHA-256 of
// the namespace and every token so far, confirms it.
type Link struct {
	Key   uint64
	Proof [sha256.Size]byte
}

// Root is the position before the first token.
func (n Namespace) Root() Link {
	var named []byte
	for _, part := range []string{n.Fingerprint, n.Tenant, n.Salt} {
		named = append(binary.BigEndian.AppendUint32(named, uint32(len(part))), part...)
	}
	// A client chooses its salt, and could make it collide in xxhash with another tenant's namespace.
	proof := sha256.Sum256(named)
	return Link{xxhash.Sum64(proof[:]), proof}
}

// Child is the position after these tokens.
func (l Link) Child(k Kind, tokens []int32) Link {
	edge := edgeKey(l.Key, k, tokens)
	h := sha256.New()
	h.Write(l.Proof[:])
	h.Write(edge)
	next := Link{Key: xxhash.Sum64(edge)}
	h.Sum(next.Proof[:0])
	return next
}

// edgePrefixBytes is the part of an edge's key that siblings of one kind share.
const edgePrefixBytes = 8 + 1

// edgeKey sorts a block's children by their tokens, so the child that shares
// the most with a prompt is a neighbour of where that prompt would stand.
func edgeKey(parent uint64, k Kind, tokens []int32) []byte {
	b := append(binary.BigEndian.AppendUint64(make([]byte, 0, edgePrefixBytes+4*len(tokens)), parent), byte(k))
	return appendTokens(b, tokens)
}

func appendTokens(b []byte, tokens []int32) []byte {
	for _, t := range tokens {
		b = binary.BigEndian.AppendUint32(b, uint32(t))
	}
	return b
}

// Step is one block of a chain, with the links on both sides of it.
type Step struct {
	Parent, Self Link
	Tokens       []int32
}

// Steps yields the chain's blocks, each with its index.
func (c Chain) Steps(k Kind) iter.Seq2[int, Step] {
	return func(yield func(int, Step) bool) {
		at := c.Namespace.Root()
		for start := 0; start < len(c.Tokens); start += c.BlockTokens {
			tokens := c.BlockAt(start)
			next := at.Child(k, tokens)
			if !yield(start/c.BlockTokens, Step{at, next, tokens}) {
				return
			}
			at = next
		}
	}
}

// BlockAt returns the tokens of the block that begins at this position.
func (c Chain) BlockAt(start int) []int32 {
	return c.Tokens[start:min(start+c.BlockTokens, len(c.Tokens))]
}

// SharedTokens is the length of the common prefix of a and b.
func SharedTokens(a, b []int32) int {
	n := min(len(a), len(b))
	for i := range n {
		if a[i] != b[i] {
			return i
		}
	}
	return n
}
