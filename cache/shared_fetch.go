package cache

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"
)

const (
	fetchers   = 8
	fetchBytes = 4 << 20 // the most that one request to the bucket asks for
	probeBytes = 16 << 20
)

// improve returns the longer match that find makes from the catalog, if fetching it is expected to beat prefill.
func (t *tier) improve(c Chain, local Match, find func(Chain, Match) Match) Match {
	if local.Tokens == len(c.Tokens) || !t.reachable.Load() {
		return local
	}
	m := find(c, local)
	if m.Tokens <= local.Tokens {
		return local
	}
	remote := m.From(len(m.Local().Blocks))
	if t.pace.beatsPrefill(c.Namespace.Fingerprint, m.Tokens-local.Tokens, remote.Bytes()) {
		return m
	}
	t.declined.Add(1)
	var sample []extent
	for i, size := 0, int64(0); i < len(remote.Blocks) && size < probeBytes; i++ {
		pieces := piecesOf(remote.Blocks[i].node, remote.Blocks[i].pack)
		sample, size = append(sample, pieces[:min(len(pieces), probeBytes/pieceBytes)]...), size+remote.Blocks[i].Bytes
	}
	select {
	case t.probes <- sample:
	default:
	}
	return local
}

// runProbes fetches a little of what was declined. That is how a bucket that
// was slow or failing is found to be well again, at no request's expense.
func (t *tier) runProbes(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case sample := <-t.probes:
			if _, err := t.store.readAhead(ctx, sample, func(int, []byte) error { return nil }); err == nil {
				t.pace.setFailed(false)
			}
		}
		if !pause(ctx, 2*t.Interval) {
			return
		}
	}
}

// patience is how long one load may wait for the bucket in all. It ends a trickle that no single timeout would.
func (t *tier) patience(extents []extent) time.Duration {
	var bytes int64
	for _, e := range extents {
		if e.pack != "" {
			bytes += e.size
		}
	}
	return t.Timeout + 2*t.pace.fetchTime(bytes)
}

// fetch reads neighbouring extents of one pack, and verifies them (invariant 2).
func (t *tier) fetch(ctx context.Context, run []extent, into []byte) error {
	offset := run[0].offset()
	for part := range slices.Chunk(into, fetchBytes) {
		done := t.pace.fetching()
		if err := t.get(ctx, run[0].pack.data(), offset, part); err != nil {
			done(0)
			return err
		}
		done(len(part))
		t.fetched.Add(int64(len(part)))
		offset += int64(len(part))
	}
	for _, e := range run {
		if !e.verifies(into[:e.size]) {
			return damagedError{e.node, errors.New("checksum mismatch")}
		}
		into = into[e.size:]
	}
	return nil
}

func (t *tier) get(ctx context.Context, name string, offset int64, into []byte) error {
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	return t.Bucket.Get(ctx, name, offset, into)
}

// fetchFailed sees to it that the next lookup does not lead to the same failure.
func (t *tier) fetchFailed(pack packID, err error) error {
	var damaged damagedError
	switch {
	case errors.As(err, &damaged):
		t.catalog.condemn(damaged.node)
	case errors.Is(err, fs.ErrNotExist):
		t.catalog.condemnPack(pack)
	default:
		t.pace.setFailed(true)
	}
	t.store.Failed("fetch from the shared tier", err)
	return fmt.Errorf("%w: %v", errShared, err) // not wrapped: the bucket's deadline is not the caller's
}
