package backend

import "context"

// SaveStatus is an Adapter that can tell when it saves nothing, which /stats then reports.
type SaveStatus interface {
	// WhyNotSaving names the cause and, if there is one, the fix. It is "" while
	// KV is saved, or nothing is known yet. It must not wait for the engine.
	WhyNotSaving() string
}

// SaveWaiter is an Adapter whose saves go on after a request has finished. An on-demand engine is stopped only after them.
type SaveWaiter interface {
	// AwaitSaves returns once the KV of this engine's finished requests is in the store, or never will be.
	AwaitSaves(ctx context.Context) error
}
