package llamacpp

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"rekindle/cache"
)

// handover is a slot that the engine has copied out. Its file has no name any
// more, so no crash leaves it behind.
type handover struct {
	*slotFile
	file     *os.File
	inMemory bool

	// What is to be stored of it, and how.
	form   form
	chain  cache.Chain
	states []state // in order
}

func (h *handover) close() { h.file.Close() }

func (r *run) copySlot(ctx context.Context, at int) (*handover, error) {
	return r.copyTokens(ctx, at, r.tokensIn(at))
}

// copyTokens copies a slot out that holds about so many tokens: to memory, or to a file if the engine fails at that.
func (r *run) copyTokens(ctx context.Context, at, tokens int) (*handover, error) {
	file, err := r.newFile(r.expectedSize(at, tokens), true, nil)
	if err != nil {
		return nil, err
	}
	t := &r.transfers
	h, err := r.copyTo(ctx, at, file)
	if !file.inMemory || !refused(err) && !errors.Is(err, errNotWritten) {
		t.linksWork = t.linksWork || file.inMemory && err == nil
		return h, err
	}
	cause := err
	if file, err = r.newFile(0, false, nil); err == nil {
		h, err = r.copyTo(ctx, at, file)
	}
	if err != nil {
		return nil, err
	}
	if !t.linksWork {
		t.noLinks, cause = errCannotFollow, errCannotFollow
	}
	r.noteNotInMemory(cause)
	return h, nil
}

var errNotWritten = errors.New("the slot was not handed over")

// copyTo takes the file over, also if it fails.
func (r *run) copyTo(ctx context.Context, at int, file transferFile) (_ *handover, err error) {
	defer func() {
		file.unlink()
		if err != nil {
			file.Close()
		}
	}()
	// A cancelled call would leave the engine to create the file again, later.
	ctx, cancel := detached(ctx)
	defer cancel()
	reply, err := r.server.slotAction(ctx, at, "save", file.name)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if wrote := reply.Get("n_written").Int(); wrote == 0 || wrote != info.Size() {
		return nil, fmt.Errorf("%w: the engine wrote %d bytes, and %d arrived in %s", errNotWritten, wrote, info.Size(), r.slotDir)
	}
	r.env.Store.HandedOver(info.Size())
	parsed, err := parseSlotFile(file.File, info.Size())
	if err != nil {
		return nil, err
	}
	parsed.keyMedia(r.projector)
	r.profile.Sizes = sizesOf(parsed)
	return &handover{slotFile: parsed, file: file.File, inMemory: file.inMemory}, nil
}

// storeAs sets what is to be stored: the first tokens, and every state among them that a slot can be rebuilt from.
func (h *handover) storeAs(f form, c cache.Chain, checkpoints bool) {
	h.form, h.chain, h.states = f, c, nil
	if !f.stateful {
		return
	}
	if checkpoints {
		h.states = slices.Clone(h.checkpoints)
	}
	h.states = slices.DeleteFunc(append(h.states, h.live()), func(s state) bool {
		return s.tokens > len(c.Tokens) || c.Tokens[s.tokens-1] < 0 || f.withDraft && h.draft.state.size > 0 && s.draft.size == 0
	})
	slices.SortStableFunc(h.states, func(a, b state) int { return a.tokens - b.tokens })
	for i := range h.states {
		if !f.withDraft {
			h.states[i].draft, h.states[i].speculator = span{}, span{}
		}
	}
}

func (h *handover) upTo(tokens int) cache.Chain {
	return cache.Chain{Namespace: h.chain.Namespace, Tokens: h.chain.Tokens[:tokens]}
}

// blockAt returns a block's payload: the target's rows, and then the draft's.
func (h *handover) blockAt(index int) (payload []byte, err error) {
	from := index * cache.DefaultBlockTokens
	to := min(from+cache.DefaultBlockTokens, len(h.chain.Tokens))
	payload = make([]byte, 0, int64(to-from)*h.form.tokenBytes())
	if h.form.rows != nil {
		payload, err = h.target.rows.appendBlock(payload, from, to)
	}
	if h.form.draft != nil && err == nil {
		payload, err = h.draft.rows.appendBlock(payload, from, to)
	}
	return payload, err
}
