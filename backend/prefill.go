package backend

import "context"

// Prefiller is an Adapter that can compute a prompt which no client has sent yet.
type Prefiller interface {
	// Prefill computes and stores a chat up to where the text of its last message begins: that message only
	// stands in for one that is still to come. It works in small batches, and stops after the current one when
	// ctx ends. It does nothing, and loads no model, unless the engine still has the one with this fingerprint.
	Prefill(ctx context.Context, req *Request, fingerprint string) (Prefill, error)
}

// Prefill is the stretch of a prompt that was computed, in tokens from its start.
type Prefill struct{ From, To int }
