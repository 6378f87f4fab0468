package llamacpp

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"slices"
	"time"

	"rekindle/backend/internal/cost"
	"rekindle/backend/internal/snapshots"
)

// engineTimeout bounds a save or restore call, which waits for the engine's current batch.
const engineTimeout = 5 * time.Minute

// detached is for calls that change a slot: abandoning one would leave its outcome unknown.
func detached(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), engineTimeout)
}

// worthRestoring compares moving the whole prefix with computing the part that the engine lacks.
func (r *run) worthRestoring(tokens, have int) bool {
	gain := tokens - have
	// A restored slot has lost the engine's checkpoints, and the store has their like only to within a block.
	if gain < cost.MinGain || have > 0 && r.stateful() && gain <= snapshots.MinGap || tokens < trivialTokens {
		return false
	}
	return r.rates.WorthLoading(tokens, gain)
}

// restoreIfBetter fills a slot from src or the next best source, if that beats the have tokens in the engine's memory.
func (r *run) restoreIfBetter(ctx context.Context, req *request, at, have int, src source) (bool, error) {
	const attempts = 8 // each damaged snapshot takes one
	var err error
	for range attempts {
		if !r.worthRestoring(src.tokens, have) {
			return false, nil
		}
		started := time.Now()
		err = r.restore(ctx, at, src, req, &holding{scope: req.scope, tokens: req.tokens[:src.tokens]})
		if err == nil {
			r.rates.ObserveLoad(src.tokens, time.Since(started))
			return true, nil
		}
		if !sourceGone(err) {
			break
		}
		src = r.bestSource(req.scope, req.prompt)
	}
	return false, r.missUnlessGone(ctx, "restore a slot", err)
}

// restore fills a slot for req.
func (r *run) restore(ctx context.Context, at int, src source, req *request, content *holding) error {
	if src.tokens >= r.props.context {
		return errTooLong
	}
	return r.withFile(ctx, src, func(file transferFile, size int64) error {
		if src.whole {
			if err := r.checkWindow(file.File, size); err != nil {
				return err
			}
		}
		ctx, cancel := detached(ctx)
		defer cancel()
		if err := r.vacate(ctx, at, req, content.tokens); err != nil {
			return err
		}
		r.slots[at].held = nil
		err := r.load(ctx, at, file, src.tokens)
		if refused(err) && r.eraseOthers(ctx, at) {
			err = r.load(ctx, at, file, src.tokens) // slots that share one cache may have lacked the room
		}
		if err == nil {
			err = r.verify(ctx)
		}
		if err != nil {
			// If another model has taken over since the lookup, it now holds KV that is not its own.
			_, _ = r.erase(ctx, at)
			return err
		}
		content.restored, content.bytes, content.shortest = true, size, src.tokens
		if r.profile.Window > 0 && r.profile.Checkpoints {
			content.checkpoints = []int{src.tokens}
		}
		r.slots[at].held, r.slots[at].used, r.slots[at].empty = content, time.Now(), false
		return nil
	})
}

// withFile writes a source to a hand-over file, which lasts until use returns.
func (r *run) withFile(ctx context.Context, src source, use func(file transferFile, size int64) error) (err error) {
	// Only a save tries a link out, since a restore that fails empties its slot.
	file, err := r.newFile(src.bytes, r.transfers.linksWork, r.takeSpare(src.bytes))
	if err != nil {
		return err
	}
	defer func() {
		file.unlink()
		if err == nil && file.inMemory && src.bytes >= minSpareBytes { // after an error the engine may still be reading it
			r.keepSpare(file.File, src.bytes)
		} else {
			r.workers.Go(func() { file.Close() }) // freeing a large file's pages takes a while
		}
	}()
	if err := src.write(ctx, file.File); err != nil {
		return err
	}
	info, err := file.Stat()
	if err != nil {
		return err
	}
	r.env.Store.HandedOver(info.Size())
	return use(file, info.Size())
}

// loadFrom is a restore with none of its precautions, for the probe.
func (r *run) loadFrom(ctx context.Context, at int, src source) error {
	return r.withFile(ctx, src, func(file transferFile, _ int64) error { return r.load(ctx, at, file, src.tokens) })
}

// checkWindow refuses a whole slot of another window. Its fellows are likely to be the same, so this run looks at none again.
func (r *run) checkWindow(file *os.File, size int64) error {
	parsed, err := parseSlotFile(file, size)
	if err != nil || !r.profile.hasOtherWindow(parsed) {
		return err
	}
	r.restoreForms = slices.DeleteFunc(slices.Clone(r.restoreForms), func(f form) bool { return f.whole })
	return errOtherWindow
}

var errOtherWindow = errors.New("the snapshot was saved under another sliding window")

var errTooLong = errors.New("the prefix does not fit the engine's context")

func (r *run) load(ctx context.Context, at int, file transferFile, tokens int) error {
	reply, err := r.server.slotAction(ctx, at, "restore", file.name)
	if got := int(reply.Get("n_restored").Int()); err == nil && got != tokens {
		return fmt.Errorf("the engine restored %d of %d tokens", got, tokens)
	}
	return err
}

func (r *run) eraseOthers(ctx context.Context, keep int) (freed bool) {
	for _, i := range slices.DeleteFunc(r.idleSlots(), func(i int) bool { return i == keep || r.slots[i].request != nil }) {
		erased, _ := r.erase(ctx, i) // a failure frees nothing
		freed = freed || erased > 0
	}
	return freed
}

// vacate runs a one-token task on a slot before a restore, where only a task will do. It makes the
// engine move what the slot holds to its RAM cache, as it would have for the request. It sets the slot's adapters,
// whose change would empty it. And it drops the checkpoints that older builds keep through a restore, and would roll back to.
func (r *run) vacate(ctx context.Context, at int, req *request, tokens []int32) error {
	s := &r.slots[at]
	displaces := s.held != nil && !mostlyKept(s.held, tokens) && !r.ram.off && !r.profile.Mixed && r.profile.Packed != 0
	staleCheckpoints := r.stateful() && !r.profile.Checkpoints && (!s.used.IsZero() || !r.fresh)
	if !displaces && !staleCheckpoints && r.adapters == "" {
		return nil
	}
	task := fields{"prompt": []int32{max(tokens[0], 0)}, "id_slot": at, "cache_prompt": false, "n_predict": 1}
	if _, err := r.server.post(ctx, "/completion", url.Values{}, req.adapterFields(task)); err != nil {
		return err
	}
	if r.profile.Packed != 0 {
		r.stash(s.held)
	}
	s.held = nil
	return r.ownTask(ctx, at)
}
