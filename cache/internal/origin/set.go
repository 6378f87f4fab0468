package origin

import (
	"encoding/binary"
	"encoding/json"
	"slices"
)

// set holds hashes in order.
type set []uint64

func (s set) has(hash uint64) bool {
	_, found := slices.BinarySearch(s, hash)
	return found
}

func (s *set) add(hashes ...uint64) {
	before := *s
	for _, hash := range hashes {
		if !before.has(hash) {
			*s = append(*s, hash)
		}
	}
	if len(*s) > len(before) {
		slices.Sort(*s)
		*s = slices.Compact(*s)
	}
}

func (s *set) remove(other set) { *s = slices.DeleteFunc(*s, other.has) }

// MarshalJSON packs the hashes, which halves the note.
func (s set) MarshalJSON() ([]byte, error) {
	packed, _ := binary.Append(nil, binary.BigEndian, []uint64(s)) // a fixed-size type
	return json.Marshal(packed)
}

// UnmarshalJSON is the inverse of MarshalJSON.
func (s *set) UnmarshalJSON(quoted []byte) error {
	var packed []byte
	if err := json.Unmarshal(quoted, &packed); err != nil {
		return err
	}
	*s = make(set, len(packed)/8)
	_, err := binary.Decode(packed, binary.BigEndian, []uint64(*s))
	return err
}

// extend hashes a prefix of tokens by one more. Unlike a block's key, the hash depends on no
// namespace and no block length, so rows, snapshots and ranks of the same tokens have the same one.
func extend(prefix uint64, token int32) uint64 {
	h := (prefix + uint64(uint32(token)) + 0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9
	return h ^ h>>29
}

// blockEnds returns the prefix's hash at the end of each block, the last of which may be short.
func blockEnds(tokens []int32, blockTokens int) (ends []uint64) {
	var hash uint64
	for block := range slices.Chunk(tokens, blockTokens) {
		for _, token := range block {
			hash = extend(hash, token)
		}
		ends = append(ends, hash)
	}
	return ends
}
