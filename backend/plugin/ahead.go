package plugin

import (
	"context"
	"time"

	"rekindle/backend"
)

const (
	// aheadTimeout bounds a prefill that no client waits for.
	aheadTimeout = 10 * time.Minute
	// An engine that has not ended its batch after this long has hung, and nothing waits for it any more.
	batchPatience = 10 * time.Second
)

// stopsOnAsk is a plugin that asks after each batch whether to go on, and whose engine serves
// nobody else meanwhile. Other engines abort a request whose connection closes.
const stopsOnAsk = "ask"

// Prefill implements backend.Adapter.
func (a *adapter) Prefill(ctx context.Context, outgoing backend.Request, fingerprint string) (backend.Prefill, error) {
	p, _ := a.current()
	if p == nil || p.Ahead == "" || !a.env.Persist || len(p.Fingerprints) == 0 || p.identity().Fingerprint != fingerprint {
		return backend.Prefill{}, nil
	}
	outgoing.Header = outgoing.Header.Clone() // Tag may set one
	return a.computeAhead(ctx, p, a.requestFor(&outgoing), func(ctx context.Context, ticket Ticket) error {
		a.dialect.Tag(&outgoing, ticket)
		_, err := a.env.Client.Send(ctx, &outgoing)
		return err
	})
}

// delivery takes a ticket and its prompt to the engine, and returns with the reply.
type delivery func(context.Context, Ticket) error

// computeAhead has the plugin work in small batches, until ctx ends.
func (a *adapter) computeAhead(ctx context.Context, p *announcement, req *request, deliver delivery) (backend.Prefill, error) {
	req.ticket.Ahead, req.unwanted = a.rates.SmallBatch(), ctx.Done()
	send := a.sendAhead
	if p.Ahead == stopsOnAsk {
		send, req.alone = a.sendAlone, true
	}
	err := send(ctx, req, deliver)
	if p.Ahead != stopsOnAsk {
		select {
		case <-req.settled: // so that the plugin has said how far it got, which may follow the reply
		case <-time.After(pluginGrace):
		}
	}
	a.server.mu.Lock()
	defer a.server.mu.Unlock()
	return req.ahead, err
}

// sendAlone keeps clients' requests back until the plugin has stopped.
func (a *adapter) sendAlone(ctx context.Context, req *request, deliver delivery) error {
	if err := a.alone.Acquire(ctx, 1); err != nil {
		return err
	}
	defer a.alone.Release(1)
	if err := ctx.Err(); err != nil { // a request may have passed the lock just now
		return err
	}
	patient, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		_ = backend.Sleep(patient, batchPatience) // it ends early with the reply
		cancel()
	})()
	return a.sendAhead(patient, req, deliver)
}

func (a *adapter) sendAhead(ctx context.Context, req *request, deliver delivery) error {
	ctx, cancel := context.WithTimeout(ctx, aheadTimeout)
	defer cancel()
	defer req.Finish(backend.NoCounts)
	return deliver(ctx, a.open(req))
}

// awaitAhead returns once the batch that a plugin is computing ahead has ended. vllm-mlx would turn a request away meanwhile.
func (a *adapter) awaitAhead(ctx context.Context) error {
	err := a.alone.Acquire(ctx, 1)
	if err == nil {
		a.alone.Release(1)
	}
	return err
}

// isWanted answers a plugin that has told how far its prefill is.
func (req *request) isWanted() bool {
	if req == nil || req.mustStop.Load() {
		return false
	}
	select {
	case <-req.unwanted:
		return false
	default:
		return true
	}
}
