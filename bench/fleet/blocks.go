package fleet

import (
	"time"

	"rekindle/bench/trace"
	"rekindle/cache"
	"rekindle/cache/evict"
)

const bytesPerToken = 4

// prompt is a trace's request, with the cuts that the router would get.
type prompt struct {
	trace.Request
	cuts []cache.PrefixHash
}

func newPrompt(req trace.Request) *prompt {
	req.Body = nil
	p := &prompt{Request: req}
	for i, key := range req.Blocks {
		p.cuts = append(p.cuts, cache.PrefixHash{Key: key, Bytes: bytesPerToken * p.tokensIn(i+1)})
	}
	return p
}

func (p *prompt) tokensIn(blocks int) int { return min(p.InputTokens, blocks*p.BlockTokens) }

// blocks is an LRU cache: an engine's memory, or the store.
type blocks struct {
	index    *evict.Index
	capacity float64 // tokens
}

func newBlocks(capacity float64) *blocks {
	index, _ := evict.New(evict.LRU) // a known policy
	return &blocks{index, capacity}
}

// cached is how many of the prompt's leading tokens are here.
func (b *blocks) cached(p *prompt) int {
	n := 0
	for n < len(p.Blocks) && b.index.Has(p.Blocks[n]) {
		n++
	}
	return p.tokensIn(n)
}

func (b *blocks) keep(now time.Time, p *prompt) {
	if b.capacity == 0 || len(p.Blocks) == 0 {
		return
	}
	var parent uint64
	for _, key := range p.Blocks {
		b.index.Add(parent, evict.Block{Key: key, Size: int64(p.BlockTokens)}, now)
		parent = key
	}
	b.index.Use(parent, now)
	for float64(b.index.Size()) > b.capacity {
		oldest, _ := b.index.Next() // it is not empty
		b.index.Remove(oldest.Key)
	}
}
