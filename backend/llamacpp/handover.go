package llamacpp

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"rekindle/cache"
	"rekindle/internal/portable"
)

// handover is a slot that the engine has copied out. Its file has no name any
// more, so no crash leaves it behind.
type handover struct {
	*slotFile
	file *os.File

	// What is to be stored of it, and how.
	form   form
	chain  cache.Chain
	states []state // in order
}

func (h *handover) close() { h.file.Close() }

// filePrefix tells this backend's files from those of others that share the directory.
func (r *run) filePrefix() string {
	return "rekindle-" + digest(r.env.Client.Base(), r.server.model)[:8] + "-"
}

// newFile is made here and not by the engine, so that its mode is 0600.
func (r *run) newFile() (*os.File, error) {
	if err := os.MkdirAll(r.slotDir, 0o700); err != nil {
		return nil, err
	}
	return portable.CreateTemp(r.slotDir, r.filePrefix()+"*.slot")
}

func (r *run) copySlot(ctx context.Context, at int) (_ *handover, err error) {
	file, err := r.newFile()
	if err != nil {
		return nil, err
	}
	defer os.Remove(file.Name())
	defer func() {
		if err != nil {
			file.Close()
		}
	}()
	// A cancelled call would leave the engine to create the file again, later.
	ctx, cancel := detached(ctx)
	defer cancel()
	reply, err := r.server.slotAction(ctx, at, "save", filepath.Base(file.Name()))
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if wrote := reply.Get("n_written").Int(); wrote == 0 || wrote != info.Size() {
		return nil, fmt.Errorf("the engine wrote %d bytes, and %d arrived in %s", wrote, info.Size(), r.slotDir)
	}
	r.env.Store.HandedOver(info.Size())
	parsed, err := parseSlotFile(file, info.Size())
	if err != nil {
		return nil, err
	}
	parsed.keyMedia(r.projector)
	return &handover{slotFile: parsed, file: file}, nil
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
