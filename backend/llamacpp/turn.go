package llamacpp

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/cache"
)

// turn is one task in the engine: a request, or a step of its prefill. It implements backend.ActiveRequest.
type turn struct {
	// Fixed at its launch.
	req         *request
	plan        placement.Plan
	stop        int      // where a step ends; 0 for the request itself
	unsaved     *unsaved // nil if it is not to be copied
	carried     bool     // an earlier turn shares that
	sent        time.Time
	client      <-chan struct{} // closed if the client has left
	unaccounted bool            // its task cannot be told from another scope's
	suffices    bool            // see placement.Holding.CheckpointsSuffice
	replaces    *placement.Holding
	reuse       backend.Reuse
	prefilled   int

	// The gate guards these.
	givenUp    bool          // a client has come, for whose sake it is not copied
	seen       bool          // in a slot
	prefilling time.Duration // how long after it was sent it was last seen without a reply

	prefillEnded atomic.Int64 // how long after it was sent, as a time.Duration; 0 until then
	inStore      atomic.Bool  // it repeats a prompt that the store has

	ended   chan struct{}
	outcome backend.Outcome // these are set before ended closes
	endedAt time.Time
	left    bool // its client left first
}

// launch records the task that is about to be sent: the request, or if stop is not 0, its tokens up to there. The caller holds the gate.
func (a *admission) launch(ctx context.Context, plan placement.Plan, stop int) (*turn, error) {
	r, req := a.run, a.req
	if err := r.makeWay(ctx, plan, req); err != nil {
		return nil, err
	}
	if a.launches++; a.launches == 1 && plan.From != nil && plan.From.Restored {
		a.reuse.Restored = plan.Have
	}
	t := &turn{
		req: req, plan: plan, stop: stop, sent: time.Now(), client: ctx.Done(), ended: make(chan struct{}),
		unaccounted: r.profile.MultiScope && r.model.strays.Load() > 0, reuse: a.reuse, prefilled: a.prefilled,
		suffices: a.steps != nil && a.steps.CheckpointsSuffice || !req.isRead() && plan.From != nil && plan.From.CheckpointsSuffice,
	}
	if stop > 0 {
		t.prefilled = 0
	}
	a.owe(t)
	r.ramCacheUsed = r.ramCacheUsed || plan.UsesRAMCache
	if plan.Hinted {
		known := req.forPlacement()
		r.leftBehind = slices.DeleteFunc(slices.Clone(r.leftBehind), func(h *placement.Holding) bool { return h.ExtendedBy(known) })
	}
	if plan.Slot == placement.NoSlot {
		r.unpinned = append(r.unpinned, t)
	} else {
		r.slots[plan.Slot].coming = t
	}
	r.clearIdle(plan.Slot)
	if t.mayRepeat() {
		r.model.workers.Go(t.lookForRepeat)
	}
	return t, nil
}

// makeWay does what a plan asks for before its restore or launch.
func (r *run) makeWay(ctx context.Context, plan placement.Plan, req *request) error {
	for _, at := range plan.Erase {
		err := r.erase(ctx, at)
		if client.Refused(err) { // it has no slot folder
			err = r.runOneToken(ctx, at, req)
		}
		if err != nil {
			return err
		}
	}
	if plan.Guard == placement.NoSlot {
		return nil
	}
	return r.guard(ctx, plan.Guard)
}

// prompt is what the turn computes, as far as that is certain.
func (t *turn) prompt() placement.Request {
	known := t.req.forPlacement()
	switch {
	case known.Guessed:
		known.Tokens = nil
	case t.stop > 0 && (t.stop < len(known.Tokens) || !t.req.Ahead):
		known.Prompt, known.Hashes, known.Infill = known.First(t.stop), nil, false
	case t.stop > 0:
		known.Partial = false
	}
	return known
}

// counts has none until the turn has ended.
func (t *turn) counts() backend.Outcome {
	if isClosed(t.ended) {
		return t.outcome
	}
	return backend.NoCounts
}

// expected is what the turn leaves in its slot, until a copy tells better.
func (t *turn) expected(state client.SlotState) *placement.Holding {
	r, o := t.req.run, t.counts()
	length := r.lengthIn(state)
	switch {
	case t.stop > 0:
		length = t.stop
	case o.PromptTokens >= 0 && o.CompletionTokens >= 0: // the reply's last token is never computed
		length = o.PromptTokens + max(o.CompletionTokens-1, 0)
		if t.req.Tasks > 1 && state.Tokens >= 0 { // the count is that of all its choices
			length = min(length, state.Tokens)
		}
	}
	h := r.engine.After(t.plan.From, t.prompt(), o.PromptTokens, length)
	h.CheckpointsSuffice, h.Replaces = t.suffices, t.replaces
	return h
}

// notePrefill estimates when the prefill ended, which an unstreamed reply does not show. The slots are
// looked at only when somebody needs one, so the first look that shows a reply may come long after its start.
// The engine answers a look only after its batch, which may be the last of the prefill.
func (t *turn) notePrefill(decoded int, asked time.Time) {
	if decoded == 0 {
		t.prefilling = time.Since(t.sent)
		return
	}
	expected := t.req.run.rates.PrefillTime(len(t.prompt().Tokens) - t.plan.Have)
	t.endPrefill(min(time.Since(t.sent), max(expected, t.prefilling+slowestPoll)+time.Since(asked)))
}

func (t *turn) phase(state client.SlotState) placement.Phase {
	// From a launch's decision to its start in the engine takes about this long, or a batch if that is longer.
	const launchTime, launchBatches = 50 * time.Millisecond, 2
	r := t.req.run
	tokens := len(t.prompt().Tokens)
	toGo := tokens - t.plan.Have
	if state.Tokens >= 0 {
		toGo = tokens - state.Tokens
	}
	left := t.req.maxTokens - state.Decoded
	if t.stop > 0 {
		left = 1
	}
	switch prefilling := t.prefillEnded.Load() == 0 && toGo > r.engine.Batch; {
	case prefilling && state.Tokens >= 0:
		return placement.Prefilling
	case prefilling || t.stop == 0 && t.req.maxTokens < 0 || isClosed(t.ended) && !t.outcome.Complete:
		return placement.Replying
	case isClosed(t.ended) || left <= launchBatches || time.Duration(left)*time.Duration(r.tokenTime.Load()) <= launchTime && left <= 32:
		return placement.Ending
	}
	return placement.Replying
}

// patienceLeft is how much longer a request that shares this turn's prefill waits for it to end.
func (t *turn) patienceLeft() time.Duration {
	const (
		toStop     = 3 * time.Second  // the engine notices within this time that a client has left
		unmeasured = 30 * time.Second // where nothing will show when the prefill ended
	)
	prefill := time.Duration(t.prefillEnded.Load())
	switch {
	case isClosed(t.ended):
		return toStop - time.Since(t.endedAt)
	case t.stop > 0:
		return slowestPoll
	case prefill > 0:
	case t.req.fields["stream"].Bool() || t.req.run.probed.Packed != 0:
		return slowestPoll
	default:
		prefill = max(t.req.run.rates.PrefillTime(len(t.prompt().Tokens)), unmeasured)
	}
	return 2*prefill - time.Since(t.sent)
}

func (t *turn) endedBefore(when time.Time) bool { return isClosed(t.ended) && t.endedAt.Before(when) }

// giveUpBy reports whether nothing more is to be seen of the turn in a list of slots that was asked for then.
// If its client has left, the engine may still be reading it, and start it in a slot that another scope has been given.
func (t *turn) giveUpBy(asked time.Time) bool {
	const reading = 500 * time.Millisecond
	if !t.endedBefore(asked) || !t.seen && t.left && t.req.run.profile.MultiScope && asked.Sub(t.endedAt) < reading {
		return false
	}
	switch {
	case t.seen || t.carried:
	case t.outcome.Complete: // another task has taken its slot since
		t.unsaved.drop()
	default:
		t.unsaved.settle()
	}
	return true
}

// onlyAwaitsItsClient reports whether the engine is done with a request for several slots, whose client is slow
// to read the reply. Once a reply has begun, all of its tasks are queued, and none of them waits beside an idle slot.
func (t *turn) onlyAwaitsItsClient() bool {
	const toStart = 500 * time.Millisecond
	r, prefill := t.req.run, time.Duration(t.prefillEnded.Load())
	return t.req.Form != placement.OnePrompt && prefill > 0 && !r.idleSince.IsZero() &&
		min(r.observed.Sub(r.idleSince), r.observed.Sub(t.sent)-prefill) >= toStart
}

func (t *turn) Identity() backend.Identity { return t.req.run.identity }

func (t *turn) Responding() { t.endPrefill(time.Since(t.sent)) }

func (t *turn) endPrefill(took time.Duration) {
	if t.prefillEnded.CompareAndSwap(0, int64(took)) {
		t.req.run.changes.notify()
	}
}

func (t *turn) Finish(o backend.Outcome) backend.Reuse {
	r := t.req.run
	if t.stop == 0 && t.req.countsEachChoice() && o.PromptTokens > 0 {
		o.PromptTokens, o.CachedTokens = o.PromptTokens/t.req.Tasks, -1
	}
	prefill := cmp.Or(o.Prefill, time.Duration(t.prefillEnded.Load()))
	t.unsaved.addTurn(prefill + r.rates.PrefillTime(max(o.CompletionTokens, 0)))
	t.outcome, t.endedAt, t.left = o, time.Now(), isClosed(t.client)
	close(t.ended)
	if r.life.Err() != nil {
		t.unsaved.drop()
	}
	if t.stop == 0 {
		t.req.release()
	}
	r.changes.notify()

	if o.CachedTokens >= 0 {
		if o.Recomputed > cache.DefaultBlockTokens && t.plan.Have >= t.prefilled {
			r.stepWasted.Store(time.Now().UnixNano())
		}
		// What was prefilled in steps lies outside this turn's time. Each step has been measured by itself.
		took := prefill
		if t.stop == 0 && t.req.fields["stream"].Bool() { // otherwise prefillEnded is only an estimate
			took = cmp.Or(time.Duration(t.prefillEnded.Load()), o.Prefill)
		}
		r.rates.ObservePrefill(r.store, r.probed.Fingerprints(), o.PromptTokens-o.CachedTokens-t.prefilled, took)
	}
	if replying := t.endedAt.Sub(t.sent) - max(prefill, time.Duration(t.prefillEnded.Load())); o.CompletionTokens > 1 && replying > 0 {
		// The quickest replies show the engine's own pace. The others have shared their batches with a prefill.
		each := int64(replying) / int64(o.CompletionTokens-1)
		r.tokenTime.Store(min(each, cmp.Or(r.tokenTime.Load()*9/8, each)))
	}
	return t.reuse
}

// PromptTokens gives those that the engine's own count bears out.
func (t *turn) PromptTokens() []int32 {
	// A request that was expected to hit has not been tokenized. If it missed after all, its save
	// needs the tokens in any case, and they take a small part of the time that the miss has cost.
	req, o := t.req, t.counts()
	if o.Complete && o.CachedTokens >= 0 && o.PromptTokens-o.CachedTokens > max(o.CachedTokens, 2*cache.DefaultBlockTokens) {
		ctx, cancel := context.WithTimeout(req.run.life, time.Second)
		defer cancel()
		_ = req.read(ctx) // without them, the miss gets a less exact reason
	}
	if p := req.tokens.Load(); p != nil && p.Text() == o.PromptTokens && len(p.Tokens) == o.PromptTokens {
		return p.Tokens
	}
	return nil
}
