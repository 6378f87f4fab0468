package llamacpp

import (
	"context"
	"errors"
	"net/http/httptrace"
	"slices"
	"sync"
	"time"

	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/handover"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/cache"
)

var errSlotTaken = errors.New("the slot no longer holds the turn")

// slotCopy is a copy that is under way. It runs outside the gate, so that a request can cancel it.
// Its methods do nothing to a nil one.
type slotCopy struct {
	saving   handover.Saving
	turn     *turn
	task     int
	queued   bool // it was asked for while the slot was busy, and waits in the engine
	needed   bool // a plan is waiting for it; the gate guards this
	sent     chan struct{}
	giveUp   context.CancelFunc
	stuck    sync.Once
	patience time.Duration
}

// requestCopy is for a plan that needs a slot copied. Work ahead waits until the slot has rested.
func (r *run) requestCopy(at int, ahead bool) {
	s := &r.slots[at]
	switch {
	case s.copying == nil && ahead:
		if !s.turn.unsaved.wanted {
			s.turn.unsaved.wanted = true
			r.changes.notify()
		}
		return
	case s.copying == nil:
		r.startCopy(at, false)
	}
	s.copying.needed = s.copying.needed || !ahead
}

// guard queues a save behind a slot's running task, unless one is queued already: the engine would take up only the first.
func (r *run) guard(ctx context.Context, at int) error {
	if slices.ContainsFunc(r.slots, func(s slot) bool { return s.Busy && s.copying != nil }) || r.slots[at].turn == nil || r.slots[at].copying != nil {
		return nil
	}
	r.startCopy(at, true)
	return r.await(ctx, r.slots[at].copying.sent, 0)
}

// cancelCopyInTheWay stops a copy that would keep the engine from the request, and that its plan does not need.
// A turn's copy is cancelled only once, so other conversations cannot put it off for ever.
func (a *admission) cancelCopyInTheWay() {
	r := a.run
	for at := range r.slots {
		c := r.slots[at].copying
		if c == nil || c.needed || a.req.Ahead || !isClosed(c.turn.ended) || c.turn.unsaved.cancelled || r.due(&r.slots[at], c.turn) {
			continue
		}
		state := r.state()
		state.Slots[at].Copying, state.Slots[at].Busy = false, false
		if plan := a.place(state); (plan.Action == placement.Launch || plan.Action == placement.Restore) && !slices.Contains(plan.Copy, at) {
			c.turn.unsaved.cancelled = true
			c.saving.Cancel()
		}
	}
}

// abandon gives up on a copy whose slot another task has taken.
func (c *slotCopy) abandon() {
	if c != nil {
		c.saving.Cancel()
		c.giveUp()
	}
}

// abandonIfStuck is for a queued copy whose slot has been seen idle. The engine takes up one call
// that it has put off for each task that ends, and another client's call may have been first.
func (c *slotCopy) abandonIfStuck() {
	if c.queued {
		c.stuck.Do(func() { time.AfterFunc(c.patience, c.giveUp) })
	}
}

// startCopy begins to copy a slot's turn. The caller holds the gate.
func (r *run) startCopy(at int, queued bool) {
	s := &r.slots[at]
	t, bytes := s.turn, r.bytesOf(s, s.turn)
	c := &slotCopy{
		saving: handover.Saving{Slot: at, Bytes: bytes, MemoryOnly: !t.unsaved.store},
		turn:   t, task: s.Task, queued: queued, sent: make(chan struct{}), patience: 2*time.Second + 4*r.folder.CopyTime(bytes),
	}
	var ctx context.Context
	if queued {
		ctx, c.giveUp = context.WithCancel(r.life)
	} else {
		ctx, c.giveUp = client.Detached(r.life)
	}
	s.copying = c
	sent := sync.OnceFunc(func() { close(c.sent) })
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{WroteRequest: func(httptrace.WroteRequestInfo) { sent() }})
	release := r.model.router.hold(r.server.Model)
	r.model.workers.Go(func() {
		defer release()
		made, err := r.folder.Save(ctx, &c.saving)
		stuck := err != nil && errors.Is(ctx.Err(), context.Canceled) && r.life.Err() == nil
		c.giveUp()
		sent()
		keep := 0
		if err == nil {
			keep, err = r.ownTokens(c, made)
		}
		if stuck {
			err = handover.ErrCancelled
		}
		r.endCopy(c, made, keep, err)
	})
}

// ownTokens counts the leading tokens of a copy that are certain to be its turn's, under this run's model.
func (r *run) ownTokens(c *slotCopy, made *handover.Copy) (int, error) {
	ctx, cancel := client.Detached(r.life)
	defer cancel()
	t, req := c.turn, c.turn.req
	made.KeyMedia(r.reader.Projector)
	if err := r.verify(ctx); err != nil {
		return 0, err
	}
	states, err := r.server.Slots(ctx)
	if err != nil {
		return 0, err
	}
	if at := c.saving.Slot; at >= len(states) || states[at].Task != c.task || len(made.Tokens) == 0 || t.unaccounted {
		return 0, errSlotTaken
	}
	if err := req.read(ctx); err != nil {
		return 0, err
	}
	_ = r.await(ctx, t.ended, 250*time.Millisecond) // a slow client may keep the counts from coming
	o, p := t.counts(), t.prompt()
	if t.stop == 0 && (p.Partial || req.Infill && !p.Explains(made.Prompt, o.PromptTokens)) {
		r.reader.Learn(req.outgoing.ID, req.mediaNamespace(), *req.rendering.Load(), made.Prompt, o.PromptTokens, req.store)
		known := r.reader.Prompt(ctx, req.mediaNamespace(), *req.rendering.Load())
		req.tokens.Store(&known)
		p = t.prompt()
	}
	shared := cache.SharedTokens(made.Tokens, p.Tokens)
	// A task that ended before its first batch may have left a prompt there that the engine had loaded from its RAM cache.
	if !o.Complete && t.prefillEnded.Load() == 0 && !t.plan.Reuse && r.engine.RAMCache && (shared < len(made.Tokens) || shared == len(p.Tokens)) {
		return 0, errSlotTaken
	}
	shifted := o.PromptTokens+o.CompletionTokens/req.Tasks >= r.props.Context
	if o.Complete && !shifted && p.Tokens != nil && !p.Explains(made.Prompt, o.PromptTokens) {
		r.store.CountMismatch()
		r.stepWasted.Store(time.Now().UnixNano())
	}
	if !p.Partial && p.Explains(made.Prompt, -1) && !shifted {
		return len(made.Tokens), nil
	}
	// The engine shifted its context, or made other tokens of the request than rekindle did.
	return made.Whole(shared), nil
}

// endCopy enters a copy in the table and the tier, and queues it for the store.
func (r *run) endCopy(c *slotCopy, made *handover.Copy, keep int, err error) {
	failed := err != nil && !errors.Is(err, errSlotTaken) && !errors.Is(err, handover.ErrCancelled) && !errors.Is(err, handover.ErrNotInMemory)
	if failed && r.missUnlessGone(r.life, "save a slot", err) != nil {
		r.end()
	}
	_ = r.gate.Acquire(context.Background(), 1) // Acquire cannot fail: the context is never cancelled.
	defer r.changes.notify()
	defer r.unlock()
	t, at := c.turn, c.saving.Slot
	s := &r.slots[at]
	s.copying = nil
	switch {
	case err == nil:
		r.keepCopy(s, t, made, keep)
		// An older build does not show whether the launch that this copy was queued for has cleared the slot.
		if c.queued && s.Tokens < 0 && r.engine.ClearsIdle {
			r.lose(at, nil)
		}
		return
	case made != nil:
		made.Release()
	}
	switch {
	case errors.Is(err, handover.ErrCancelled) && r.life.Err() == nil:
		return
	case s.turn != t:
	case !errors.Is(err, errSlotTaken) && t.counts().Complete && !t.unaccounted: // the slot is as it was
		s.hold(t.expected(s.SlotState))
		s.turn = nil
	default:
		r.lose(at, nil)
	}
	t.unsaved.drop()
}

func (r *run) keepCopy(s *slot, t *turn, made *handover.Copy, keep int) {
	req, u := t.req, t.unsaved
	h := r.copiedHolding(t.expected(s.SlotState), made)
	if !t.counts().Complete { // a cancelled prefill got only so far
		h.Hashes = nil
	}
	r.profile.Sizes = made.Sizes(r.probed.Rows)
	made.OffDisk, made.Holding = !u.store, r.engine.Reloaded(h)
	if req.Recomputes { // the tier is for live conversations
		made.Holding, made.StoreOnly = nil, true
	}

	forms := r.probed.SaveForms()
	best := slices.IndexFunc(forms, func(f slotfile.Form) bool { return f.Fits(made.File) })
	withCheckpoints := r.engine.Checkpoints && !req.Recomputes // each of its small steps leaves some
	var hints *handover.Hints
	if best >= 0 && keep >= placement.TrivialTokens && (!forms[best].Whole || keep == len(made.Tokens)) {
		made.Namespace, made.Parts = r.namespace(forms[best], req.Scope), made.Cut(forms[best], keep, withCheckpoints)
	}
	switch known := req.forPlacement(); {
	case !u.store:
	case made.Parts != nil:
		r.store.NotePrompt(req.outgoing.ID, cache.Chain{Namespace: made.Namespace, Tokens: known.Tokens}, !known.Partial || req.Ahead)
		if !r.store.Purged(req.outgoing.ID) {
			r.rememberHashes(h)
		}
		hints = &handover.Hints{RequestID: req.outgoing.ID, Lasting: u.lasting}
		if old := u.earlier; old != nil && h.Hashes != nil && len(old.Tokens) == old.Length && cache.SharedTokens(old.Tokens, h.Tokens) < old.Length {
			hints.Obsolete = old.Tokens
		}
	case len(made.Tokens) >= placement.TrivialTokens && t.counts().Complete:
		u.drop()
	}
	r.folder.Keep(made, hints, u.settle)
	if s.turn == t {
		s.hold(h)
		s.turn, s.Busy, s.copy, s.stored = nil, false, made, hints != nil && keep == len(made.Tokens)
	}
}

func (r *run) copiedHolding(expected *placement.Holding, made *handover.Copy) *placement.Holding {
	oldest, next := made.LastWindow()
	return r.engine.Copied(expected, made.Tokens, made.CheckpointTokens(), oldest, next)
}
