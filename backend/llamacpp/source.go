package llamacpp

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"

	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

// source is somewhere that a prefix of a prompt can be restored from.
type source struct {
	tokens int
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
		return source{tokens: shared, whole: true, write: func(_ context.Context, file *os.File) error {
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
	snapshot := func(_ context.Context, w io.Writer) error {
		_, payload := last.payload(h.r)
		_, err := io.Copy(w, payload)
		return err
	}
	return splitSource(h.form, p.first(last.tokens), shared, snapshot, func(_ context.Context, w *slotWriter) error {
		for i := 0; w.left > 0; i++ {
			payload, err := h.blockAt(i)
			if err == nil {
				err = w.add(payload, int(int64(len(payload))/w.tokenBytes))
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func storedSource(store *cache.Store, f form, ns cache.Namespace, p prompt) source {
	c := cache.Chain{Namespace: ns, Tokens: p.tokens}
	if f.whole {
		m := store.MatchSnapshot(c)
		return source{tokens: m.Tokens, whole: true, write: func(ctx context.Context, file *os.File) error { return store.LoadSnapshot(ctx, m, file) }}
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
	return splitSource(f, p.first(len(c.Tokens)), rows.Tokens,
		func(ctx context.Context, w io.Writer) error { return store.LoadSnapshot(ctx, snapshot, w) },
		func(ctx context.Context, w *slotWriter) error {
			_, err := store.Load(ctx, needed, func(i int, payload []byte) error { return w.add(payload, needed.Blocks[i].Tokens) })
			return err
		})
}

func splitSource(f form, p prompt, rows int, snapshot func(context.Context, io.Writer) error, blocks func(context.Context, *slotWriter) error) source {
	return source{tokens: len(p.tokens), rows: rows, write: func(ctx context.Context, file *os.File) error {
		reserve(file, int64(len(p.tokens))*f.tokenBytes())
		w, err := newSlotWriter(file, f, p, func(to io.Writer) error { return snapshot(ctx, to) })
		if err == nil && f.tokenBytes() > 0 {
			err = blocks(ctx, w)
		}
		if err != nil {
			return err
		}
		return w.finish()
	}}
}

// sourceGone reports whether looking again may find a shorter or newer source.
func sourceGone(err error) bool {
	return cache.AlreadyCounted(err) || errors.Is(err, os.ErrClosed) || errors.Is(err, errOtherWindow)
}
