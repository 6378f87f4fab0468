package plugin

import (
	"context"
	"errors"
	"io"
	"math"

	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

func (c *session) save(req *request, chain cache.Chain, call message) error {
	if req == nil || req.ticket.NoStore {
		return errors.Join(c.send(message{Op: "want"}, nil), c.send(end, nil))
	}
	defer req.holdForSave()()
	req.remember(chain)
	ctx := cache.ForRequest(c.server.ctx, req.id)
	save := c.saveBlocks
	if call.Op == "save_snapshot" {
		save = func(ctx context.Context, chain cache.Chain) (error, error) {
			return c.saveSnapshot(ctx, chain, !call.Transient)
		}
	}
	whole := len(chain.Tokens)
	if call.Behind {
		if twice := c.server.repeats.seenTwice(chain); twice < whole {
			if chain.Tokens = chain.Tokens[:twice]; call.Op == "save_snapshot" {
				chain.Tokens = nil // it holds at its own position only
			}
		}
	}
	storeErr, streamErr := save(ctx, chain)
	if streamErr != nil {
		c.server.store.Failed("receive from a plugin", streamErr)
		return streamErr
	}
	if storeErr != nil {
		c.server.store.Failed("save", storeErr)
	}
	if storeErr != nil || len(chain.Tokens) < whole {
		c.server.store.CountDrop()
	}
	return c.send(end, nil)
}

// saveBlocks asks for all the missing blocks at once, so that they stream with no round trips.
// It asks only when the store wants the first, so that a save that is dropped copies nothing.
func (c *session) saveBlocks(ctx context.Context, chain cache.Chain) (storeErr, streamErr error) {
	store := c.server.store
	total := (len(chain.Tokens) + chain.BlockTokens - 1) / chain.BlockTokens
	asked, next := false, total
	wantFrom := func(first int) {
		if !asked {
			asked, next = true, first
			streamErr = c.send(message{Op: "want", First: first, Count: total - first}, nil)
		}
	}
	if store.Match(chain).Local().Tokens == len(chain.Tokens) {
		wantFrom(total) // the engine need not hold its memory while the chain is marked as used
	}
	storeErr = store.Save(ctx, chain, func(i int) (payload []byte, err error) {
		if wantFrom(i); i != next {
			return nil, errors.New("the chain was evicted during its save")
		}
		if next++; streamErr == nil {
			payload, streamErr = c.receiveBlock()
			c.server.sizes.note(chain, modelSize{token: int64(len(payload) / chain.BlockTokens)})
		}
		return payload, streamErr
	}, cache.DropIfBusy)
	for wantFrom(total); next < total && streamErr == nil; next++ {
		streamErr = c.skipBlock() // the store has no room for it
	}
	return storeErr, streamErr
}

func (c *session) receiveBlock() ([]byte, error) {
	size, err := c.expect("block", cache.MaxBlockBytes)
	if err != nil {
		return nil, err
	}
	payload := make([]byte, size)
	_, err = io.ReadFull(c, payload)
	return payload, err
}

func (c *session) skipBlock() error {
	size, err := c.expect("block", cache.MaxBlockBytes)
	if err == nil {
		_, err = io.CopyN(io.Discard, c, size)
	}
	return err
}

func (c *session) saveSnapshot(ctx context.Context, chain cache.Chain, lasting bool) (storeErr, streamErr error) {
	store := c.server.store
	if snapshots.Find(store, chain).Local().Tokens == len(chain.Tokens) {
		return nil, c.send(message{Op: "want"}, nil)
	}
	if err := c.send(message{Op: "want", Count: 1}, nil); err != nil {
		return nil, err
	}
	size, err := c.expect("part", math.MaxInt64)
	if err != nil {
		return nil, err
	}
	c.server.sizes.note(chain, modelSize{state: size})
	body := &io.LimitedReader{R: c, N: size}
	storeErr = snapshots.Save(ctx, store, chain, lasting, size, body, cache.DropIfBusy)
	if storeErr == nil {
		store.Enqueue(0, func(ctx context.Context) error { return snapshots.Thin(ctx, store, chain) })
	}
	_, streamErr = io.CopyN(io.Discard, body, body.N)
	return storeErr, streamErr
}
