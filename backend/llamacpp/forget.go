package llamacpp

import (
	"context"
	"net/http"
	"slices"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/placement"
)

var errRAMCacheStays = backend.Refusal{
	Status: http.StatusConflict,
	Message: "The slots are empty, but llama-server has no way to empty its own RAM cache, and prompts may still be in it. No request will reuse them. " +
		"Restart the engine to remove them. With --cache-ram 0, or the backend's command, this does not happen.",
}

// forget empties the idle slots and the tier, once the store has its copy.
func (r *run) forget(ctx context.Context) error {
	return r.withSavedSlots(ctx, func(state placement.State) error {
		for _, at := range state.Idle() {
			if err := r.erase(ctx, at); err != nil {
				return err
			}
		}
		r.folder.Tier.Empty()
		r.folder.DropSpare()
		r.reader.Forget()
		// A request that was left to the engine was not watched.
		if r.leftBehind = nil; r.ramCacheUsed || r.engine.RAMCache && !r.storing && r.asked.Load() {
			r.distrustMemory()
			return errRAMCacheStays
		}
		return nil
	})
}

// forgetPrompt is forget for the slots and the copies whose latest prompt was req's own.
func (r *run) forgetPrompt(ctx context.Context, req *request) error {
	own := func(h *placement.Holding) bool {
		return h != nil && h.Scope == req.Scope && len(h.Hashes) > 0 && slices.Equal(h.Hashes, req.Hashes)
	}
	return r.withSavedSlots(ctx, func(state placement.State) error {
		for _, at := range state.Idle() {
			if own(state.Slots[at].Holding) {
				if err := r.erase(ctx, at); err != nil {
					return err
				}
			}
		}
		r.folder.Tier.Remove(own)
		r.leftBehind = slices.DeleteFunc(slices.Clone(r.leftBehind), own)
		return nil
	})
}

// withSavedSlots runs do inside the gate, once no idle slot has a turn that is to be stored.
func (r *run) withSavedSlots(ctx context.Context, do func(placement.State) error) error {
	for {
		changed := r.changes.next()
		if err := r.awaitSaves(ctx); err != nil {
			return err
		}
		if done, err := r.ifSlotsAreSaved(ctx, do); done || err != nil {
			return err
		}
		if err := r.await(ctx, changed, slowestPoll); err != nil {
			return err
		}
	}
}

func (r *run) ifSlotsAreSaved(ctx context.Context, do func(placement.State) error) (bool, error) {
	if err := r.lock(ctx); err != nil {
		return false, err
	}
	defer r.unlock()
	if err := r.observe(ctx); err != nil {
		return false, err
	}
	state := r.state()
	if state.Unseen || slices.ContainsFunc(state.Idle(), func(at int) bool {
		s := r.slots[at]
		return s.copying != nil || state.Slots[at].Unsaved && s.turn.unsaved.store
	}) {
		return false, nil
	}
	return true, do(state)
}
