package tier

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"time"

	"rekindle/cache/internal/blocks"
)

const probeBytes = 16 << 20

// Match continues a match on the disk into the bucket, if fetching is expected to beat prefill.
func (t *Tier) Match(c blocks.Chain, local blocks.Match) blocks.Match {
	return t.improve(c, local, t.catalog.extend)
}

// MatchSnapshot is Match for a snapshot.
func (t *Tier) MatchSnapshot(c blocks.Chain, local blocks.Match) blocks.Match {
	return t.improve(c, local, t.catalog.furthestSnapshot)
}

func (t *Tier) improve(c blocks.Chain, local blocks.Match, find func(blocks.Chain, blocks.Match) blocks.Match) blocks.Match {
	if local.Tokens() == len(c.Tokens) || !t.reachable.Load() {
		return local
	}
	m := t.fitting(c.Namespace.Fingerprint, find(c, local))
	gain := m.Tokens() - local.Tokens()
	if gain <= 0 {
		return local
	}
	var bytes int64
	var sample []blocks.Extent
	for _, b := range m[len(m.Local()):] {
		if bytes < probeBytes {
			pieces := b.Pieces()
			sample = append(sample, pieces[:min(len(pieces), probeBytes/blocks.PieceBytes)]...)
		}
		bytes += b.Bytes
	}
	if t.rates.beatsPrefill(c.Namespace.Fingerprint, gain, bytes) {
		return m
	}
	t.declined.Add(1)
	select {
	case t.probes <- sample:
	default:
	}
	return local
}

// runProbes fetches a little of what was declined. That is how a bucket that
// was slow or failing is found to be well again, at no request's expense.
func (t *Tier) runProbes(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case sample := <-t.probes:
			_, err := t.local.Read(ctx, sample, t, func(int, []byte) error { return nil })
			if err == nil {
				t.rates.setFailed(false)
			}
		}
		if !sleep(ctx, 2*t.Interval) {
			return
		}
	}
}

// MaxWait is how long one load may wait for the bucket in all. It ends a trickle that no single timeout would.
func (t *Tier) MaxWait(bytes int64) time.Duration { return t.Timeout + 2*t.rates.fetchTime(bytes) }

// Fetch reads neighbouring extents of one pack, and verifies them.
func (t *Tier) Fetch(ctx context.Context, run []blocks.Extent, into []byte) error {
	offset := run[0].Offset()
	for part := range slices.Chunk(into, blocks.FetchBytes) {
		done := t.rates.fetching()
		if err := t.get(ctx, packID(run[0].Pack).data(), offset, part); err != nil {
			done(0)
			return err
		}
		done(len(part))
		t.fetched.Add(int64(len(part)))
		offset += int64(len(part))
	}
	for _, e := range run {
		if !e.Verifies(into[:e.Size]) {
			return blocks.DamagedError{Node: e.Node, Cause: blocks.ErrChecksum}
		}
		into = into[e.Size:]
	}
	return nil
}

func (t *Tier) get(ctx context.Context, name string, offset int64, into []byte) error {
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	return t.Bucket.Get(ctx, name, offset, into)
}

// FetchFailed sees to it that the next lookup does not lead to the same failure.
func (t *Tier) FetchFailed(pack string, err error) {
	var damaged blocks.DamagedError
	switch {
	case errors.As(err, &damaged):
		t.catalog.hide(damaged.Node)
	case errors.Is(err, fs.ErrNotExist):
		t.catalog.hidePack(packID(pack))
	default:
		t.rates.setFailed(true)
	}
	t.failed("fetch from the shared tier", err)
}
