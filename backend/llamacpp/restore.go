package llamacpp

import (
	"context"
	"errors"
	"slices"
	"time"

	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/handover"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/prompt"
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/cache"
)

// maxRestores bounds a request's attempts. Each damaged snapshot takes one, and so does each step that loses its slot.
const maxRestores = 16

var errOtherWindow = errors.New("the snapshot was saved under another sliding window, build or -np")

// bestSource may read the disk and the bucket, so it is never called inside the gate.
func (r *run) bestSource(scope placement.Scope, p prompt.Prompt) handover.Source {
	forms := slices.DeleteFunc(r.probed.RestoreForms(), func(f slotfile.Form) bool { return f.Whole && r.otherWindow.Load() })
	return r.folder.Best(forms, func(f slotfile.Form) cache.Namespace { return r.namespace(f, scope) }, p)
}

// lookUp finds what could be restored, unless nothing has been copied out since it last did.
func (a *admission) lookUp(ctx context.Context) error {
	r, req, started := a.run, a.req, time.Now()
	version := r.folder.Tier.Version()
	if a.lookedUp == version {
		return nil
	}
	if req.isRead() {
		if err := req.read(ctx); err != nil {
			return err
		}
	}
	known, found := req.forPlacement(), handover.Source{}
	inMemory := known.Guessed && req.guess.Load().inMemory
	if r.storing && len(known.Tokens) > 0 && !req.Afresh && !known.Oversized && !req.unnamed && !inMemory && a.restores < maxRestores {
		found = r.bestSource(req.Scope, known.Prompt)
	}
	if a.built == nil || found.Tokens > a.source.Tokens {
		a.built.Close()
		a.source, a.built = found, nil
	}
	a.lookedUp, a.lookUpTook = version, time.Since(started)
	return nil
}

// build reads the source into a file for the engine. A failure costs a miss.
func (a *admission) build(ctx context.Context) (err error) {
	r, started := a.run, time.Now()
	// What was copied of a prompt that stays off the disk must not pass through a real file either.
	a.built, err = r.build(ctx, a.source, a.source.Copy != nil && a.source.Copy.OffDisk)
	a.buildTook = time.Since(started)
	if err == nil {
		return nil
	}
	a.restores, a.lookedUp = a.restores+1, -1
	switch {
	case cache.AlreadyCounted(err), errors.Is(err, handover.ErrGone), errors.Is(err, errOtherWindow):
		return nil // looking again finds a shorter or newer source
	case errors.Is(err, handover.ErrNotInMemory):
		err = nil
	}
	a.restores = maxRestores
	return r.missUnlessGone(ctx, "restore a slot", err)
}

// build refuses a whole slot that does not suit this run. Its fellows are likely to be the same, so this run looks at none again.
func (r *run) build(ctx context.Context, src handover.Source, memoryOnly bool) (*handover.Ready, error) {
	file, err := r.folder.Build(ctx, src, memoryOnly)
	if err != nil || !src.Whole {
		return file, err
	}
	parsed, err := file.Parse()
	if err == nil && r.probed.Refuses(parsed) {
		r.otherWindow.Store(true)
		err = errOtherWindow
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// restore carries out a plan's restore. After a failure, which costs a miss, the request must look for a source again.
func (a *admission) restore(ctx context.Context, plan placement.Plan) error {
	r, req, started := a.run, a.req, time.Now()
	a.restores++
	file, from, took := a.built, a.source.Copy, a.buildTook
	content := r.engine.Built(req.Scope, req.forPlacement().Tokens[:plan.Prefix])
	content.Restored = from == nil
	a.reuse.Held = a.mostInMemory()
	var err error
	if plan.Whole == nil {
		a.built = nil
	} else {
		file, from, err = r.folder.Lend(plan.Whole)
		content, took = plan.Whole, 0
	}
	defer file.Close()
	if err == nil {
		err = r.makeWay(ctx, plan, req)
	}
	if err == nil {
		err = r.load(ctx, plan.Slot, file, content, req)
	}
	if err != nil {
		if a.lookedUp = -1; errors.Is(err, handover.ErrGone) {
			return nil
		}
		a.restores = maxRestores
		return r.missUnlessGone(ctx, "restore a slot", err)
	}
	s := &r.slots[plan.Slot]
	s.copy, s.stored = from, from == nil || !from.OffDisk
	r.folder.Tier.Touch(from)
	took += time.Since(started)
	a.reuse.Took += took + a.lookUpTook
	if plan.Whole == nil {
		r.rates.ObserveLoad(plan.Prefix, took)
	}
	if r.engine.ClearsIdle && len(r.state().Idle()) < len(r.slots) { // a running task may have ended meanwhile
		return r.observe(ctx)
	}
	return nil
}

// mostInMemory is how much of the prompt the engine could have had without the store, such as a system prompt
// that another conversation shares. The caller holds the gate.
func (a *admission) mostInMemory() (tokens int) {
	r, req := a.run, a.req.forPlacement()
	for _, s := range r.state().Slots {
		tokens = max(tokens, r.engine.Usable(s.Holding, req))
	}
	for _, c := range r.folder.Tier.Whole(req.Scope) {
		tokens = max(tokens, r.engine.Usable(c.Holding, req))
	}
	return tokens
}

// load fills a slot. The caller holds the gate.
func (r *run) load(ctx context.Context, at int, file *handover.Ready, content *placement.Holding, req *request) error {
	ctx, cancel := client.Detached(ctx)
	defer cancel()
	if err := r.vacate(ctx, at, req); err != nil {
		return err
	}
	s := &r.slots[at]
	s.hold(nil)
	s.turn = nil
	err := file.Load(ctx, at)
	if client.Refused(err) && r.eraseOthers(ctx, at) {
		err = file.Load(ctx, at) // slots that share one cache may have lacked the room
	}
	if err == nil {
		err = r.verify(ctx)
	}
	if err != nil {
		// If another model has taken over since the lookup, it now holds KV that is not its own.
		_ = r.erase(ctx, at)
		return err
	}
	s.hold(content)
	s.used = time.Now()
	return nil
}

func (r *run) eraseOthers(ctx context.Context, keep int) (freed bool) {
	for at, s := range r.state().Slots {
		if at != keep && !s.Busy && !s.Unsaved && !s.Copying && (s.Holding != nil || s.Unknown > 0) {
			freed = r.erase(ctx, at) == nil || freed
		}
	}
	return freed
}

// vacate runs a one-token task on a slot before a restore, where only a task will do. It makes the engine move content
// that is kept nowhere else to its RAM cache, as it would have for the request. It sets the slot's adapters, whose
// change would empty it. And it drops the checkpoints that older builds keep through a restore, and would roll back to.
// In a forked slot, it has the engine carry out the copy that may still be waiting.
func (r *run) vacate(ctx context.Context, at int, req *request) error {
	s := r.state().Slots[at]
	valuable := s.Kept == placement.Nowhere && (s.Unknown >= placement.TrivialTokens || s.Holding != nil && s.Holding.Length >= placement.TrivialTokens)
	displaces := valuable && r.engine.RAMCache && !r.profile.MultiScope && r.probed.Packed != 0
	staleCheckpoints := r.engine.Stateful && !r.engine.Checkpoints && (!s.Used.IsZero() || !r.fresh)
	copyWaits := r.slots[at].forked && len(r.slots) > 1 && !r.engine.ClearsIdle // only slots that share one cache are cleared
	if !displaces && !staleCheckpoints && !copyWaits && r.adapters == "" {
		return nil
	}
	r.ramCacheUsed = r.ramCacheUsed || r.engine.RAMCache && (valuable || s.Kept != placement.Nowhere)
	err := r.runOneToken(ctx, at, req)
	r.slots[at].forked = r.slots[at].forked && err != nil
	return err
}

// runOneToken replaces what a slot holds by a single token.
func (r *run) runOneToken(ctx context.Context, at int, req *request) error {
	return r.runAside(ctx, at, func(ctx context.Context) error {
		_, err := r.server.Complete(ctx, req.task([]int32{0}, placement.Plan{Slot: at}))
		return err
	})
}
