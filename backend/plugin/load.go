package plugin

import (
	"errors"
	"time"

	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

// loads sums up what one request has had loaded. Its rows and its snapshot stand for the same tokens.
type loads struct {
	rowTokens, snapshotTokens int
	took                      time.Duration
}

// noteLoad times a transfer here. The plugin's own figure includes the model steps
// that pass before its engine hears of the load, which are other requests' prefill.
func (req *request) noteLoad(rowTokens, snapshotTokens int, began time.Time) {
	s := req.adapter.server
	s.mu.Lock()
	defer s.mu.Unlock()
	req.loads.rowTokens += rowTokens
	req.loads.snapshotTokens += snapshotTokens
	req.loads.took += time.Since(began)
}

func (c *session) load(req *request, chain cache.Chain, first int) error {
	if req == nil {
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
	if err != nil && !cache.AlreadyCounted(err) {
		store.Failed("load blocks", err)
	}
	req.noteLoad(tokens, 0, began)
	return c.send(end, nil)
}

// errCutShort ends a connection within a frame's body.
var errCutShort = errors.New("the frame was cut short")

// loadInBulk sends the blocks as the body of one frame, which the plugin reads in pieces as large as it likes.
// Each is still verified before it goes, so a damaged one can only break the frame off.
func (c *session) loadInBulk(req *request, chain cache.Chain, first int) error {
	store := c.server.store
	if req == nil {
		return errors.New("the store has no such blocks")
	}
	match := store.Match(chain)
	if match.Tokens != len(chain.Tokens) {
		return errors.New("the store has no such blocks")
	}
	match = match.From(first)
	began := time.Now()
	sendErr := beginFrame(c.stream, message{Op: "part"}, match.Bytes(), nil)
	if sendErr != nil {
		return sendErr
	}
	_, err := store.Load(c.server.ctx, match, func(_ int, payload []byte) error {
		_, sendErr = c.Write(payload)
		return sendErr
	})
	if err != nil {
		if sendErr == nil && !cache.AlreadyCounted(err) {
			store.Failed("load blocks", err)
		}
		return errCutShort
	}
	req.noteLoad(match.Tokens-first*chain.BlockTokens, 0, began)
	return c.send(end, nil)
}

func (c *session) loadSnapshot(req *request, chain cache.Chain) error {
	store := c.server.store
	match := snapshots.Find(store, chain)
	if req == nil || match.Tokens != len(chain.Tokens) {
		return errors.New("the store has no such snapshot")
	}
	began := time.Now()
	if err := store.LoadSnapshot(c.server.ctx, match, partWriter{c.stream}); err != nil {
		return err
	}
	req.noteLoad(0, match.Tokens, began)
	return c.send(end, nil)
}
