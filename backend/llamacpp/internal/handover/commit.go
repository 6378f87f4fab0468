package handover

import (
	"context"
	"slices"

	"rekindle/backend/internal/snapshots"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/cache"
)

// unthinned snapshots reach as far back as the engine's 32 checkpoints, of which at least one in four is too close to another to be stored.
const unthinned = 24

// Hints say what a request knows about the states in its slot.
type Hints struct {
	RequestID string
	Lasting   []int   // the places that other conversations are likely to start from
	Obsolete  []int32 // an earlier reply of this conversation, with its prompt, that the client did not send back
}

// Keep adds a copy to the tier, which takes it over. With hints, it also queues its Parts for the store, and calls done when that is over.
func (f *Folder) Keep(c *Copy, hints *Hints, done func()) {
	if hints == nil {
		f.Tier.Add(c, false)
		done()
		return
	}
	queued := c.Size
	if c.InMemory {
		queued = 0 // memoryLimit bounds these already
	}
	committed := func() {
		f.Tier.Committed(c)
		done()
	}
	f.Tier.Add(c, true)
	if !f.Store.Enqueue(queued, func(ctx context.Context) error {
		defer committed()
		return c.Commit(ctx, f.Store, *hints)
	}) {
		committed()
	}
}

func (c *Copy) upTo(tokens int) cache.Chain {
	return cache.Chain{Namespace: c.Namespace, Tokens: c.Tokens[:tokens]}
}

// Commit puts the copy's Parts into a store.
func (c *Copy) Commit(ctx context.Context, store cache.KV, hints Hints) error {
	ctx, form := cache.ForRequest(ctx, hints.RequestID), c.Parts.Form
	if form.Whole {
		return store.SaveSnapshot(ctx, c.upTo(c.Parts.Tokens), c.Size, c.Reader())
	}
	if form.Stateful {
		if err := c.commitStates(ctx, store, hints); err != nil {
			return err
		}
	}
	if form.TokenBytes() == 0 {
		return nil
	}
	return store.Save(ctx, c.upTo(c.Parts.Tokens), c.Parts.Block)
}

// commitStates stores every state that has no stored one shortly before it. So whatever
// the engine could resume from, the store can too, to within a block.
func (c *Copy) commitStates(ctx context.Context, store cache.KV, hints Hints) error {
	if err := snapshots.Discard(ctx, store, cache.Chain{Namespace: c.Namespace, Tokens: hints.Obsolete}); err != nil {
		return err
	}
	wanted := slices.Clone(hints.Lasting)
	for _, tokens := range c.Parts.Snapshots() {
		places := len(wanted)
		wanted = slices.DeleteFunc(wanted, func(at int) bool { return at-placement.NearTokens < tokens && tokens <= at })
		lasting, chain := len(wanted) < places, c.upTo(tokens)
		gap := min(max(tokens/snapshots.MinGap, placement.NearTokens), snapshots.MinGap)
		if tokens < placement.TrivialTokens || !lasting && tokens-snapshots.Find(store, chain).Local().Tokens < gap {
			continue
		}
		size, payload := c.Parts.Snapshot(tokens)
		if err := snapshots.Save(ctx, store, chain, lasting, size, payload); err != nil {
			return err
		}
	}
	return snapshots.ThinAllBut(ctx, store, c.upTo(c.Parts.Tokens), unthinned)
}
