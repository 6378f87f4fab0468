package budget

import (
	"context"
	"errors"
	"maps"
	"time"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
)

const upkeepEvery = 10 * time.Second

func (b *Budget) runUpkeep(ctx context.Context, maxAge time.Duration) {
	every := upkeepEvery
	if maxAge > 0 {
		every = min(every, max(maxAge/4, 10*time.Millisecond))
	}
	for ctx.Err() == nil {
		b.store.Report("tidy the store", b.Upkeep(ctx))
		select {
		case <-ctx.Done():
		case <-b.store.UpkeepRequests():
		case <-time.After(every):
		}
	}
}

// Upkeep does the writing that no save is there to do: it records uses, expires, enforces lowered limits, and keeps room on the disk.
func (b *Budget) Upkeep(ctx context.Context) error {
	err := b.Exclusively(ctx, func() error {
		if b.learnt && time.Since(b.lessonsKept) > lessonsEvery {
			b.keepLessons()
		}
		b.warnIfShort()
		b.relocatePins(false)
		if b.opts.Unmatched != nil {
			roots := b.opts.Unmatched()
			for _, x := range b.indexes {
				x.EvictFirst(roots)
			}
		}
		if err := b.expire(); err != nil {
			return err
		}
		for tenant := range maps.Clone(b.indexes) {
			if err := b.evict(tenant, 0, func(uint64) verdict { return deleteIt }); err != nil {
				return err
			}
		}
		b.store.Report("tidy the store", b.commitUses()) // on a full disk, what follows makes room
		return nil
	})
	if err != nil {
		return err
	}
	return b.giveBack(ctx)
}

// compact counts against the day's writes, but never waits for them: a lowered size needs it.
func (b *Budget) compact(ctx context.Context) error {
	err := b.writer.Compact(ctx)
	if err == nil {
		b.ledger.spend(b.indexedBytes(), time.Now())
	}
	return err
}

// Prepare returns once the file has been checked, repaired and indexed, and damaged blocks removed.
func (b *Budget) Prepare(ctx context.Context) error {
	return b.Exclusively(ctx, func() error { return nil })
}

// prepare readies the store for a write: the file is open and sound, the indexes
// describe it, and what readers and failed saves have left has been dealt with.
func (b *Budget) prepare(ctx context.Context) error {
	err := b.prepareOnce(ctx)
	if errors.Is(err, boltfile.ErrUnavailable) { // the file turned out damaged, and has been set aside
		err = b.prepareOnce(ctx)
	}
	return err
}

func (b *Budget) prepareOnce(ctx context.Context) error {
	if err := b.ensureIndexed(ctx); err != nil {
		return err
	}
	b.measureRoom()
	if b.store.RepairDue() {
		writer := b.writer
		b.writer = blocks.Writer{} // the indexes will not describe what is copied
		if err := writer.Repair(ctx, b.maxCost(), b.pinnedKeys(), b.Disk().spare() < b.store.File.DamagedSize()); err != nil {
			return err
		}
		return b.prepareOnce(ctx)
	}
	if err := b.cancelReservations(func(r *reservation) bool { return r.abandoned.Load() }); err != nil {
		return err
	}
	for len(b.putOff) > 0 {
		remove := b.putOff[0]
		b.putOff = b.putOff[1:]
		if err := remove(); err != nil {
			return err
		}
	}
	return b.applyReads()
}

// applyReads enters the loads since the last write in the indexes, and removes the blocks that they found damaged.
func (b *Budget) applyReads() error {
	for _, use := range b.store.TakeUses() {
		if index := b.indexFor(use.Tenant); index.Has(use.Key) {
			index.Loaded(use.Key, use.At)
			b.unsavedUses[use.Key] = use.At
		}
	}
	damaged := b.store.Damaged()
	for rest := damaged; len(rest) > 0; {
		var err error
		if rest, err = b.deleteTrees(rest); err != nil {
			return err
		}
	}
	b.store.ForgetDamaged(damaged)
	return nil
}

// commitUses lets eviction and expiry remember, after a restart, the loads that no save followed.
func (b *Budget) commitUses() error {
	if len(b.unsavedUses) == 0 {
		return nil
	}
	defer clear(b.unsavedUses)
	return b.writer.PutUses(b.unsavedUses)
}
