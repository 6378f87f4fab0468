package proxy

import (
	"io"
	"net/http"
	"sync/atomic"

	"rekindle/proxy/wire"
)

const (
	// memoryPerByte covers a body's buffer as it grows, its unescaped text, and the copy that goes to the engine.
	memoryPerByte = 4
	// Requests that need more than this leave a quarter of the memory to those that need less.
	smallRequest = 8 << 20
)

var errNoMemory = wire.Error{
	Status: http.StatusTooManyRequests, Code: "overloaded",
	Message: "The requests that wait for their first token fill rekindle's max_request_memory. Try again shortly.",
}

// reservation is one request's part of the memory that all requests share, from its first byte until its first token.
type reservation struct {
	total *atomic.Int64
	limit int64
	held  int64
}

func (p *Proxy) newReservation() reservation {
	return reservation{total: &p.requestMemory, limit: p.options().MaxRequestMemory}
}

// grow refuses at once, since a request that waited for memory would hold its part meanwhile.
// A request that is alone is never refused: max_body is its limit.
func (r *reservation) grow(bytes int64) error {
	r.held += bytes
	total, limit := r.total.Add(bytes), r.limit
	if r.held > smallRequest {
		limit -= limit / 4
	}
	if total > limit && total > r.held {
		r.release()
		return errNoMemory
	}
	return nil
}

func (r *reservation) release() {
	r.total.Add(-r.held)
	r.held = 0
}

// reservingReader reserves memory for a body as it arrives.
type reservingReader struct {
	io.Reader
	memory *reservation
}

func (r reservingReader) Read(b []byte) (int, error) {
	n, err := r.Reader.Read(b)
	if refusal := r.memory.grow(memoryPerByte * int64(n)); refusal != nil {
		return 0, refusal
	}
	return n, err
}

// growForTree reserves what parsing a JSON body will take.
func (r *reservation) growForTree(body []byte) error {
	bytes, err := wire.Measure(body)
	if err != nil {
		return err
	}
	return r.grow(bytes)
}
