package plugin

import (
	"errors"
	"time"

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
	match := req.adapter.findRows(chain)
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

// errCutShort ends a connection where the plugin expects no frame.
var errCutShort = errors.New("the load was cut short")

// cutShort counts the failure of a load, unless it was only the connection's.
func (c *session) cutShort(err, connErr error) error {
	if connErr == nil && !cache.AlreadyCounted(err) {
		c.server.store.Failed("load blocks", err)
	}
	return errCutShort
}

// loadInBulk sends the blocks as one run of bytes, which the plugin reads in pieces as large as it likes.
// Each is still verified before it goes, so a damaged one can only break the run off.
func (c *session) loadInBulk(req *request, chain cache.Chain, call message) error {
	if req == nil {
		return errors.New("the store has no such blocks")
	}
	match := req.adapter.findRows(chain)
	if match.Tokens != len(chain.Tokens) {
		return errors.New("the store has no such blocks")
	}
	match = match.From(call.First)
	began := time.Now()
	sent, err := c.loadThroughRing(match, call)
	if !sent && err == nil {
		err = c.sendAsOnePart(match)
	}
	if err != nil {
		return err
	}
	req.noteLoad(match.Tokens-call.First*chain.BlockTokens, 0, began)
	return c.send(end, nil)
}

func (c *session) sendAsOnePart(match cache.Match) error {
	sendErr := beginFrame(c.stream, message{Op: "part"}, match.Bytes(), nil)
	if sendErr != nil {
		return sendErr
	}
	_, err := c.server.store.Load(c.server.ctx, match, func(_ int, payload []byte) error {
		_, sendErr = c.Write(payload)
		return sendErr
	})
	if err != nil {
		return c.cutShort(err, sendErr)
	}
	return nil
}

func (c *session) loadSnapshot(req *request, chain cache.Chain, call message) error {
	var match cache.Match
	if req != nil {
		match = req.adapter.findSnapshot(chain)
	}
	if req == nil || match.Tokens != len(chain.Tokens) {
		return errors.New("the store has no such snapshot")
	}
	began := time.Now()
	sent, err := c.loadThroughRing(match, call)
	if !sent && err == nil {
		err = c.server.store.LoadSnapshot(c.server.ctx, match, partWriter{c.stream})
	}
	if err != nil {
		return err
	}
	req.noteLoad(0, match.Tokens, began)
	return c.send(end, nil)
}
