package proxy

import (
	"sync"

	"rekindle/backend"
)

const (
	// minLoan is where Go's allocator turns slow.
	minLoan  = 32 << 10
	loanStep = 8 << 10
)

var loanPools [backend.MaxShortBody / loanStep]sync.Pool

// loans are the pooled buffers that hold one request's body. Any that are not given back are collected as usual.
type loans struct {
	buffers []*[]byte
	kept    bool // an adapter may still refer to them
}

// take returns an empty slice with room for size bytes.
func (l *loans) take(size int) []byte {
	if size <= minLoan || size > backend.MaxShortBody {
		return make([]byte, 0, size)
	}
	class := (size - 1) / loanStep
	buffer, pooled := loanPools[class].Get().(*[]byte)
	if !pooled {
		buffer = new(make([]byte, 0, (class+1)*loanStep))
	}
	l.buffers = append(l.buffers, buffer)
	return *buffer
}

func (l *loans) giveBack() {
	for _, buffer := range l.buffers {
		if !l.kept {
			loanPools[cap(*buffer)/loanStep-1].Put(buffer)
		}
	}
	l.buffers = nil
}
