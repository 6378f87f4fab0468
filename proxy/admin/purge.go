package admin

import (
	"context"
	"errors"
	"strings"
	"time"

	"rekindle/backend/supervise"
	"rekindle/cache"
)

// ErrBadSelection refuses a purge that does not say clearly what to remove.
var ErrBadSelection = errors.New("a purge takes tenants, or one model, or one conversation, and no other parameter. With none, everything is purged. Nothing was removed")

// Purged is the result of a purge.
type Purged struct {
	Resize
	Models       []string       `json:"models,omitempty"` // the labels and fingerprints that a model's name stood for
	Conversation *cache.Removed `json:"conversation,omitempty"`
}

// Purge removes what the selection names under "tenant", "model" or "conversation". An empty one removes all KV.
func (a *Admin) Purge(ctx context.Context, selection map[string][]string) (result Purged, err error) {
	tenants, models, conversations := selection["tenant"], selection["model"], selection["conversation"]
	if len(selection) > 1 || len(selection) == 1 && len(tenants) == 0 && len(models) != 1 && len(conversations) != 1 {
		return result, ErrBadSelection
	}
	if a.running != nil {
		defer a.running.Recomputing.Pause()()
		a.running.Recomputing.DropResults()
	}
	result.Resize, err = a.resize(func() (err error) {
		switch {
		case len(models) > 0:
			result.Models, err = a.purgeModel(ctx, models[0])
		case len(conversations) > 0:
			result.Conversation, err = a.purgeConversation(ctx, strings.TrimSpace(conversations[0]))
		default:
			err = a.purgeTenants(ctx, tenants)
		}
		return err
	})
	if errors.Is(err, cache.ErrRefused) {
		return result, err
	}
	a.census.forget()
	// Nothing tells whose prompt a line of an engine's log quotes.
	return result, errors.Join(err, supervise.EmptyLogs(a.store.Dir()))
}

// forgetText drops what a proxy's memory may have of a tenant's prompts or, given nil, of everyone's.
func (a *Admin) forgetText(tenant *string) {
	if r := a.running; r != nil {
		r.NextTurns.Drop()
		r.Recorder.ForgetMessages(tenant)
	}
}

func (a *Admin) purgeModel(ctx context.Context, name string) ([]string, error) {
	removed, err := a.store.PurgeModel(ctx, name)
	if !errors.Is(err, cache.ErrRefused) {
		a.forgetText(nil)
	}
	return removed, err
}

func (a *Admin) purgeConversation(ctx context.Context, requestID string) (*cache.Removed, error) {
	removed, err := a.store.PurgeConversation(ctx, requestID)
	if !errors.Is(err, cache.ErrRefused) {
		a.forgetText(&removed.Tenant)
	}
	for _, id := range removed.Responses {
		err = errors.Join(err, a.responses.Delete(removed.Tenant, id))
	}
	return &removed, err
}

// purgeTenants takes the tenants given, with their figures, or else all KV, requests and responses.
func (a *Admin) purgeTenants(ctx context.Context, tenants []string) error {
	if r := a.running; r != nil {
		r.forget(ctx, tenants)
	}
	if err := a.responses.Purge(tenants...); err != nil {
		return err
	}
	if len(tenants) == 0 {
		return a.store.Purge(ctx, nil)
	}
	for _, tenant := range tenants {
		if err := a.store.Purge(ctx, &tenant); err != nil {
			return err
		}
	}
	return nil
}

func (r *Running) forget(ctx context.Context, tenants []string) {
	r.NextTurns.Drop()
	// A save that is on its way would put back what was purged.
	settling, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	r.Pool.AwaitSaves(settling)
	if len(tenants) == 0 {
		r.Recorder.ForgetRequests()
	}
	for _, tenant := range tenants {
		r.Recorder.Forget(tenant)
		r.Exporter.Forget(tenant)
		r.NextTurns.Forget(tenant)
		r.Recomputing.Forget(tenant)
	}
}
