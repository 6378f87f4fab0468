package llamacpp

import (
	"context"

	"github.com/tidwall/gjson"
)

// isolate keeps req away from other scopes' KV: the engine itself knows no tenants.
// own says that the slot holds a prefix of req, in req's own scope.
func (r *run) isolate(ctx context.Context, req *request, at int, own bool) error {
	req.pin(at)
	if !own {
		req.reuse.Restored, req.from = 0, nil
		req.set("cache_prompt", false)
	}
	// A task that ends before its first batch leaves its slot as it was, and that must not pass for req's.
	for _, i := range r.idleSlots() {
		held := r.slots[i].held
		if foreign := held == nil || held.scope != req.scope; r.profile.Saves && foreign && (i == at || !req.steerable()) {
			if _, err := r.erase(ctx, i); err != nil {
				return err
			}
		}
	}
	// This route ignores both settings. Unless its slot was filled first, it may reuse what another adapter computed.
	if !req.steerable() && r.adapters != "" && r.usable(req.from, req) < len(req.tokens)-1 {
		req.store = false
	}
	return nil
}

// isolateBlind is isolate for an engine that hides its slots: none is known to be req's own.
func (r *run) isolateBlind(ctx context.Context, req *request) error {
	if !r.profile.Mixed {
		return nil
	}
	if req.set("cache_prompt", false); req.steerable() {
		return nil
	}
	err := r.tokenize(ctx, req)
	switch {
	case err != nil:
		return err
	case len(req.rendering.Load().files) == 0 && len(req.tokens) >= 2 && len(req.tokens) < r.props.context:
		var reply gjson.Result
		reply, err = r.server.prefill(ctx, anySlot, req.tokens[:len(req.tokens)-1], false)
		req.countStep(reply, err, len(req.tokens)-1)
	default: // all that can be done is to empty a slot, which is enough where there is only one
		_, err = r.server.prefill(ctx, anySlot, []int32{0}, false)
	}
	return r.missUnlessGone(ctx, "prefill for a tenant", err)
}

func (r *run) noteScope(req *request) {
	if req.outgoing.NoStore && !r.profile.OffDisk {
		r.profile.OffDisk = true
		r.keepProfile()
	}
	r.noteOwner(req.scope)
}

// distrustAdapters is for an engine that has run a task for another client, with adapters of that client's choice.
func (r *run) distrustAdapters() {
	if r.adapters != "" && !r.profile.Mixed {
		r.profile.Mixed = true
		r.keepProfile()
	}
}

func (r *run) noteOwner(s scope) {
	switch p := &r.profile; {
	case p.Scope == nil:
		p.Scope = &s
	case *p.Scope != s && !p.Mixed:
		p.Mixed = true
	default:
		return
	}
	r.keepProfile()
}
