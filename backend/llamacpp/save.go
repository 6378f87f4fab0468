package llamacpp

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"time"

	"rekindle/backend/llamacpp/internal/placement"
)

// A slot is copied when a plan is about to destroy it (admit.go), and otherwise here: when it has rested, or its copy is due.

// saveInBackground goes on until the run ends.
func (r *run) saveInBackground() {
	defer r.dropUnsaved()
	for {
		changed := r.changes.next()
		pause := r.saveWhileLoaded()
		if r.await(r.life, changed, pause) != nil {
			return
		}
	}
}

// saveWhileLoaded makes no call while a router unloads the model. A child that is stopping
// never answers a call about its slots, and cannot exit until the router kills it, 10 s later.
func (r *run) saveWhileLoaded() (pause time.Duration) {
	release, err := r.model.router.use(r.life, r.server.Model)
	if err != nil {
		return 0
	}
	defer release()
	if r.lock(r.life) != nil {
		return 0
	}
	pause, err = r.startCopiesDue()
	unread := r.unreadTurn()
	r.unlock()
	if err != nil {
		r.end() // the engine has gone, and its memory with it, or it no longer says what that holds
	}
	if unread != nil && !unread.mayRepeat() {
		_ = unread.req.read(r.life) // this only spares its next turn the wait
	}
	return pause
}

// startCopiesDue returns how long it is until the next may be. The caller holds the gate.
func (r *run) startCopiesDue() (pause time.Duration, err error) {
	soonest := func(d time.Duration) {
		if pause == 0 || d < pause {
			pause = d
		}
	}
	// The engine answers nothing while it copies, and the end of the copy is a change.
	if slices.ContainsFunc(r.slots, func(s slot) bool { return s.copying != nil && !s.copying.queued }) {
		return 0, nil
	}
	if t := r.endNotSeen(); t != nil && (t.endedAt.After(r.observed) || time.Since(r.observed) >= pollAfter(r.observed.Sub(t.endedAt))) {
		if err := r.observe(r.life); err != nil {
			return 0, err
		}
		r.changes.notify()
	}
	if t := r.endNotSeen(); t != nil { // the engine takes a moment to stop a cancelled task
		soonest(pollAfter(time.Since(t.endedAt)))
	}
	for at := range r.slots {
		s := &r.slots[at]
		t := s.turn
		if t == nil || t.unsaved == nil || s.copying != nil || s.coming != nil {
			continue
		}
		if s.Busy && t.unsaved.store && r.model.router.mayUnloadAny() {
			if err := r.guard(r.life, at); err != nil {
				return 0, err
			}
		}
		if s.Busy || !isClosed(t.ended) || !t.unsaved.store && !t.unsaved.wanted || t.stop > 0 && r.queue.has(t.req) {
			continue
		}
		due, left := r.due(s, t), r.cost(s, t).Rest()-time.Since(t.endedAt)
		switch {
		case due || left <= 0 && r.queue.count(func(w *waiter) bool { return w.doing == ready && !w.req.Ahead }) == 0:
			if r.review(at); s.turn != nil {
				r.startCopy(at, false)
				return 0, nil
			}
		case left > 0:
			soonest(left)
		}
	}
	return pause, nil
}

// awaitIdleSaves returns once every idle slot has been copied, and a save is queued behind a running turn.
func (r *run) awaitIdleSaves(ctx context.Context) error {
	for {
		changed := r.changes.next()
		if err := r.lock(ctx); err != nil {
			return ctx.Err() // a run that has ended has nothing to save
		}
		_, err := r.startCopiesDue()
		waiting := slices.ContainsFunc(r.slots, func(s slot) bool {
			t := cmp.Or(s.coming, s.turn)
			return t != nil && t.unsaved != nil && t.unsaved.store && isClosed(t.ended)
		})
		if r.unlock(); !waiting || err != nil || r.await(ctx, changed, slowestPoll) != nil {
			return ctx.Err()
		}
	}
}

// endNotSeen is a turn that has ended for rekindle, but that the engine has not been seen to be done with.
func (r *run) endNotSeen() *turn {
	turns := slices.Clone(r.unpinned)
	for _, s := range r.slots {
		if s.coming != nil {
			turns = append(turns, s.coming)
		}
		if s.turn != nil && (s.Busy || !s.turn.endedBefore(r.observed)) {
			turns = append(turns, s.turn)
		}
	}
	var latest *turn
	for _, t := range turns {
		if isClosed(t.ended) && (latest == nil || t.endedAt.After(latest.endedAt)) {
			latest = t
		}
	}
	return latest
}

// due reports whether a turn's copy must come before anything else in its slot.
func (r *run) due(s *slot, t *turn) bool {
	if t.unsaved == nil {
		return false
	}
	turns, _, hurried := t.unsaved.progress()
	if hurried || !t.unsaved.store || t.stop > 0 && !t.req.Ahead {
		return hurried
	}
	// A turn adds up to three checkpoints, and the engine then drops old ones, which may be where other conversations start.
	crowdedOut := len(t.unsaved.lasting) > 0 && 3*(turns+2) > r.settings.Checkpoints
	return crowdedOut || r.model.router.mayUnloadAny() || !t.req.Ahead && r.cost(s, t).Due()
}

func (r *run) cost(s *slot, t *turn) placement.Unsaved {
	_, prefill, _ := t.unsaved.progress()
	bytes := r.bytesOf(s, t)
	sleep, _ := r.settings.Option("", "--sleep-idle-seconds")
	seconds, _ := strconv.Atoi(sleep) // without it, the engine never sleeps
	return placement.Unsaved{Prefill: prefill, CopyTime: r.folder.CopyTime(bytes), Cancellable: r.folder.LinksWork(), SleepsAfter: time.Duration(max(seconds, 0)) * time.Second}
}

func (r *run) bytesOf(s *slot, t *turn) int64 {
	h := t.expected(s.SlotState)
	turns, _, _ := t.unsaved.progress()
	// The engine also takes a checkpoint at each turn's last user's message.
	return r.copyBytes(h.Length, len(h.Checkpoints)+turns)
}

// copyBytes is about the size of a copy of a slot, which the engine tells only after writing it.
func (r *run) copyBytes(tokens, checkpoints int) int64 {
	sizes, window, states := r.profile.Sizes, tokens, 1
	if r.engine.Window > 0 {
		window = min(tokens, r.engine.Window+r.engine.MicroBatch)
	}
	if r.engine.Checkpoints {
		states += min(checkpoints, r.settings.Checkpoints)
	}
	return int64(tokens)*max(sizes.Token, r.probed.Rows.TokenBytes()) + int64(states)*sizes.StateBytes(window)
}

// dropUnsaved counts what the end of the run has lost. A copy that is under way counts itself.
func (r *run) dropUnsaved() {
	_ = r.gate.Acquire(context.Background(), 1) // Acquire cannot fail: the context is never cancelled.
	defer r.unlock()
	turns := slices.Clone(r.unpinned)
	for _, s := range r.slots {
		if s.copying == nil {
			turns = append(turns, s.turn, s.coming)
		}
	}
	for _, t := range turns {
		if t != nil && isClosed(t.ended) { // Finish counts the others
			t.unsaved.drop()
		}
	}
	r.folder.Tier.Close()
}
