package openai

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/internal/jsontree"
)

const (
	proofTimeout = 2 * time.Minute
	// retryProofAfter is how long a failed proof stands, unless it showed a leak. A model may have been loading.
	retryProofAfter = time.Minute
	// maxProofs is a bound because clients choose the names of models.
	maxProofs = 256
)

// proof is one attempt to show that cache_salt divides a model's cache.
type proof struct {
	done  chan struct{} // closed once the rest is set
	err   error
	ended time.Time
	route string // empty for the model's first proof, which takes any route that works
}

// mayUsePromptCache is false for the routes that are known to run no prompt through a language model.
func mayUsePromptCache(path string) bool {
	for _, end := range []string{"/count_tokens", "/input_tokens", "/tokenize", "/detokenize"} {
		if strings.HasSuffix(path, end) {
			return false
		}
	}
	return !strings.HasPrefix(path, "/v1/audio/") && !strings.HasPrefix(path, "/v1/images/")
}

// isolate returns the body to send for a request, or a backend.Refusal.
func (a *adapter) isolate(ctx context.Context, req backend.Request) ([]byte, error) {
	switch {
	case req.Tenant == "" && a.guardsTenants(): // an admin, whose prompts the first tenant could find in a shared cache
		return req.Body, a.awaitProofs(ctx, req)
	case req.Tenant == "":
		return req.Body, nil
	}
	needsProof := !a.env.Config.TenantsShareCache && !a.isFirstTenant(req.Tenant)
	if needsProof {
		if err := a.awaitProofs(ctx, req); err != nil {
			return nil, err
		}
	}
	// A server that has proved nothing may refuse the field. A client's own salt is always replaced, as it could be another tenant's.
	canDoWithout := !needsProof && req.Salt == "" && (req.SaltRefused || req.Opaque) && !a.takesSalt.Load()
	if !a.sendsSalt() || canDoWithout {
		return req.Body, nil
	}
	return jsontree.Append(req.Body, jsontree.Field{Key: "cache_salt", Value: backend.EngineSalt(req.Tenant, req.Salt)}), nil
}

// awaitProofs adds a second proof for Messages and Responses: a server that turns them into chat may drop the salt on the way.
func (a *adapter) awaitProofs(ctx context.Context, req backend.Request) error {
	if err := a.awaitProof(ctx, req.Model, ""); err != nil || req.Path != messagesRoute && req.Path != responsesRoute {
		return err
	}
	return a.awaitProof(ctx, req.Model, req.Path)
}

func (a *adapter) sendsSalt() bool { return a.env.Config.SendSalt == nil || *a.env.Config.SendSalt }

func (a *adapter) guardsTenants() bool {
	return !a.env.Config.TenantsShareCache && a.env.SeveralTenants != nil && a.env.SeveralTenants()
}

// isFirstTenant gives the run to this tenant if it has had none.
func (a *adapter) isFirstTenant(tenant string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	digest := backend.EngineSalt(tenant, a.run.ID)
	if a.run.FirstTenant == "" {
		a.run.FirstTenant = digest
		a.noteRun()
	}
	return a.run.FirstTenant == digest
}

// proveOnAttach spares the second tenant the wait, and tells the operator early. Where there are
// several models, or a request is waiting for this start, the proof waits until it is needed. The caller holds mu.
func (a *adapter) proveOnAttach() {
	if !a.guardsTenants() || a.env.Config.OnDemand || a.life.Err() != nil {
		return
	}
	a.provers.Go(func() {
		if model, single := a.onlyModel(a.life); single {
			a.proofFor(model, "")
		}
	})
}

func (a *adapter) onlyModel(ctx context.Context) (model string, single bool) {
	list, err := a.env.Client.Get(ctx, "/v1/models")
	return gjson.GetBytes(list, "data.0.id").Str, err == nil && gjson.GetBytes(list, "data.#").Int() == 1
}

// awaitProof returns a backend.Refusal unless the model's cache is divided by cache_salt.
func (a *adapter) awaitProof(ctx context.Context, model, route string) error {
	p := a.proofFor(model, route)
	select {
	case <-p.done:
	case <-ctx.Done():
		return ctx.Err()
	}
	switch {
	case p.err == nil:
		return nil
	case isPassing(p.err):
		return backend.Refusal{Status: http.StatusServiceUnavailable, Message: fmt.Sprintf(
			"rekindle could not check that %s keeps tenants apart: %v. Try again.", a.env.Config.Name(), backend.Unredacted(p.err))}
	case route != "":
		return backend.ErrOnlyAsChat
	case isNotFound(p.err):
		return backend.Refusal{Status: http.StatusNotFound, Message: fmt.Sprintf("%s does not serve this model: %v", a.env.Config.Name(), backend.Unredacted(p.err))}
	}
	return backend.Refusal{Status: http.StatusForbidden, Message: fmt.Sprintf(
		"%s serves only one tenant, because nothing proves that its prompt cache keeps tenants apart: %v. %s", a.env.Config.Name(), backend.Unredacted(p.err), remedy)}
}

const remedy = "Give each tenant its own backend, start vLLM or MLX with `rekindle engine`, or set tenants_share_cache = true for this backend in rekindle's config."

// proofFor returns the model's proof, and starts one if none stands.
func (a *adapter) proofFor(model, route string) *proof {
	a.mu.Lock()
	defer a.mu.Unlock()
	key := backend.EngineSalt(model, route) // of a fixed length
	if p := a.proofs[key]; p != nil && p.stands() {
		return p
	}
	p := &proof{done: make(chan struct{}), err: a.life.Err(), route: route}
	if p.err != nil {
		close(p.done)
		return p
	}
	if a.proofs == nil || len(a.proofs) >= maxProofs {
		a.proofs = map[string]*proof{}
	}
	a.proofs[key] = p
	a.provers.Go(func() {
		defer close(p.done)
		ctx, cancel := context.WithTimeout(a.life, proofTimeout)
		defer cancel()
		p.err = errSaltIsOff
		if a.sendsSalt() {
			p.err = prove(ctx, a.env.Client, model, route)
		}
		if p.ended = time.Now(); p.err == nil {
			a.takesSalt.Store(true)
		} else if route == "" && !isPassing(p.err) && !isNotFound(p.err) {
			a.env.Log.Warn("only one tenant is served, because nothing proves that the server's prompt cache keeps tenants apart. "+remedy, "cause", backend.Unredacted(p.err))
		}
	})
	return p
}

func (p *proof) stands() bool {
	select {
	case <-p.done:
		return p.err == nil || errors.Is(p.err, errSaltIgnored) || !isPassing(p.err) && (p.route != "" || time.Since(p.ended) < retryProofAfter)
	default:
		return true
	}
}
