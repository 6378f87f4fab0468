package llamacpp

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"rekindle/backend/llamacpp/internal/placement"
)

// unsaved is the copy that is owed for a slot. Turns that extend one another share it, since the last one's copy serves them all.
// Its methods do nothing to a nil one.
type unsaved struct {
	run   *run
	store bool          // the copy is to reach the disk; otherwise it is made only if the slot is needed
	done  chan struct{} // closed once that has happened, or never will

	// The gate guards these.
	lasting   []int              // the places of its lasting snapshots
	earlier   *placement.Holding // the saved turn that it follows, whose reply it may have made obsolete
	cancelled bool               // a copy has been, since the last turn
	wanted    bool               // work ahead is waiting for it

	mu      sync.Mutex
	turns   int
	prefill time.Duration
	hurried bool
	release func() // ends its count as a pending save
}

// owe gives a turn the copy that will be owed for it. The caller holds the gate.
func (a *admission) owe(t *turn) {
	r, req, from := a.run, a.req, t.plan.From
	if req.Ahead && from != nil {
		t.replaces = cmp.Or(from.Replaces, from)
	}
	switch {
	case t.plan.Carry:
		t.unsaved, t.carried = r.slots[t.plan.Slot].turn.unsaved, true
		t.unsaved.cancelled, t.unsaved.wanted = false, false
	case !req.isCopied() || req.oversized() || req.Ahead && t.stop < len(req.forPlacement().Tokens):
		return // a request that interrupts work ahead must not wait for a copy
	default:
		t.unsaved = &unsaved{run: r, store: req.store, done: make(chan struct{})}
	}
	if from != nil && !req.Ahead {
		if earlier := cmp.Or(from.Replaces, from); earlier.ContinuedBy(req.Hashes) && t.unsaved.earlier == nil {
			t.unsaved.earlier = earlier
		}
	}
	if a.steps != nil {
		t.unsaved.lasting = slices.Compact(slices.Sorted(slices.Values(append(t.unsaved.lasting, a.steps.Lasting...))))
	}
	if req.outgoing.Opening && t.stop == 0 {
		t.unsaved.hurry()
	}
}

// isCopied is also true of a prompt that stays off the disk, if the tier in memory can keep it.
func (req *request) isCopied() bool {
	r := req.run
	return req.store || r.storing && req.Form == placement.OnePrompt && !req.unnamed && r.folder.Tier.Limit > 0 && r.folder.LinksWork()
}

// addTurn makes it a pending save. prefill is what computing the turn again would take.
func (u *unsaved) addTurn(prefill time.Duration) {
	if u == nil {
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.turns, u.prefill = u.turns+1, u.prefill+prefill
	if r := u.run; u.store && u.release == nil && !isClosed(u.done) {
		// A router must not unload the model before then.
		saved, unloadable := r.store.ReserveSave(), r.model.router.hold(r.server.Model)
		ended := r.owed.Add(func() {
			u.hurry()
			r.changes.notify()
		})
		u.release = func() {
			unloadable()
			saved()
			ended()
		}
	}
}

// hurry has it copied as soon as its slot is idle.
func (u *unsaved) hurry() {
	if u == nil {
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.hurried = true
}

func (u *unsaved) progress() (turns int, prefill time.Duration, hurried bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.turns, u.prefill, u.hurried
}

// settle says that the store has what it will take.
func (u *unsaved) settle() { u.end(false) }

// drop says that the KV is lost, and counts that if it was to be stored.
func (u *unsaved) drop() { u.end(true) }

func (u *unsaved) end(lost bool) {
	if u == nil {
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if isClosed(u.done) {
		return
	}
	if lost && u.store {
		u.run.store.CountDrop()
	}
	if u.release != nil {
		u.release()
	}
	close(u.done)
}

// awaitSaves makes the saves that were put off, and returns when the store has those of all turns that have ended.
func (r *run) awaitSaves(ctx context.Context) error { return r.owed.Await(ctx) }
