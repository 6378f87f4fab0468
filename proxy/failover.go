package proxy

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"rekindle/proxy/wire"
)

// errTryAnother is an attempt that sent the client nothing, and that leaves its backend up.
var errTryAnother = errors.New("the engine turned the request away")

// errAskAgain is an attempt that the engine refused for something that rekindle had added, and will now leave out.
var errAskAgain = errors.New("the engine refused stream_options")

// attempt tries a request on one backend. It returns an error only if it has sent the client nothing of a reply.
// A wire.Error is the answer to the request, and ends the attempts.
type attempt func(ctx context.Context, on *lease, isLast func() bool) error

// failOver makes attempts until one gets through, the client leaves or no backend is left.
func (p *Proxy) failOver(ctx context.Context, w want, try attempt) error {
	var cause error
	for {
		r, err := p.pool.acquire(ctx, w)
		if err != nil {
			if refusal, ok := errors.AsType[wire.Error](err); ok && cause != nil && refusal != errOverloaded {
				refusal.Status, refusal.Code = http.StatusBadGateway, "engine_failed"
				refusal.Message = fmt.Sprintf("The engine failed before its reply began: %v. %s", cause, refusal.Message)
				return refusal
			}
			return err
		}
		asked := w // a stall may look at it while w changes
		cause = tryOn(ctx, r, try, func() bool { return !p.pool.hasAnother(asked, r.replica) })
		if _, refused := errors.AsType[wire.Error](cause); cause == nil || refused || ctx.Err() != nil {
			return cause
		}
		if errors.Is(cause, errAskAgain) {
			continue
		}
		if w.failed = append(w.failed, r.replica); !errors.Is(cause, errTryAnother) {
			r.MarkDown(cause)
		}
	}
}

func tryOn(ctx context.Context, r *lease, try attempt, isLast func() bool) error {
	defer r.release()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.Stalled(), func() {
		// A server with one thread is silent through a long prefill, so with nowhere else to go the request waits.
		for !r.replying.Load() && isLast() {
			select {
			case <-r.Stalled().Done(): // it is still stalled, or again
			case <-ctx.Done():
				return
			}
		}
		cancel()
	})()
	return try(ctx, r, isLast)
}

// turnedAway reports whether a status speaks of the engine and not of the request, so that another replica may do better.
func turnedAway(status int) bool {
	return status == http.StatusTooManyRequests || status == http.StatusBadGateway || status == http.StatusServiceUnavailable
}
