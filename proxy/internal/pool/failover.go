package pool

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"rekindle/backend"
	"rekindle/proxy/wire"
)

// Errors of an Attempt that leave its backend up.
var (
	// ErrTryAnother means that the engine is too busy, so that another replica may do better.
	ErrTryAnother = errors.New("the engine turned the request away")
	// ErrAskAgain means that the engine refused something that rekindle had added, and will now leave out or put otherwise.
	ErrAskAgain = errors.New("the engine refused what rekindle made of the request")
)

// Attempt tries a request on one backend; isLast says whether no other could take it. It returns an error
// only if it has sent the client nothing of a reply. A wire.Error is the answer, and ends the attempts.
// A backend.Refusal is the answer if no other replica takes the request.
type Attempt func(ctx context.Context, on *Lease, isLast func() bool) error

// FailOver makes attempts until one gets through, the client leaves or no backend is left.
func (p *Pool) FailOver(ctx context.Context, q Query, try Attempt) error {
	var cause error
	for {
		lease, err := p.Acquire(ctx, q)
		if err != nil {
			if refusal, ok := errors.AsType[backend.Refusal](cause); ok && ctx.Err() == nil {
				return answerFor(refusal)
			}
			if refusal, ok := errors.AsType[wire.Error](err); ok && cause != nil && refusal != ErrOverloaded {
				refusal.Status, refusal.Code = http.StatusBadGateway, "engine_failed"
				refusal.Message = fmt.Sprintf("The engine failed before its reply began: %v. %s", cause, refusal.Message)
				refusal.ForTenant = "The engine failed before its reply began. Try again, or tell whoever runs this proxy."
				return refusal
			}
			return err
		}
		asked := q // a stall may look at it while q changes
		cause = lease.try(ctx, try, func() bool { return !p.hasAnother(asked, lease.Replica) })
		if _, refused := errors.AsType[wire.Error](cause); cause == nil || refused || ctx.Err() != nil {
			return cause
		}
		if errors.Is(cause, ErrAskAgain) {
			continue
		}
		refusal, refused := errors.AsType[backend.Refusal](cause)
		if refused && !p.hasAnother(q, lease.Replica) {
			return answerFor(refusal)
		}
		q.failed = append(q.failed, lease.Replica)
		if !refused && !errors.Is(cause, ErrTryAnother) {
			lease.MarkDown(cause)
		}
	}
}

func answerFor(r backend.Refusal) wire.Error {
	forTenant := "rekindle cannot be sure that the engine keeps this request apart from other tenants'. Tell whoever runs this proxy; its log says why."
	if r.Status == http.StatusNotFound {
		forTenant = "The engine does not serve this model; GET /v1/models lists those that it does."
	}
	return wire.Error{Status: r.Status, Code: "cannot_isolate", Message: r.Message, ForTenant: forTenant}
}

// try cancels the attempt if the engine stalls, unless waiting is the request's best chance.
func (l *Lease) try(ctx context.Context, attempt Attempt, isLast func() bool) error {
	defer l.Release()
	defer l.Busy()()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.Stalled(), func() {
		// A server with one thread is silent through a long prefill, so a request that cannot move elsewhere waits.
		for !l.generating.Load() && (l.replyBegun.Load() || isLast()) {
			select {
			case <-l.Stalled().Done(): // it is still stalled, or again
			case <-ctx.Done():
				return
			}
		}
		cancel()
	})()
	return attempt(ctx, l, isLast)
}
