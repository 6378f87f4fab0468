package llamacpp

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"rekindle/backend"
	"rekindle/backend/internal/cost"
	"rekindle/cache"
)

// saveDelay lets an immediate follow-up in ahead of the copy, which holds the engine up.
const saveDelay = 20 * time.Millisecond

// saveInBackground copies finished slots out until the run ends.
func (r *run) saveInBackground(router *router) {
	defer r.dropUnsaved()
	for {
		select {
		case <-r.life.Done():
			return
		case <-r.saveWanted:
		}
		for pause := saveDelay; backend.Sleep(r.life, pause) == nil && r.saveWhileLoaded(router); {
			pause = longer(pause)
		}
	}
}

// saveWhileLoaded is saveFinished, but never while a router unloads the model. A child that is
// stopping never answers a call about its slots, and cannot exit until the router kills it, 10 s later.
func (r *run) saveWhileLoaded(router *router) (again bool) {
	release, err := router.use(r.life, r.server.model)
	if err != nil {
		return false
	}
	defer release()
	return r.saveFinished(r.life)
}

// saveFinished reports whether a finished request is still unsaved: the engine takes a moment to stop a cancelled one.
func (r *run) saveFinished(ctx context.Context) (again bool) {
	if !r.props.hasSlots {
		return false
	}
	err := r.withSavedSlots(ctx, func() error {
		err := r.rescue(ctx)
		again = len(r.lost) > 0 || slices.ContainsFunc(r.slots, func(s slot) bool { return s.request != nil && isClosed(s.request.finished) })
		return err
	})
	if err != nil && ctx.Err() == nil {
		r.dropUnsaved() // the engine has gone, and its memory with it
	}
	return again && err == nil
}

func (r *run) dropUnsaved() {
	_ = r.gate.Lock(context.Background()) // that never ends
	defer r.leave()
	requests := r.lost
	for i := range r.slots {
		requests, r.slots[i].request, r.slots[i].held = append(requests, r.slots[i].request), nil, nil
	}
	for _, req := range append(requests, r.launching) {
		if req != nil {
			req.drop()
		}
	}
	r.lost = nil
}

// copyOutFinished saves every idle slot that has an unsaved request, but for spare.
func (r *run) copyOutFinished(ctx context.Context, spare *request) error {
	for i := range r.slots {
		s := &r.slots[i]
		req := s.request
		if req == nil || req == spare || s.busy {
			continue
		}
		err := r.copyOut(ctx, i, req)
		if ctx.Err() != nil && err != nil {
			return ctx.Err() // it stays for the next caller
		}
		s.request = nil
		switch {
		case errors.Is(err, errSlotTaken):
			s.held, r.lost = nil, append(r.lost, req)
			signal(r.saveWanted)
		case err != nil:
			err = r.missUnlessGone(ctx, "save a slot", err)
			if req.drop(); err != nil {
				return err
			}
		default:
			req.settle()
		}
	}
	return nil
}

var errSlotTaken = errors.New("the slot no longer holds the prompt")

func (r *run) copyOut(ctx context.Context, at int, req *request) error {
	if !r.storing && !r.profile.Mixed {
		return nil
	}
	if r.refreshStored(req) {
		if r.slots[at].held != nil {
			again := *req.repeats
			again.restored, r.slots[at].held = false, &again
		}
		return nil
	}
	if err := r.tokenize(ctx, req); err != nil {
		return err
	}
	if req.store && (req.tokens != nil || req.mayBeMisread()) {
		return r.saveSlot(ctx, at, req)
	}
	if r.slots[at].held != nil {
		r.slots[at].held = r.expectedHolding(req)
		if req.failed() { // only a copy would tell how far it got
			r.slots[at].held = &holding{scope: req.scope}
		}
	}
	return nil
}

// mayBeMisread reports whether the engine has served req, though it refused what rekindle converted it to.
func (req *request) mayBeMisread() bool {
	return (req.path == pathMessages || req.path == pathResponses) && req.outcomeSoFar().Complete
}

// refreshStored spares a repeated prompt with a short reply the copy of its whole slot: it only marks the stored chain as used.
func (r *run) refreshStored(req *request) bool {
	if req.repeats == nil || !req.store || r.stateful() || !req.outcomeSoFar().Complete || req.outcome.CompletionTokens > cost.MinGain {
		return false
	}
	if req.outcome.CachedTokens < req.outcome.PromptTokens-cost.MinGain {
		return false // the engine made other tokens of the same text, as a template with the date in it does
	}
	store, chain := r.env.Store, cache.Chain{Namespace: r.namespace(r.saveForms[0], req.scope), Tokens: req.repeats.tokens}
	if len(chain.Tokens) < max(req.outcome.PromptTokens, 1) || store.Match(chain).Local().Tokens < len(chain.Tokens) {
		return false
	}
	id := req.notePrompt(chain.Namespace)
	store.Enqueue(0, func(ctx context.Context) error {
		return store.Save(cache.ForRequest(ctx, id), chain, func(int) ([]byte, error) {
			return nil, errors.New("the chain left the store before it could be marked as used")
		})
	})
	return true
}

// saveSlot copies a slot out and queues what belongs to req.
func (r *run) saveSlot(ctx context.Context, at int, req *request) error {
	h, err := r.copySlot(ctx, at)
	if err != nil {
		return err
	}
	keep, err := r.ownTokens(ctx, h, at, req)
	if err != nil {
		h.close()
		return err
	}
	held := r.copiedHolding(req, h.slotFile)
	if req.failed() {
		held.cuts = nil // a cancelled prefill got only so far
	}
	r.slots[at].held = held
	r.rememberCuts(held, len(req.tokens))

	best := slices.IndexFunc(r.saveForms, func(f form) bool { return f.fits(h.slotFile) })
	if best < 0 || keep < trivialTokens || r.saveForms[best].whole && keep < len(h.tokens) {
		h.close()
		return nil
	}
	f := r.saveForms[best]
	h.storeAs(f, cache.Chain{Namespace: r.namespace(f, req.scope), Tokens: h.tokens[:keep]}, r.profile.Checkpoints)
	hints := saveHints{requestID: req.notePrompt(h.chain.Namespace), lasting: req.lasting, obsolete: req.obsoleteReply(held)}
	req.from = nil
	r.enqueue(h, hints)
	return nil
}

// obsoleteReply is the earlier turn that req follows, with its reply, if the prompt that req left as held does not repeat that.
func (req *request) obsoleteReply(held *holding) []int32 {
	if req.from == nil || req.replaces != nil || req.failed() {
		return nil
	}
	old := cmp.Or(req.from.replaces, req.from)
	if len(old.cuts) == 0 || cache.SharedHashes(old.cuts, req.cuts) < len(old.cuts) || begins(held, old) {
		return nil
	}
	return old.tokens
}

// ownTokens counts the leading tokens of a copy that are certain to be req's, under this run's model.
func (r *run) ownTokens(ctx context.Context, h *handover, at int, req *request) (int, error) {
	ctx, cancel := detached(ctx)
	defer cancel()
	if err := r.verify(ctx); err != nil {
		return 0, err
	}
	states, err := r.server.slots(ctx)
	if err != nil {
		return 0, err
	}
	if at >= len(states) || states[at].task != r.slots[at].task || len(h.tokens) == 0 {
		return 0, errSlotTaken
	}
	if req.partial {
		r.learnMedia(req, *req.rendering.Load(), h.prompt)
		req.prompt = r.withMedia(ctx, req.scope, *req.rendering.Load())
	}
	outcome := req.outcomeSoFar()
	shifted := outcome.PromptTokens+outcome.CompletionTokens >= r.props.context
	if outcome.Complete && !shifted && !req.explains(h.prompt, outcome.PromptTokens) {
		r.env.Store.Mismatched()
		if !req.mayBeMisread() {
			r.stepWasted.Store(time.Now().UnixNano())
		}
	}
	if !req.partial && req.explains(h.prompt, -1) && !shifted {
		return len(h.tokens), nil
	}
	// The engine shifted its context, or made other tokens of the request than rekindle did.
	return h.whole(cache.SharedTokens(h.tokens, req.tokens)), nil
}

func (r *run) enqueue(h *handover, hints saveHints) {
	r.spooled.Lock()
	r.spool = append(r.spool, h)
	r.spooled.Unlock()
	release := func() {
		r.spooled.Lock()
		r.spool = slices.DeleteFunc(r.spool, func(other *handover) bool { return other == h })
		r.spooled.Unlock()
		h.close()
	}
	store := r.env.Store
	if !store.Enqueue(h.size, func(ctx context.Context) error {
		defer release()
		return h.commit(ctx, store, hints)
	}) {
		release()
	}
}

// rescue saves requests that finished in the very step in which another task
// started. The engine moved them to its RAM cache; asking for the prompt again brings them back.
func (r *run) rescue(ctx context.Context) error {
	const patience = 10 * time.Second // it is a copy, or else a prefill that nobody asked for
	for len(r.lost) > 0 && len(r.idleSlots()) > 0 {
		req := r.lost[0]
		r.lost = r.lost[1:]
		if !req.store || !r.profile.ClearsIdle || r.profile.Mixed || r.stateful() && !r.profile.Checkpoints || req.failed() || req.stepOf != nil {
			req.drop()
			continue
		}
		limited, cancel := context.WithTimeout(ctx, patience)
		err := r.bringBack(limited, req)
		if cancel(); err != nil {
			req.drop()
		}
		if err := errors.Join(r.observe(ctx), r.copyOutFinished(ctx, nil)); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) bringBack(ctx context.Context, req *request) error {
	if err := r.tokenize(ctx, req); err != nil || req.partial || req.text() < len(req.tokens) || r.bestSource(req.scope, req.prompt).tokens == len(req.tokens) {
		req.settle()
		return err
	}
	if _, err := r.server.prefill(ctx, anySlot, req.tokens, true); err != nil {
		return err
	}
	req.slot, req.pinned, req.from = anySlot, false, r.ram.best(nil, req.tokens)
	r.launching = req
	return nil
}
