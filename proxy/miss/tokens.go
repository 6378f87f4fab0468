package miss

import (
	"encoding/binary"

	"github.com/cespare/xxhash/v2"
)

// tokenStep is how many tokens each hash of a tokenTrail adds.
const tokenStep = 32

// tokenTrail has a hash of each prefix of whole steps of a prompt's tokens, as far as they are known.
// 16 bits are enough: two prompts' first unequal hashes are taken for equal once in 65,536 times, and the next then differ.
type tokenTrail []uint16

func newTokenTrail(tokens []int32) tokenTrail {
	trail := make(tokenTrail, len(tokens)/tokenStep)
	var hash uint64
	step := make([]byte, 0, 8+4*tokenStep)
	for i := range trail {
		step = binary.LittleEndian.AppendUint64(step[:0], hash)
		for _, token := range tokens[i*tokenStep:][:tokenStep] {
			step = binary.LittleEndian.AppendUint32(step, uint32(token))
		}
		hash = xxhash.Sum64(step)
		trail[i] = uint16(hash)
	}
	return trail
}

// shared is how many leading tokens two prompts are known to have in common. If differ is set, they part within the next step.
func (t tokenTrail) shared(other tokenTrail) (tokens int, differ bool) {
	known, n := min(len(t), len(other)), 0
	for n < known && t[n] == other[n] {
		n++
	}
	return n * tokenStep, n < known
}
