package backend

import (
	"context"
	"errors"

	"rekindle/cache"
)

// Recomputer computes prompts from their token ids, with one model that its engine has loaded.
type Recomputer struct {
	Fingerprint string // the model's
	// Usable reports whether one of this engine's namespaces holds prompts that the model computed alone, without a request's adapter.
	Usable func(cache.Namespace) bool
	// Compute returns once the prompt's saves have ended. It leaves out what is stored already, works in small batches,
	// and stops after the current one when ctx ends. It never loads a model, nor gives the tokens to another.
	// A Refusal says that trying again is of no use.
	Compute func(ctx context.Context, r Recomputation) (Prefill, error)
}

// Recomputation is a prompt whose stored KV no longer fits.
type Recomputation struct {
	ID string // to save it under, in place of a request's
	cache.Outdated
	// Rested means that the engine has had no request for long enough to risk what takes longer
	// than a batch: loading the work so far, or moving out a long conversation that is stored.
	Rested bool
}

// ErrNotIdle is the answer to work ahead that would be in a client's way now, but may not be later.
var ErrNotIdle = errors.New("the engine is in use by another client or conversation")
