package record

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"hash"

	"rekindle/cache"
)

const (
	blockTokens = 512
	// maxTokens keeps a wrong count from an engine from making an endless line.
	maxTokens = 1 << 24
	// generation is how many ids are remembered, at least: about 250 million tokens.
	generation = 1 << 19
)

// namer gives ids to a prompt's blocks. The proxy has no tokenizer, so it knows
// prefixes by bytes (cuts) and only the whole prompt by tokens. A block is named
// after the cut in which it ends. That cut is estimated the first time, and
// found again by its id ever after, so a prefix keeps its ids whatever follows it.
type namer struct {
	mac        hash.Hash
	known, old map[uint64]struct{}
}

func newNamer(salt []byte) *namer {
	return &namer{mac: hmac.New(sha256.New, salt), known: map[uint64]struct{}{}}
}

// id has 53 bits, so that every JSON reader holds it exactly.
func (n *namer) id(parent uint64, cut cache.PrefixHash, tokens int) uint64 {
	var input [24]byte
	binary.BigEndian.PutUint64(input[:], parent)
	binary.BigEndian.PutUint64(input[8:], cut.Key)
	binary.BigEndian.PutUint64(input[16:], uint64(tokens))
	n.mac.Reset()
	n.mac.Write(input[:])
	return binary.BigEndian.Uint64(n.mac.Sum(nil)) >> 11
}

func (n *namer) name(cuts []cache.PrefixHash, tokens int) []uint64 {
	whole := tokens / blockTokens
	ids := make([]uint64, 0, whole+1)
	var parent uint64
	at := 0 // the cut in which the last block ended
	for try := 0; try < len(cuts) && len(ids) < whole; {
		if id := n.id(parent, cuts[try], blockTokens); n.knows(id) {
			ids, parent, at = append(ids, id), id, try
		} else {
			try++
		}
	}

	// The new tokens are spread evenly over the new bytes.
	doneTokens, doneBytes := len(ids)*blockTokens, 0
	if len(ids) > 0 {
		doneBytes = (cache.PrefixBytes(cuts[:at]) + cuts[at].Bytes) / 2
	}
	for len(ids) < whole {
		end := doneBytes + (cache.PrefixBytes(cuts)-doneBytes)*((len(ids)+1)*blockTokens-doneTokens)/(tokens-doneTokens)
		for cuts[at].Bytes < end {
			at++
		}
		parent = n.id(parent, cuts[at], blockTokens)
		ids = append(ids, parent)
	}
	n.remember(ids)
	if rest := tokens % blockTokens; rest > 0 {
		ids = append(ids, n.id(parent, cuts[len(cuts)-1], rest))
	}
	return ids
}

func (n *namer) knows(id uint64) bool {
	_, recent := n.known[id]
	_, old := n.old[id]
	return recent || old
}

func (n *namer) remember(ids []uint64) {
	if len(n.known) >= generation {
		n.known, n.old = map[uint64]struct{}{}, n.known
	}
	for _, id := range ids {
		n.known[id] = struct{}{}
	}
}
