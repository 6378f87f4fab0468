package llamacpp

import (
	"context"
	"time"

	"rekindle/backend"
)

// AwaitSaves implements backend.Adapter. It does the background saver's work at once.
func (a *adapter) AwaitSaves(ctx context.Context) error {
	for _, r := range a.runs(ctx) {
		for pause := saveDelay; r.saveFinished(ctx); pause = longer(pause) {
			_ = backend.Sleep(ctx, pause) // saveFinished sees the end
		}
		for r.isCommitting() && ctx.Err() == nil {
			time.Sleep(time.Millisecond)
		}
	}
	return ctx.Err()
}

func (r *run) isCommitting() bool {
	r.spooled.Lock()
	defer r.spooled.Unlock()
	return len(r.spool) > 0
}
