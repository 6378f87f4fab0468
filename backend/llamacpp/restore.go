package llamacpp

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"rekindle/cache"
)

// minGain is the fewest tokens that are worth moving a whole slot for.
const minGain = 16

// engineTimeout bounds a save or restore call, which waits for the engine's current batch.
const engineTimeout = 5 * time.Minute

// detached is for calls that change a slot: abandoning one would leave its outcome unknown.
func detached(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), engineTimeout)
}

// bestSource looks among the hand-overs first: each stays listed until the store has it.
func (r *run) bestSource(t *turn) (best source) {
	if !r.storing || t.scope.LoRA != "" {
		return source{}
	}
	c := cache.Chain{Namespace: r.namespace(t.scope), Tokens: t.tokens}
	if r.snapshots() {
		c.Tokens = c.Tokens[:len(c.Tokens)-1] // the engine must have a token left to process
	}
	r.spooled.Lock()
	for _, h := range r.spool {
		if s := h.source(r.profile.Layout, c.Tokens); h.chain.Namespace == c.Namespace && s.tokens > best.tokens {
			best = s
		}
	}
	r.spooled.Unlock()
	if stored := storedSource(r.env.Store, r.profile.Layout, c); stored.tokens >= best.tokens {
		return stored
	}
	return best
}

// worthRestoring compares moving the whole prefix with computing the part that the engine lacks.
func (r *run) worthRestoring(tokens, have int) bool {
	const typicalSpeedup = 200
	gain := tokens - have
	if gain < minGain || tokens < trivialTokens {
		return false
	}
	if prefill, restore := r.prefillPace.of(gain), r.restorePace.of(tokens); prefill > 0 && restore > 0 {
		if restore >= prefill {
			r.restorePace.observe(tokens, restore/2) // or one slow restore would be the last to be measured
		}
		return restore < prefill
	}
	return gain*typicalSpeedup > tokens
}

// restoreIfBetter fills a slot from the best source, if that beats the have tokens in the engine's memory.
func (r *run) restoreIfBetter(ctx context.Context, t *turn, at, have int) (bool, error) {
	const attempts = 3
	var err error
	for range attempts {
		src := r.bestSource(t)
		if !r.worthRestoring(src.tokens, have) {
			return false, nil
		}
		started := time.Now()
		if err = r.restore(ctx, at, src, &holding{scope: t.scope, tokens: t.tokens[:src.tokens]}); err == nil {
			r.restorePace.observe(src.tokens, time.Since(started))
			t.reuse.Restored, t.reuse.Took = src.tokens, time.Since(started)
			return true, nil
		}
		if !sourceGone(err) {
			break
		}
	}
	return false, r.missUnlessGone(ctx, "restore a slot", err)
}

func (r *run) restore(ctx context.Context, at int, src source, content *holding) error {
	if src.tokens >= r.props.context {
		return errTooLong
	}
	file, err := r.newFile()
	if err != nil {
		return err
	}
	// Freeing a large file's pages takes a while, and happens at the last close.
	defer func() { r.workers.Go(func() { file.Close() }) }()
	defer os.Remove(file.Name())
	if err := src.write(ctx, file); err != nil {
		return err
	}
	if info, err := file.Stat(); err == nil {
		r.env.Store.HandedOver(info.Size())
	}
	ctx, cancel := detached(ctx)
	defer cancel()
	if err := r.dropCheckpoints(ctx, at, content.tokens); err != nil {
		return err
	}
	r.slots[at].held = nil
	if err = r.load(ctx, at, file, src.tokens); refused(err) && r.eraseOthers(ctx, at) {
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
	content.restored = true
	r.slots[at].held, r.slots[at].used = content, time.Now()
	return nil
}

var errTooLong = errors.New("the prefix does not fit the engine's context")

func (r *run) load(ctx context.Context, at int, file *os.File, tokens int) error {
	reply, err := r.server.slotAction(ctx, at, "restore", filepath.Base(file.Name()))
	if got := int(reply.Get("n_restored").Int()); err == nil && got != tokens {
		return fmt.Errorf("the engine restored %d of %d tokens", got, tokens)
	}
	return err
}

func (r *run) eraseOthers(ctx context.Context, keep int) (freed bool) {
	for _, i := range slices.DeleteFunc(r.idleSlots(), func(i int) bool { return i == keep || r.slots[i].turn != nil }) {
		erased, _ := r.erase(ctx, i) // a failure frees nothing
		freed = freed || erased > 0
	}
	return freed
}

// dropCheckpoints guards against builds whose restore keeps the checkpoints of the
// slot's previous prompt, and may later roll the new one back to them. Only a task removes them.
func (r *run) dropCheckpoints(ctx context.Context, at int, tokens []int32) error {
	if !r.snapshots() || r.slots[at].used.IsZero() && r.fresh {
		return nil
	}
	if _, err := r.server.prefill(ctx, at, tokens[:1], false); err != nil {
		return err
	}
	return r.ownTask(ctx, at)
}
