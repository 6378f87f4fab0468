package cache

import (
	"encoding/binary"
	"sort"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache/internal/history"
)

// hashEvery is the most text between two prefix hashes.
const hashEvery = 1 << 10

// PrefixHash names a prefix of a prompt, by its hash Key and its length in Bytes.
type PrefixHash = history.PrefixHash

// PrefixHasher hashes a prompt's prefixes: one at the end of each part, and one
// for each KiB within a part. It needs no tokenizer.
type PrefixHasher struct {
	hash     xxhash.Digest
	bytes    int
	unhashed int // bytes since the last prefix hash
	hashes   []PrefixHash
}

// NewPrefixHasher starts a prompt. Prompts with different seeds share no hash.
func NewPrefixHasher(seeds ...string) *PrefixHasher {
	h := &PrefixHasher{}
	h.hash.Reset()
	for _, seed := range seeds {
		h.Mark(seed)
	}
	return h
}

// Mark adds structure (a field's name, a bracket) that shapes the hash but has no length.
func (h *PrefixHasher) Mark(s string) {
	// 0xFF occurs in no UTF-8 text, so a mark cannot be mistaken for text.
	head := [5]byte{0xFF}
	binary.LittleEndian.PutUint32(head[1:], uint32(len(s)))
	_, _ = h.hash.Write(head[:]) // a Digest never fails
	_, _ = h.hash.WriteString(s)
}

// Text adds prompt text.
func (h *PrefixHasher) Text(s string) {
	for len(s) > 0 {
		n := min(len(s), hashEvery-h.unhashed)
		_, _ = h.hash.WriteString(s[:n])
		s, h.bytes, h.unhashed = s[n:], h.bytes+n, h.unhashed+n
		if h.unhashed == hashEvery {
			h.EndPart()
		}
	}
}

// EndPart ends a part, such as a message, and returns the hash of the prefix so far.
func (h *PrefixHasher) EndPart() PrefixHash {
	hash := PrefixHash{Key: h.hash.Sum64(), Bytes: h.bytes}
	h.hashes, h.unhashed = append(h.hashes, hash), 0
	return hash
}

// Hashes returns those so far, shortest first.
func (h *PrefixHasher) Hashes() []PrefixHash { return h.hashes }

// SharedHashes counts the leading prefix hashes that two prompts have in common.
func SharedHashes(a, b []PrefixHash) int {
	return sort.Search(min(len(a), len(b)), func(i int) bool { return a[i].Key != b[i].Key })
}

// PrefixBytes is the length of the prompt up to the last of these hashes.
func PrefixBytes(hashes []PrefixHash) int {
	if len(hashes) == 0 {
		return 0
	}
	return hashes[len(hashes)-1].Bytes
}
