package llamacpp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"rekindle/cache"
)

// handover is a slot that the engine has copied out. Its file has no name any
// more, so no crash leaves it behind.
type handover struct {
	*slotFile
	file  *os.File
	chain cache.Chain // what is to be stored of it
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
	return os.CreateTemp(r.slotDir, r.filePrefix()+"*.slot")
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
	return &handover{slotFile: parsed, file: file}, err
}

// commit puts the hand-over's chain into a store: as blocks if rows, else whole.
func (h *handover) commit(ctx context.Context, store *cache.Store, rows bool) error {
	if !rows {
		return store.SaveSnapshot(ctx, h.chain, h.size, io.NewSectionReader(h.file, 0, h.size))
	}
	return store.Save(ctx, h.chain, h.blockAt)
}

func (h *handover) blockAt(index int) ([]byte, error) {
	from := index * cache.DefaultBlockTokens
	return h.block(from, min(from+cache.DefaultBlockTokens, len(h.chain.Tokens)))
}

// source is somewhere that a prefix of a prompt can be restored from.
type source struct {
	tokens int
	write  func(ctx context.Context, file *os.File) error
}

func (h *handover) source(l *layout, tokens []int32) source {
	shared := cache.SharedTokens(h.chain.Tokens, tokens)
	if l == nil {
		if shared < len(h.chain.Tokens) {
			return source{}
		}
		return source{shared, func(_ context.Context, file *os.File) error {
			_, err := io.Copy(file, io.NewSectionReader(h.file, 0, h.size))
			return err
		}}
	}
	return rowSource(l, tokens[:shared], func(_ context.Context, w *slotWriter) error {
		for i := 0; w.left > 0; i++ {
			payload, err := h.blockAt(i)
			if err == nil {
				err = w.add(payload, int(int64(len(payload))/l.tokenBytes()))
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func storedSource(store *cache.Store, l *layout, c cache.Chain) source {
	if l == nil {
		m := store.MatchSnapshot(c)
		return source{m.Tokens, func(ctx context.Context, file *os.File) error { return store.LoadSnapshot(ctx, m, file) }}
	}
	m := store.Match(c)
	return rowSource(l, c.Tokens[:m.Tokens], func(ctx context.Context, w *slotWriter) error {
		_, err := store.Load(ctx, m, func(i int, payload []byte) error { return w.add(payload, m.Blocks[i].Tokens) })
		return err
	})
}

func rowSource(l *layout, tokens []int32, fill func(context.Context, *slotWriter) error) source {
	return source{len(tokens), func(ctx context.Context, file *os.File) error {
		reserve(file, int64(len(tokens))*l.tokenBytes())
		w, err := newSlotWriter(file, l, tokens)
		if err == nil {
			err = fill(ctx, w)
		}
		if err != nil {
			return err
		}
		return w.finish()
	}}
}

// sourceGone reports whether looking again may find a shorter or newer source.
func sourceGone(err error) bool { return cache.Counted(err) || errors.Is(err, os.ErrClosed) }
