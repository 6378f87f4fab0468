package wire

import (
	"encoding/binary"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache"
)

// sampleBytes is how much is read at each end of a part to recognise it under another model.
const sampleBytes = 256

// hasher makes a request's Turns beside its prefix hashes, which differ by model. To spare a long
// prompt a second pass, a turn's hash has only each part's length, its start, and the end of its longest string.
type hasher struct {
	*cache.PrefixHasher
	turns   xxhash.Digest
	length  int // of the part so far
	longest string
}

func (h *hasher) Mark(s string) {
	h.PrefixHasher.Mark(s)
	h.sample(s)
}

func (h *hasher) Text(s string) {
	h.PrefixHasher.Text(s)
	h.sample(s)
}

func (h *hasher) sample(s string) {
	if h.length < sampleBytes {
		_, _ = h.turns.WriteString(s[:min(len(s), sampleBytes-h.length)]) // a Digest never fails
	}
	h.length += len(s)
	if len(s) > len(h.longest) {
		h.longest = s
	}
}

// beginTurns leaves out the options that have been hashed so far, since they often change with the model.
func (h *hasher) beginTurns(tenant, salt string) {
	h.turns.Reset()
	_, _ = h.turns.WriteString(tenant + "\x00" + salt + "\x00")
	h.length, h.longest = 0, ""
}

func (h *hasher) endTurn() uint64 {
	if h.length > sampleBytes {
		_, _ = h.turns.WriteString(h.longest[max(len(h.longest)-sampleBytes, 0):])
	}
	var length [8]byte
	binary.LittleEndian.PutUint64(length[:], uint64(h.length))
	_, _ = h.turns.Write(length[:])
	h.length, h.longest = 0, ""
	return h.turns.Sum64()
}
