package cache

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

// variantMark sets a variant off from the salt, which carries it so that every format and release keys it alike.
const variantMark = "\x00"

// WithVariant returns the namespace for KV that something else shapes within one run
// of an engine, such as the adapter that a request chose. "" is no variant.
func (n Namespace) WithVariant(variant string) Namespace {
	n.Salt, _, _ = strings.Cut(n.Salt, variantMark)
	if variant != "" {
		n.Salt += variantMark + variant
	}
	return n
}

// Variant is what WithVariant was given.
func (n Namespace) Variant() string {
	_, variant, _ := strings.Cut(n.Salt, variantMark)
	return variant
}

// Chain is a run of tokens from the start of a prompt, cut into blocks. The last block may be short.
type Chain struct {
	Namespace   Namespace
	BlockTokens int // 0 means DefaultBlockTokens
	Tokens      []int32
}

func (c Chain) blockTokens() int {
	if c.BlockTokens > 0 {
		return c.BlockTokens
	}
	return DefaultBlockTokens
}

// link names a position in a chain. The key finds it; the proof, a SHA-256 of
// the namespace and every token so far, confirms it.
type link struct {
	key   uint64
	proof [sha256.Size]byte
}

func (n Namespace) root() link {
	var named []byte
	for _, part := range []string{n.Fingerprint, n.Tenant, n.Salt} {
		named = append(binary.BigEndian.AppendUint32(named, uint32(len(part))), part...)
	}
	// A client chooses its salt, and could make it collide in xxhash with another tenant's namespace.
	proof := sha256.Sum256(named)
	return link{xxhash.Sum64(proof[:]), proof}
}

func (l link) child(k kind, tokens []int32) link {
	edge := edgeKey(l.key, k, tokens)
	h := sha256.New()
	h.Write(l.proof[:])
	h.Write(edge)
	next := link{key: xxhash.Sum64(edge)}
	h.Sum(next.proof[:0])
	return next
}

// edgeKey sorts a block's children by their tokens, so the child that shares
// the most with a prompt is a neighbour of where that prompt would stand.
func edgeKey(parent uint64, k kind, tokens []int32) []byte {
	b := append(binary.BigEndian.AppendUint64(make([]byte, 0, 9+4*len(tokens)), parent), byte(k))
	return appendTokens(b, tokens)
}

func appendTokens(b []byte, tokens []int32) []byte {
	for _, t := range tokens {
		b = binary.BigEndian.AppendUint32(b, uint32(t))
	}
	return b
}

// step is one block of a chain, with the links on both sides of it.
type step struct {
	parent, self link
	start        int
	tokens       []int32
}

func (c Chain) steps(k kind) iter.Seq2[int, step] {
	return func(yield func(int, step) bool) {
		at, size := c.Namespace.root(), c.blockTokens()
		for start := 0; start < len(c.Tokens); start += size {
			tokens := c.Tokens[start:min(start+size, len(c.Tokens))]
			next := at.child(k, tokens)
			if !yield(start/size, step{at, next, start, tokens}) {
				return
			}
			at = next
		}
	}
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
