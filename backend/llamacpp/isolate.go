package llamacpp

import "context"

// isolate keeps t away from other scopes' KV: the engine itself knows no tenants.
// have is how many of t's tokens the slot holds in t's own scope.
func (r *run) isolate(ctx context.Context, t *turn, at, have int) error {
	if !r.profile.Mixed {
		return nil
	}
	// Newer builds turn to their RAM cache even for a chosen slot, unless that is mostly kept.
	own := have > 0 && (r.ram.off || mostlyKept(r.slots[at].held, t.tokens))
	if t.pin(at); !own {
		t.reuse.Restored = 0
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
	if t.steerable() || len(t.tokens) < 2 {
		return nil
	}
	// This route ignores both settings. With all but one token in place, nothing else in the engine can matter.
	_, err := r.prefillFor(ctx, t, at, len(t.tokens)-1, own)
	return r.missUnlessGone(ctx, "prefill for a tenant", err)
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
	case len(t.tokens) >= 2 && len(t.tokens) < r.props.context:
		err = r.prefillAhead(ctx, t, anySlot, len(t.tokens)-1, false)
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
