package llamacpp

import (
	"context"

	"github.com/tidwall/gjson"
)

// isolate keeps t away from other scopes' KV: the engine itself knows no tenants.
// own says that the slot holds a prefix of t, in t's own scope.
func (r *run) isolate(ctx context.Context, t *turn, at int, own bool) error {
	t.pin(at)
	if !own {
		t.reuse.Restored, t.from = 0, nil
		t.set("cache_prompt", false)
	}
	// A task that ends before its first batch leaves its slot as it was, and that must not pass for t's.
	for _, i := range r.idleSlots() {
		held := r.slots[i].held
		if foreign := held == nil || held.scope != t.scope; r.profile.Saves && foreign && (i == at || !t.steerable()) {
			if _, err := r.erase(ctx, i); err != nil {
				return err
			}
		}
	}
	// This route ignores both settings. Unless its slot was filled first, it may reuse what another adapter computed.
	if !t.steerable() && r.adapters != "" && r.usable(t.from, t) < len(t.tokens)-1 {
		t.store = false
	}
	return nil
}

// isolateBlind is isolate for an engine that hides its slots: none is known to be t's own.
func (r *run) isolateBlind(ctx context.Context, t *turn) error {
	if !r.profile.Mixed {
		return nil
	}
	if t.set("cache_prompt", false); t.steerable() {
		return nil
	}
	err := r.tokenize(ctx, t)
	switch {
	case err != nil:
		return err
	case len(t.rendering.Load().files) == 0 && len(t.tokens) >= 2 && len(t.tokens) < r.props.context:
		var reply gjson.Result
		reply, err = r.server.prefill(ctx, anySlot, t.tokens[:len(t.tokens)-1], false)
		t.countStep(reply, err, len(t.tokens)-1)
	default: // all that can be done is to empty a slot, which is enough where there is only one
		_, err = r.server.prefill(ctx, anySlot, []int32{0}, false)
	}
	return r.missUnlessGone(ctx, "prefill for a tenant", err)
}

func (r *run) noteScope(t *turn) {
	if t.req.NoStore && !r.profile.OffDisk {
		r.profile.OffDisk = true
		r.keepProfile()
	}
	r.noteOwner(t.scope)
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
