package plugin

import (
	"encoding/binary"
	"sync"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache"
)

const maxRepeats = 1 << 18

// repeats remembers which prefixes were asked for more than once lately. It
// only chooses what to save, so a hash collision costs a needless save at worst.
type repeats struct {
	mu           sync.Mutex
	newer, older map[uint64]bool // true from the second sight
}

func (r *repeats) note(chain cache.Chain) {
	keys := prefixKeys(chain)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.newer == nil || len(r.newer) > maxRepeats {
		r.newer, r.older = map[uint64]bool{}, r.newer
	}
	for _, key := range keys {
		_, inNewer := r.newer[key]
		_, inOlder := r.older[key]
		r.newer[key] = inNewer || inOlder
	}
}

// seenTwice is the length of the chain's longest repeated prefix of whole blocks.
func (r *repeats) seenTwice(chain cache.Chain) (tokens int) {
	keys := prefixKeys(chain)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, key := range keys {
		if !r.newer[key] && !r.older[key] {
			break
		}
		tokens += chain.BlockTokens
	}
	return tokens
}

// prefixKeys leaves the fingerprint out, so that every rank keeps the same prefix.
func prefixKeys(chain cache.Chain) (keys []uint64) {
	digest := xxhash.New()
	_, _ = digest.WriteString(chain.Namespace.Tenant + "\x00" + chain.Namespace.Salt + "\x00") // never fails
	var block []byte
	for i, token := range chain.Tokens {
		block = binary.LittleEndian.AppendUint32(block, uint32(token))
		if (i+1)%chain.BlockTokens == 0 {
			_, _ = digest.Write(block) // never fails
			keys, block = append(keys, digest.Sum64()), block[:0]
		}
	}
	return keys
}
