package proxy

import (
	"sync"

	"rekindle/backend"
)

const (
	// minPooled is where Go's allocator turns slow.
	minPooled = 32 << 10
	poolStep  = 8 << 10
)

var bufferPools [backend.MaxShortBody / poolStep]sync.Pool

// buffers are the pooled memory that holds one request's body. Any that are not given back are collected as usual.
// Without the pools, a 64 KB prompt gets its first token through the proxy 8% later in bench/overhead.
type buffers struct {
	taken []*[]byte
	kept  bool // an adapter may still refer to them
}

// take returns an empty slice with room for size bytes.
func (b *buffers) take(size int) []byte {
	if size <= minPooled || size > backend.MaxShortBody {
		return make([]byte, 0, size)
	}
	class := (size - 1) / poolStep
	buffer, pooled := bufferPools[class].Get().(*[]byte)
	if !pooled {
		buffer = new(make([]byte, 0, (class+1)*poolStep))
	}
	b.taken = append(b.taken, buffer)
	return *buffer
}

func (b *buffers) giveBack() {
	for _, buffer := range b.taken {
		if !b.kept {
			bufferPools[cap(*buffer)/poolStep-1].Put(buffer)
		}
	}
	b.taken = nil
}
