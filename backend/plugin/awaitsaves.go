package plugin

import "context"

// AwaitSaves implements backend.Adapter. A plugin holds a request's memory until its KV is committed.
func (a *adapter) AwaitSaves(ctx context.Context) error { return a.awaitSaves(ctx) }
