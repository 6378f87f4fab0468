package llamacpp

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/profile"
)

// model follows one model through the engine's runs.
type model struct {
	*adapter
	server    client.Server
	attaching *semaphore.Weighted // held while run is checked or replaced
	run       atomic.Pointer[run]

	strays      atomic.Int64 // requests that were sent without a plan, and have not ended
	strayScopes atomic.Bool  // one such has had a scope that the run never heard of

	prewarming     atomic.Bool // guards the field below
	prewarmedChild string      // the command line, with its port, of the router's child that was prewarmed last
}

// name is the model's and its engine's, in the keys of notes.
func (m *model) name() string { return m.env.Client.Base() + "/" + m.server.Model }

func (m *model) begin(ctx context.Context, outgoing backend.Request) (admitted backend.Admission, err error) {
	var seen *client.Props
	release := func() {}
	if m.server.Model != "" {
		seen = &client.Props{}
		if *seen, release, err = m.useLoaded(ctx); err != nil {
			return backend.Admission{}, err
		}
	}
	r, err := m.current(ctx, seen)
	if err == nil {
		admitted, err = r.admit(ctx, newRequest(r, outgoing, release))
	}
	if err != nil {
		release()
	}
	return admitted, err
}

// current returns the attached run, attaching anew if that has ended or seen tells of another.
func (m *model) current(ctx context.Context, seen *client.Props) (*run, error) {
	if err := m.attaching.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer m.attaching.Release(1)
	if r := m.run.Load(); r != nil {
		if seen != nil && seen.Boot != r.props.Boot {
			// seen may be older than r, so ask again before ending it.
			if err := r.verify(ctx); err != nil && !errors.Is(err, errRunEnded) {
				return nil, err
			}
		}
		if r.life.Err() == nil && !r.worthRetrying() {
			return r, nil
		}
		r.end()
	}
	r, err := m.attach(ctx)
	if err != nil {
		return nil, err
	}
	m.run.Store(r)
	m.problem.Store(&r.whyNotSaving.Cause)
	m.workers.Go(r.saveInBackground)
	return r, nil
}

// sendStray sends a request without a plan, and counts it until it ends.
func (m *model) sendStray(outgoing backend.Request, reuse bool, identity backend.Identity, release func()) (backend.Admission, error) {
	m.strays.Add(1)
	done := sync.OnceFunc(func() {
		m.strays.Add(-1)
		release()
	})
	admitted, err := sendUnplanned(outgoing, reuse, identity, done)
	if err != nil {
		done()
	}
	return admitted, err
}

// sendAfterRefusal is for an engine that will not say what it holds. It may reuse that only if nobody has ever needed it kept apart.
func (m *model) sendAfterRefusal(outgoing backend.Request) (backend.Admission, error) {
	known, fields := profile.Load(m.env.Store, m.name()), client.ReadObject(string(outgoing.Body))
	apart := m.scoped.Load() || known.MultiScope || known.Scope != nil && *known.Scope != placement.Scope{} ||
		fields["lora"].Exists() || fields["extra_params"].Exists() || fields["n_cache_reuse"].Int() > 0
	if apart {
		m.strayScopes.Store(true)
	}
	return m.sendStray(outgoing, !apart, backend.Identity{}, func() {})
}
