package cache

import (
	"encoding/binary"
	"sort"

	"github.com/cespare/xxhash/v2"
)

// cutBytes is the most that one cut covers.
const cutBytes = 1 << 10

// Cut names a prefix of a prompt.
type Cut struct {
	Key   uint64
	Bytes int // the prefix's length
}

// Cutter hashes a prompt into cuts, one at the end of each part and one for
// each KiB within a part. It needs no tokenizer.
type Cutter struct {
	hash  xxhash.Digest
	bytes int
	open  int // bytes since the last cut
	cuts  []Cut
}

// NewCutter starts a chain. Prompts with different seeds share no cut.
func NewCutter(seeds ...string) *Cutter {
	c := &Cutter{}
	c.hash.Reset()
	for _, seed := range seeds {
		c.Mark(seed)
	}
	return c
}

// Mark adds structure (a field's name, a bracket) that shapes the hash but has no length.
func (c *Cutter) Mark(s string) {
	// 0xFF occurs in no UTF-8 text, so a mark cannot be mistaken for text.
	head := [5]byte{0xFF}
	binary.LittleEndian.PutUint32(head[1:], uint32(len(s)))
	_, _ = c.hash.Write(head[:]) // a Digest never fails
	_, _ = c.hash.WriteString(s)
}

// Text adds prompt text.
func (c *Cutter) Text(s string) {
	for len(s) > 0 {
		n := min(len(s), cutBytes-c.open)
		_, _ = c.hash.WriteString(s[:n])
		s, c.bytes, c.open = s[n:], c.bytes+n, c.open+n
		if c.open == cutBytes {
			c.Cut()
		}
	}
}

// Cut ends a part, and returns the prefix so far.
func (c *Cutter) Cut() Cut {
	cut := Cut{c.hash.Sum64(), c.bytes}
	c.cuts, c.open = append(c.cuts, cut), 0
	return cut
}

// Cuts returns the cuts so far, shortest first.
func (c *Cutter) Cuts() []Cut { return c.cuts }

// SharedCuts counts the leading cuts that two prompts have in common.
func SharedCuts(a, b []Cut) int {
	return sort.Search(min(len(a), len(b)), func(i int) bool { return a[i].Key != b[i].Key })
}

// PrefixBytes is the length of the prompt up to the last of these cuts.
func PrefixBytes(cuts []Cut) int {
	if len(cuts) == 0 {
		return 0
	}
	return cuts[len(cuts)-1].Bytes
}
