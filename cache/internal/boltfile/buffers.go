package boltfile

import "github.com/cespare/xxhash/v2"

// Buffers are stretches of memory that are filled one after the other, as if they were one.
type Buffers [][]byte

// Size is that of all together.
func (b Buffers) Size() (size int64) {
	for _, buffer := range b {
		size += int64(len(buffer))
	}
	return size
}

// Take removes the first size bytes, or as many as there are, and returns them.
func (b *Buffers) Take(size int64) (first Buffers) {
	rest, whole := *b, 0
	for whole < len(rest) && int64(len(rest[whole])) <= size {
		size -= int64(len(rest[whole]))
		whole++
	}
	first, rest = rest[:whole:whole], rest[whole:]
	if len(rest) > 0 && size > 0 {
		first, rest = append(first, rest[0][:size]), append(Buffers{rest[0][size:]}, rest[1:]...)
	}
	*b = rest
	return first
}

// Fill copies data into the buffers.
func (b Buffers) Fill(data []byte) {
	for _, buffer := range b {
		data = data[copy(buffer, data):]
	}
}

// Sum is the xxhash of their content.
func (b Buffers) Sum() uint64 {
	sum := xxhash.New()
	for _, buffer := range b {
		_, _ = sum.Write(buffer) // a Digest never fails
	}
	return sum.Sum64()
}
