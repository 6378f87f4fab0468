package tier

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"rekindle/cache/internal/blocks"
)

const (
	// A sweep lists the whole bucket. Between sweeps only the newest names are
	// listed, far enough back for slow uploads and clocks that differ.
	sweepIntervals = 60
	listBack       = 2 * time.Minute
)

// listed is a pack as a listing shows it.
type listed struct {
	id                packID
	bytes, indexBytes int64 // indexBytes is 0 while the data is still going up
}

func (t *Tier) runListings(ctx context.Context, firstDone func()) {
	var swept, refreshed time.Time
	for {
		began := time.Now()
		sweep := began.Sub(swept) > min(sweepIntervals*t.Interval, t.MaxAge/4) || t.MaxSize > 0 && t.unswept.Load() > t.MaxSize/16
		since := refreshed.Add(-listBack)
		if sweep {
			since = time.Time{}
			t.unswept.Store(0)
		}
		switch err := t.refresh(ctx, since); {
		case err != nil:
			t.failed("list the shared tier", err)
		case sweep:
			refreshed, swept = began, began
		default:
			refreshed = began
		}
		firstDone()
		if !sleep(ctx, t.Interval) {
			return
		}
	}
}

// refresh learns of the packs uploaded since a time. From the zero time it also expires packs, and forgets those that have gone.
func (t *Tier) refresh(ctx context.Context, since time.Time) error {
	if err := t.listing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer t.listing.Release(1)
	var known []packID
	if since.IsZero() {
		known = t.catalog.packIDs()
	}
	packs, err := t.list(ctx, since)
	t.reachable.Store(err == nil)
	if err != nil {
		return err
	}
	kept, size := 0, int64(0)
	for ; kept < len(packs) && packs[kept].id.age() < t.MaxAge; kept++ {
		size += packs[kept].bytes
		if t.MaxSize > 0 && size > t.MaxSize {
			break
		}
	}
	alive := map[packID]bool{}
	for _, p := range packs[:kept] {
		alive[p.id] = p.indexBytes > 0
	}
	for _, id := range known {
		if !alive[id] {
			t.catalog.forget(id)
		}
	}
	err = t.readIndexes(ctx, packs[:kept])
	if err := t.delete(ctx, packs[kept:]); err != nil {
		t.failed("expire packs in the shared tier", err)
	}
	return err
}

// list returns packs newest first. Objects with other names are not ours, and are left alone.
func (t *Tier) list(ctx context.Context, since time.Time) ([]listed, error) {
	// A long listing may take its time, as long as names keep coming.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stalled := time.AfterFunc(2*t.Timeout, func() { cancel(fmt.Errorf("the bucket gave no answer in %v", 2*t.Timeout)) })
	defer stalled.Stop()
	after, began := "", time.Now()
	if !since.IsZero() {
		after = packFolder + timeTag(since)
	}
	found := map[packID]listed{}
	err := t.Bucket.List(ctx, packFolder, after, func(name string, size int64) {
		stalled.Reset(2 * t.Timeout)
		if parts := packName.FindStringSubmatch(name); parts != nil {
			p := found[packID(parts[1])]
			p.id, p.bytes = packID(parts[1]), p.bytes+size
			if parts[2] == indexSuffix {
				p.indexBytes = size
			}
			found[p.id] = p
		}
	})
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if err != nil {
		return nil, err
	}
	if after != "" || len(found) < 100 {
		t.rates.observeRoundTrip(time.Since(began))
	}
	packs := make([]listed, 0, len(found))
	for _, id := range slices.Backward(slices.Sorted(maps.Keys(found))) {
		packs = append(packs, found[id])
	}
	return packs, nil
}

// readIndexes reads those that are new, newest first, so that the likeliest hits come into sight first.
func (t *Tier) readIndexes(ctx context.Context, packs []listed) error {
	var group errgroup.Group
	var failures atomic.Int64 // one index that cannot be read must not hide the others
	group.SetLimit(blocks.Fetchers)
	for _, p := range packs {
		if p.indexBytes > 0 && failures.Load() < blocks.Fetchers && t.catalog.wants(p.id) {
			group.Go(func() error {
				err := t.readIndex(ctx, p)
				if err != nil {
					failures.Add(1)
				}
				return err
			})
		}
	}
	return group.Wait()
}

func (t *Tier) readIndex(ctx context.Context, p listed) error {
	sealed := make([]byte, min(p.indexBytes, maxIndexBytes)) // a longer one fails its seal
	if err := t.get(ctx, p.id.index(), 0, sealed); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	index, err := decodePackIndex(sealed)
	if err != nil {
		t.failed("read an index of the shared tier", fmt.Errorf("%s: %w", p.id.index(), err))
	}
	t.rates.addPeerRates(index.Prefill)
	if index.Origin != t.origin {
		t.records.AddShared(index.Records)
	}
	t.catalog.add(p.id, index)
	return nil
}

// delete removes each index before its data.
func (t *Tier) delete(ctx context.Context, packs []listed) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(blocks.Fetchers)
	for _, p := range packs {
		t.catalog.forget(p.id)
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, 5*t.Timeout)
			defer cancel()
			if err := t.Bucket.Delete(ctx, p.id.index()); err != nil {
				return err
			}
			return t.Bucket.Delete(ctx, p.id.data())
		})
	}
	return group.Wait()
}

// Purge deletes one tenant's packs or, given nil, everyone's, whichever store uploaded them.
func (t *Tier) Purge(ctx context.Context, tenant *string) error {
	for _, lock := range []*semaphore.Weighted{t.uploading, t.listing} {
		if err := lock.Acquire(ctx, 1); err != nil {
			return err
		}
		defer lock.Release(1)
	}
	for owner, p := range t.outbox.byTenant() {
		if tenant == nil || owner == *tenant {
			t.outbox.remove(p)
		}
	}
	for _, id := range t.catalog.packIDs() {
		if id.belongsTo(tenant) {
			t.catalog.forget(id)
		}
	}
	packs, err := t.list(ctx, time.Time{})
	if err == nil {
		err = t.delete(ctx, slices.DeleteFunc(packs, func(p listed) bool { return !p.id.belongsTo(tenant) }))
	}
	if err != nil {
		return stillShared(err)
	}
	return nil
}
