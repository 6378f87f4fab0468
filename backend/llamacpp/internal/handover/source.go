package handover

import (
	"context"
	"errors"
	"io"
	"os"

	"rekindle/backend/internal/memfile"
	"rekindle/backend/internal/snapshots"
	"rekindle/backend/llamacpp/internal/prompt"
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/cache"
)

// Source is somewhere that a slot with a prefix of a prompt can be built from.
type Source struct {
	Tokens int
	Bytes  int64 // about the size of its file
	Write  func(ctx context.Context, file *os.File) error
	Whole  bool  // it is a file that was stored as it is
	Copy   *Copy // the hand-over that it lies in; nil for the store
	// Seen is how much of the prompt has rows somewhere, also beyond the last snapshot.
	Seen int
}

// ErrGone means that a copy has left the tier since it was found.
var ErrGone = errors.New("the copy is no longer in memory")

// Best finds the longest prefix of p, in the tier or the store. It may read the disk and the bucket.
func (f *Folder) Best(forms []slotfile.Form, namespace func(slotfile.Form) cache.Namespace, p prompt.Prompt) (best Source) {
	copies := f.Tier.list() // first, since a copy leaves the tier only once the store has it
	for _, form := range forms {
		ns, usable := namespace(form), p
		if form.Whole || form.Stateful {
			usable = p.First(p.Resumable())
		}
		var found Source
		for _, c := range copies {
			if c.Parts != nil && c.Namespace == ns && c.Parts.Form.Whole == form.Whole {
				found = found.or(c.Source(usable), 0)
			}
		}
		found = found.or(Stored(f.Store, form, ns, usable), 0)
		// The forms come best first: a few more tokens are not worth the draft's KV.
		best = best.or(found, min(best.Tokens, snapshots.MinGap))
	}
	return best
}

// or returns other if that is longer by more than margin.
func (s Source) or(other Source, margin int) Source {
	seen := max(s.Seen, other.Seen)
	if other.Tokens > s.Tokens+margin {
		s = other
	}
	s.Seen = seen
	return s
}

// Source is the longest prefix of p in the copy's Parts.
func (c *Copy) Source(p prompt.Prompt) Source {
	shared := p.Whole(cache.SharedTokens(c.Tokens[:c.Parts.Tokens], p.Tokens))
	tokens := c.Parts.Prefix(shared)
	return Source{Tokens: tokens, Bytes: c.Parts.Bytes(tokens), Whole: c.Parts.Form.Whole, Copy: c, Seen: shared, Write: func(_ context.Context, file *os.File) error {
		if !c.acquire() {
			return ErrGone
		}
		defer c.Release()
		return c.Parts.Write(file, tokens)
	}}
}

// Stored is the longest prefix of p that a store has in one form.
func Stored(store cache.KV, f slotfile.Form, ns cache.Namespace, p prompt.Prompt) Source {
	c := cache.Chain{Namespace: ns, Tokens: p.Tokens}
	if f.Whole {
		m := store.MatchSnapshot(c)
		return Source{Tokens: m.Tokens, Bytes: m.Bytes(), Whole: true, Write: func(ctx context.Context, file *os.File) error {
			memfile.Reserve(file, m.Bytes())
			return store.LoadSnapshot(ctx, m, file)
		}}
	}
	var rows, snapshot cache.Match
	if f.TokenBytes() > 0 {
		rows = store.Match(c)
		c.Tokens = c.Tokens[:p.Whole(rows.Tokens)]
	}
	if f.Stateful {
		snapshot = snapshots.Find(store, c)
		c.Tokens = c.Tokens[:snapshot.Tokens]
	}
	needed := rows.First((len(c.Tokens) + cache.DefaultBlockTokens - 1) / cache.DefaultBlockTokens)
	src := Source{Tokens: len(c.Tokens), Seen: rows.Tokens, Bytes: f.FileBytes(len(c.Tokens), snapshot.Bytes())}
	src.Write = func(ctx context.Context, file *os.File) error {
		stop := store.ReadAhead(ctx, needed) // gigabytes take a while to allocate, and a cold disk need not wait for that
		huge := memfile.Reserve(file, src.Bytes)
		stop()
		w, err := slotfile.NewWriter(file, f, p.First(src.Tokens), func(w io.Writer) error { return store.LoadSnapshot(ctx, snapshot, w) })
		if err == nil {
			err = loadRows(ctx, store, needed, w, huge)
		}
		if err != nil {
			return err
		}
		return w.Finish()
	}
	return src
}

// loadRows reads blocks straight into a file of huge pages. Small pages cost more to map than to write.
func loadRows(ctx context.Context, store cache.KV, m cache.Match, w *slotfile.Writer, huge bool) error {
	if !huge {
		_, err := store.Load(ctx, m, func(i int, payload []byte) error { return w.Add(payload, m.Blocks[i].Tokens) })
		return err
	}
	unmap, err := w.MapFile()
	if err != nil {
		return err
	}
	defer unmap()
	_, err = store.LoadInto(ctx, m, func(i int) ([][]byte, error) { return w.Place(m.Blocks[i].Tokens), nil })
	return err
}
