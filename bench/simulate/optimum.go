package simulate

import (
	"container/heap"
	"math"

	"rekindle/bench/trace"
)

// The optimum needs the whole trace, so it is given only up to these sizes: about 200 MiB.
const (
	maxDistinctBlocks = 2 << 20
	maxBlockUses      = 16 << 20
	maxRequests       = 1 << 20
)

const never = math.MaxInt32

// history is a whole trace, with the next use of each use of a block.
type history struct {
	requests []pastRequest
	nextUse  []int32          // by position among all uses of blocks
	lastUse  map[uint64]int32 // by block

	unlimitedHits, distinctTokens int64
}

type pastRequest struct{ blocks, blockTokens, inputTokens int32 }

func newHistory() *history { return &history{lastUse: map[uint64]int32{}} }

// add reports false once the trace is too long to hold.
func (h *history) add(req trace.Request) bool {
	if len(h.lastUse) > maxDistinctBlocks || len(h.nextUse) > maxBlockUses || len(h.requests) > maxRequests {
		return false
	}
	h.requests = append(h.requests, pastRequest{int32(len(req.Blocks)), int32(req.BlockTokens), int32(req.InputTokens)})
	seen := 0
	for _, key := range req.Blocks {
		position := int32(len(h.nextUse))
		if last, ok := h.lastUse[key]; ok {
			h.nextUse[last] = position
			seen++
		}
		h.lastUse[key], h.nextUse = position, append(h.nextUse, never)
	}
	h.unlimitedHits += int64(min(req.InputTokens, seen*req.BlockTokens))
	h.distinctTokens += int64(len(req.Blocks)-seen) * int64(req.BlockTokens)
	return true
}

// optimumHits always evicts the block whose next use is furthest away. A
// parent's next use comes before its child's, so leaves go first here too.
func (h *history) optimumHits(capacity int64) (hits int64) {
	// A cached block is known by the position of its next use.
	cached := make([]bool, len(h.nextUse))
	var furthest holdings
	var size int64
	position := 0
	for _, req := range h.requests {
		var served int64
		for range req.blocks {
			if cached[position] {
				served += int64(req.blockTokens)
			}
			// The entry for this use stays in the heap, below every live one.
			if next := h.nextUse[position]; next != never {
				cached[next] = true
				size += int64(req.blockTokens)
				furthest = append(furthest, holding{next, req.blockTokens})
				heap.Fix(&furthest, len(furthest)-1)
			}
			position++
		}
		hits += min(served, int64(req.inputTokens))
		for size -= served; size > capacity; {
			victim := heap.Pop(&furthest).(holding)
			cached[victim.nextUse] = false
			size -= int64(victim.tokens)
		}
	}
	return hits
}

type holding struct{ nextUse, tokens int32 }

type holdings []holding

func (h holdings) Len() int           { return len(h) }
func (h holdings) Less(i, j int) bool { return h[i].nextUse > h[j].nextUse }
func (h holdings) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *holdings) Push(v any)        { *h = append(*h, v.(holding)) }

func (h *holdings) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
