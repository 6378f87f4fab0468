package plugin

import (
	"errors"
	"fmt"
	"io"
	"math"
	"time"

	"rekindle/cache"
)

// session is one connection of a plugin. It carries one call at a time.
type session struct {
	*stream
	server *server
	boot   string
}

var end = message{Op: "end"}

// answer serves one call. An error ends the connection; a miss is no error.
func (c *session) answer() error {
	call, size, err := readHeader(c)
	if err != nil {
		return err
	}
	tokens, err := readTokens(c, size)
	if err != nil {
		return err
	}
	t, chain := c.hear(call, tokens)
	switch call.Op {
	case "announce", "report", "done":
		return c.send(end, nil)
	case "match":
		return c.send(message{Op: "end", Tokens: c.match(t, chain, call)}, nil)
	case "load":
		return c.load(t, chain, call.First)
	case "load_snapshot":
		return c.loadSnapshot(t, chain)
	case "save", "save_snapshot":
		return c.save(t, chain, call)
	}
	return fmt.Errorf("unknown op %.20q", call.Op)
}

// hear records what a call says. It returns the call's turn, if the store is to serve it, and its chain.
func (c *session) hear(call message, tokens []int32) (*turn, cache.Chain) {
	s := c.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if call.Op == "announce" && call.Plugin != nil {
		call.Plugin.Boot, call.Plugin.Backend = c.boot, canonical(call.Plugin.Backend)
		s.plugins[c] = call.Plugin
	}
	t := s.turns[call.ID]
	if t == nil {
		return nil, cache.Chain{}
	}
	t.boot, t.adapter.boot, t.heard = c.boot, c.boot, time.Now()
	t.record(call)
	if !t.adapter.env.Persist || call.Fingerprint == "" || call.BlockTokens == 0 {
		return nil, cache.Chain{}
	}
	space := t.space
	space.Fingerprint = call.Fingerprint
	if p := t.adapter.plugin(); p != nil {
		space.Label = p.Model
	}
	return t, cache.Chain{Namespace: space, BlockTokens: call.BlockTokens, Tokens: tokens}
}

// match returns how many of the chain's tokens every rank can restore, or 0 if that gains nothing.
func (c *session) match(t *turn, chain cache.Chain, call message) int {
	if t == nil {
		return 0
	}
	s := c.server
	if call.Begin && t.ticket.Errand == "" {
		s.repeats.note(chain)
		s.mu.Lock()
		t.reuse.Restored += t.adapter.prewarmed.claim(chain, call.Have)
		s.mu.Unlock()
	}
	for _, fingerprint := range append(call.Ranks, call.Fingerprint) {
		chain.Namespace.Fingerprint = fingerprint
		if call.Blocks && len(chain.Tokens) > call.Have {
			chain.Tokens = chain.Tokens[:s.store.Match(chain).Tokens]
		}
		if call.Snapshot && len(chain.Tokens) > call.Have {
			chain.Tokens = chain.Tokens[:s.store.MatchSnapshot(chain).Tokens]
		}
	}
	// A few tokens, such as a template's opening, cost less to compute than their block does to read.
	if len(chain.Tokens)-call.Have < min(call.BlockTokens, minGainTokens) {
		return 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !t.forced && !t.adapter.rates.favourLoading() {
		return 0
	}
	return len(chain.Tokens)
}

func (c *session) load(t *turn, chain cache.Chain, first int) error {
	if t == nil {
		return c.send(end, nil)
	}
	store := c.server.store
	match := store.Match(chain)
	var sendErr error
	began, tokens := time.Now(), 0
	_, err := store.Load(c.server.ctx, match.From(first), func(i int, payload []byte) error {
		tokens += match.Blocks[i].Used
		sendErr = c.send(message{Op: "block", Tokens: match.Blocks[i].Tokens, Used: match.Blocks[i].Used}, payload)
		return sendErr
	})
	if sendErr != nil {
		return sendErr
	}
	if err != nil && !cache.Counted(err) {
		store.Failed("load blocks", err)
	}
	c.noteLoad(t, tokens, began)
	return c.send(end, nil)
}

// noteLoad times the transfer here. The plugin's own figure includes the model
// steps that pass before its engine hears of the load, which are other requests' prefill.
func (c *session) noteLoad(t *turn, tokens int, began time.Time) {
	seconds := time.Since(began).Seconds()
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	t.adapter.rates.load.add(tokens, seconds)
}

func (c *session) loadSnapshot(t *turn, chain cache.Chain) error {
	store := c.server.store
	match := store.MatchSnapshot(chain)
	if t == nil || match.Tokens != len(chain.Tokens) {
		return errors.New("the store has no such snapshot")
	}
	began := time.Now()
	if err := store.LoadSnapshot(c.server.ctx, match, partWriter{c.stream}); err != nil {
		return err
	}
	c.noteLoad(t, match.Tokens, began)
	return c.send(end, nil)
}

func (c *session) save(t *turn, chain cache.Chain, call message) error {
	if t == nil || t.ticket.NoStore {
		return errors.Join(c.send(message{Op: "want"}, nil), c.send(end, nil))
	}
	defer t.holdForSave()()
	save := c.saveBlocks
	if call.Op == "save_snapshot" {
		save = c.saveSnapshot
	}
	whole := len(chain.Tokens)
	if call.Behind {
		if twice := c.server.repeats.seenTwice(chain); twice < whole {
			if chain.Tokens = chain.Tokens[:twice]; call.Op == "save_snapshot" {
				chain.Tokens = nil // it holds at its own position only
			}
		}
	}
	storeErr, streamErr := save(chain)
	if streamErr != nil {
		c.server.store.Failed("receive from a plugin", streamErr)
		return streamErr
	}
	if storeErr != nil {
		c.server.store.Failed("save", storeErr)
	}
	if storeErr != nil || len(chain.Tokens) < whole {
		c.server.store.Dropped()
	}
	return c.send(end, nil)
}

// saveBlocks asks for all the missing blocks at once, so that they stream with no round trips.
// It asks only when the store wants the first, so that a save that is dropped copies nothing.
func (c *session) saveBlocks(chain cache.Chain) (storeErr, streamErr error) {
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
	storeErr = store.Save(c.server.ctx, chain, func(i int) (payload []byte, err error) {
		if wantFrom(i); i != next {
			return nil, errors.New("the chain was evicted during its save")
		}
		if next++; streamErr == nil {
			payload, streamErr = c.receiveBlock()
		}
		return payload, streamErr
	}, cache.Hurried)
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

func (c *session) saveSnapshot(chain cache.Chain) (storeErr, streamErr error) {
	store := c.server.store
	if store.MatchSnapshot(chain).Local().Tokens == len(chain.Tokens) {
		return nil, c.send(message{Op: "want"}, nil)
	}
	if err := c.send(message{Op: "want", Count: 1}, nil); err != nil {
		return nil, err
	}
	size, err := c.expect("part", math.MaxInt64)
	if err != nil {
		return nil, err
	}
	body := &io.LimitedReader{R: c, N: size}
	storeErr = store.SaveSnapshot(c.server.ctx, chain, size, body, cache.Hurried)
	_, streamErr = io.CopyN(io.Discard, body, body.N)
	return storeErr, streamErr
}
