package llamacpp

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"

	"rekindle/backend/internal/memfile"
	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

// source is somewhere that a prefix of a prompt can be restored from.
type source struct {
	tokens int
	bytes  int64 // about the size of its file
	write  func(ctx context.Context, file *os.File) error
	whole  bool
	// rows is how much of the prompt has been seen before, also beyond the last snapshot.
	rows int
}

// bestSource looks among the hand-overs too: each stays listed until the store has it.
func (r *run) bestSource(s scope, p prompt) (best source) {
	if !r.storing {
		return source{}
	}
	r.spooled.Lock()
	spool := slices.Clone(r.spool)
	r.spooled.Unlock()
	for _, f := range r.restoreForms {
		ns, usable := r.namespace(f, s), p
		if f.whole || f.stateful {
			usable = p.first(p.resumable())
		}
		found := storedSource(r.env.Store, f, ns, usable)
		for _, h := range spool {
			if h.chain.Namespace == ns && h.form.whole == f.whole {
				found = found.or(h.source(usable), 0)
			}
		}
		// The forms come best first: a few more tokens are not worth the draft's KV.
		best = best.or(found, min(best.tokens, snapshots.MinGap))
	}
	return best
}

// or returns other if that is longer by more than margin.
func (s source) or(other source, margin int) source {
	rows := max(s.rows, other.rows)
	if other.tokens > s.tokens+margin {
		s = other
	}
	s.rows = rows
	return s
}

func (h *handover) source(p prompt) source {
	shared := p.whole(cache.SharedTokens(h.chain.Tokens, p.tokens))
	if h.form.whole {
		if shared < len(h.chain.Tokens) {
			return source{}
		}
		return source{tokens: shared, bytes: h.size, whole: true, write: func(_ context.Context, file *os.File) error {
			_, err := io.Copy(file, span{0, h.size}.in(h.r))
			return err
		}}
	}
	var last state
	for _, s := range h.states {
		if s.tokens <= shared {
			last = s
		}
	}
	if !h.form.stateful {
		last.tokens = shared
	}
	snapshot := func(w io.Writer) error {
		_, payload := last.payload(h.r)
		_, err := io.Copy(w, payload)
		return err
	}
	stateBytes, _ := last.payload(h.r)
	src := splitSource(h.form, p.first(last.tokens), shared, stateBytes)
	src.write = func(_ context.Context, file *os.File) error {
		memfile.Reserve(file, src.bytes)
		w, err := newSlotWriter(file, h.form, p.first(last.tokens), snapshot)
		for i := 0; err == nil && w.left > 0 && w.tokenBytes > 0; i++ {
			var payload []byte
			if payload, err = h.blockAt(i); err == nil {
				err = w.add(payload, int(int64(len(payload))/w.tokenBytes))
			}
		}
		if err != nil {
			return err
		}
		return w.finish()
	}
	return src
}

func storedSource(store *cache.Store, f form, ns cache.Namespace, p prompt) source {
	c := cache.Chain{Namespace: ns, Tokens: p.tokens}
	if f.whole {
		m := store.MatchSnapshot(c)
		return source{tokens: m.Tokens, bytes: m.Bytes(), whole: true, write: func(ctx context.Context, file *os.File) error {
			memfile.Reserve(file, m.Bytes())
			return store.LoadSnapshot(ctx, m, file)
		}}
	}
	var rows, snapshot cache.Match
	if f.tokenBytes() > 0 {
		rows = store.Match(c)
		c.Tokens = c.Tokens[:p.whole(rows.Tokens)]
	}
	if f.stateful {
		snapshot = snapshots.Find(store, c)
		c.Tokens = c.Tokens[:snapshot.Tokens]
	}
	needed := rows.First((len(c.Tokens) + cache.DefaultBlockTokens - 1) / cache.DefaultBlockTokens)
	src := splitSource(f, p.first(len(c.Tokens)), rows.Tokens, snapshot.Bytes())
	src.write = func(ctx context.Context, file *os.File) error {
		stop := store.ReadAhead(ctx, needed) // gigabytes take a while to allocate, and a cold disk need not wait for that
		huge := memfile.Reserve(file, src.bytes)
		stop()
		w, err := newSlotWriter(file, f, p.first(src.tokens), func(w io.Writer) error { return store.LoadSnapshot(ctx, snapshot, w) })
		if err == nil {
			err = loadRows(ctx, store, needed, w, huge)
		}
		if err != nil {
			return err
		}
		return w.finish()
	}
	return src
}

// loadRows reads blocks straight into a file of huge pages. Small pages cost more to map than to write.
func loadRows(ctx context.Context, store *cache.Store, m cache.Match, w *slotWriter, huge bool) error {
	if !huge {
		_, err := store.Load(ctx, m, func(i int, payload []byte) error { return w.add(payload, m.Blocks[i].Tokens) })
		return err
	}
	unmap, err := w.mapFile()
	if err != nil {
		return err
	}
	defer unmap()
	_, err = store.LoadInto(ctx, m, func(i int) ([][]byte, error) { return w.place(m.Blocks[i].Tokens), nil })
	return err
}

// splitSource is a source of rows and a state, all but for its write.
func splitSource(f form, p prompt, rows int, stateBytes int64) source {
	if f.checkpointWindow > 0 {
		stateBytes *= 2
	}
	return source{tokens: len(p.tokens), rows: rows, bytes: int64(len(p.tokens))*f.tokenBytes() + stateBytes}
}

// sourceGone reports whether looking again may find a shorter or newer source.
func sourceGone(err error) bool {
	return cache.AlreadyCounted(err) || errors.Is(err, os.ErrClosed) || errors.Is(err, errOtherWindow)
}
