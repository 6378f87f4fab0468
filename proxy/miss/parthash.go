package miss

import (
	"math/bits"
	"strings"

	"github.com/cespare/xxhash/v2"

	"rekindle/proxy/wire"
)

// chain folds hashes in order. It is 0 while empty.
type chain uint64

func (c *chain) add(h uint64) {
	*c = chain(bits.RotateLeft64(uint64(*c)*0x9E3779B97F4A7C15, 31) ^ h)
}

// partHasher makes all of a part's hashes in one pass.
type partHasher struct {
	role                 wire.Role
	reasoning            bool
	exact, stable, loose chain
	tool                 chain // the one being read
	billing              uint64
	paths                chain
	undated              chain
	dated                bool // undated differs from loose in what it overlooks
	dateBytes            int
	toolBytes            int
	masked               int // bytes of numbers and paths
	items                tally
}

func (h *partHasher) hash(of wire.Part) part {
	*h = partHasher{}
	p := part{role: of.Walk(func(role wire.Role) { h.role = role }, h.visit)}
	// A table of figures is not one prompt with another date.
	if h.masked > 256 && 4*h.masked > h.items.total {
		h.loose = h.stable
	}
	if h.dated && (h.dateBytes <= 256 || 4*h.dateBytes <= h.items.total) {
		p.undated = uint32(h.undated) | 1
	}
	h.exact.add(uint64(p.role))
	p.reasoning, p.exact, p.loose = h.reasoning, uint32(h.exact), uint32(h.loose)
	if p.instructs() {
		p.stable, p.billing, p.paths, p.likeness = uint32(h.stable), uint32(h.billing), uint32(h.paths), h.items.likeness()
	}
	return p
}

func (h *partHasher) visit(piece wire.Piece, text string) {
	switch {
	case piece == wire.ToolEnd:
		h.stable += h.tool
		h.items.add(uint64(h.tool), h.toolBytes)
		h.tool, h.toolBytes = 0, 0
	case h.role == wire.ToolsRole:
		sum := xxhash.Sum64String(text)
		h.exact.add(sum)
		h.tool.add(sum)
		h.loose += chain(sum)
		h.toolBytes += len(text)
	case h.role == wire.SystemRole:
		for line := range strings.Lines(text) {
			h.systemLine(line)
		}
	case piece == wire.Reasoning:
		h.reasoning = true
		h.exact.add(xxhash.Sum64String(text))
	default:
		// Taking reasoning out leaves white space, more or less of it.
		trimmed := strings.TrimSpace(text)
		sum := xxhash.Sum64String(trimmed)
		if h.exact.add(sum + uint64(len(text))); trimmed != "" {
			h.loose.add(sum)
		}
	}
}

func (h *partHasher) systemLine(line string) {
	if wire.IsBillingHeader(line) {
		h.billing = xxhash.Sum64String(line)
		h.exact.add(h.billing)
		return
	}
	h.undated.add(h.withoutDates(line))
	for sentence := range strings.SplitAfterSeq(line, ". ") {
		sum := xxhash.Sum64String(sentence)
		h.exact.add(sum)
		h.stable.add(sum)
		h.items.add(sum, len(sentence))
		if strings.ContainsAny(sentence, digits+`/\`) {
			sum = h.withoutVolatile(sentence)
		}
		h.loose.add(sum)
	}
}

const likenessBuckets = 16

// likeness tells a lightly edited list (of sentences, of tools) from another list.
// Each item falls in one bucket by its hash, so changing one disturbs two buckets at most.
type likeness [likenessBuckets]bucket

type bucket struct {
	sum   uint16
	share uint8 // of the list's bytes, in 255ths
}

// resembles reports whether most of l is in other too.
func (l *likeness) resembles(other *likeness) bool {
	same := 0
	for i, b := range l {
		if b.sum == other[i].sum && other[i].share > 0 {
			same += int(b.share)
		}
	}
	return same >= 255*55/100
}

// tally is a likeness in the making.
type tally struct {
	sums  [likenessBuckets]uint16
	bytes [likenessBuckets]int
	total int
}

func (t *tally) add(hash uint64, bytes int) {
	i := hash >> 32 % likenessBuckets
	t.sums[i] += uint16(hash)
	t.bytes[i] += bytes
	t.total += bytes
}

func (t *tally) likeness() (l likeness) {
	for i := range l {
		l[i] = bucket{t.sums[i], uint8(255 * t.bytes[i] / max(t.total, 1))}
	}
	return l
}
